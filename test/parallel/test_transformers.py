"""Whole transformers models under their own plans."""

from collections import Counter

import pytest
import torch
from support.helpers import (
    EXACT_PRESETS,
    assert_close,
    assert_close_gradients,
    assert_equal,
    assert_same_state,
    with_reference,
)
from support.models import FAMILIES, TOKENS, prefill_and_decode, tiny
from support.plans import costs_of
from support.ranks import on_ranks
from support.selection import quick_and_slow

from tpquant import full_state_dict, parallelize, quantize_
from tpquant.comm.transport import recording
from tpquant.parallel import styles
from tpquant.tensor.queries import stored_bytes

THIRD_PRESET = dict.fromkeys(["llama", "qwen3", "mixtral"], "fp8-block")
THIRD_PRESET |= dict.fromkeys(["mistral", "gemma", "gpt2"], "mxfp8") | dict.fromkeys(["qwen2", "phi3"], "int8-dynamic")


@on_ranks(4, slow=[2, 3])
@pytest.mark.parametrize("family", quick_and_slow(["llama", "gpt2"], FAMILIES))
def test_families(mesh, family):
    for config in (None, "int8-exact", THIRD_PRESET[family]):
        model, reference = with_reference(tiny(family), config)
        parallelize(model, mesh)
        logits, expected = prefill_and_decode(model), prefill_and_decode(reference)
        if config in EXACT_PRESETS:
            assert_equal(logits, expected)
        else:  # with FP8 activations, a last-bit difference in a sum can flip a later rounding
            assert_close(logits, expected, 0.05 if config else 1e-5)
        assert_same_state(full_state_dict(model), reference.state_dict())
        held, whole = (sum(map(stored_bytes, m.parameters())) for m in (model, reference))
        assert held < 0.8 * whole


@on_ranks(3)
@pytest.mark.parametrize("family", quick_and_slow(["phi3"], ["phi3", "mixtral", "gpt2"]))
def test_quantizing_after_sharding(mesh, family):
    for preset in ("int8-exact", "fp8-block"):
        first, second = (
            parallelize(quantize_(tiny(family), preset), mesh),
            quantize_(parallelize(tiny(family), mesh), preset),
        )
        assert_same_state(full_state_dict(second), quantize_(tiny(family), preset).state_dict())
        assert_equal(prefill_and_decode(second), prefill_and_decode(first))


@on_ranks(2, slow=[4])
@pytest.mark.parametrize("family", quick_and_slow(["qwen3"], ["qwen3", "gemma", "phi3", "mixtral"]))
def test_gradients(mesh, family):
    for config in (None, "int8"):
        model, reference = with_reference(tiny(family), config)
        parallelize(model, mesh)
        for module in (model, reference):
            module(TOKENS, labels=TOKENS).loss.backward()
        assert_close_gradients(model, reference)


@on_ranks(2)
def test_latent_attention(mesh):
    options = {"num_attention_heads": 3, "num_key_value_heads": 3, "kv_lora_rank": 16, "q_lora_rank": 16}
    options |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 2}
    model, reference = with_reference(tiny("deepseek_v2", **options), None)
    parallelize(model, mesh)
    for module in (model, reference):
        module(TOKENS, labels=TOKENS).loss.backward()
    assert_close(*(m.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.grad for m in (model, reference)), 1e-4)


@on_ranks(3)
def test_generate_agrees_without_seeding(mesh):
    model, reference = with_reference(tiny("llama"), "int8-exact")
    parallelize(model, mesh)
    for options in (
        {"do_sample": True},
        {"num_beams": 2},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
    ):
        torch.manual_seed(0)
        expected = reference.generate(TOKENS, max_new_tokens=8, **options)
        torch.manual_seed(mesh.get_local_rank())
        assert_equal(model.generate(TOKENS, max_new_tokens=8, **options), expected)


@on_ranks(2)
def test_a_tied_head_stays_tied_and_split(mesh):
    for family in ("llama", "gpt2"):
        model = parallelize(quantize_(tiny(family)), mesh)
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert model.lm_head.weight.to_local().shape == ([51, 50][mesh.get_local_rank()], 96)


@on_ranks(2)
@pytest.mark.parametrize("family", quick_and_slow(["mixtral"], ["mixtral", "llama", "phi3", "gpt2"]))
def test_traffic(mesh, family):
    for preset, per_block in [
        ("int8", ["sum"]),
        ("int8-exact", ["max", "sum"]),
        ("fp8-dynamic", ["max", "sum"]),
    ]:
        with torch.device("meta"):
            costs = costs_of(quantize_(tiny(family), preset), 2)
        model = parallelize(quantize_(tiny(family), preset), mesh)
        with torch.no_grad(), recording() as sent:
            model(TOKENS[:1, :1])
        # The embedding, two blocks in each of two layers, and the logits.
        assert [transfer.kind for transfer in sent] == ["sum", *per_block * 4, "all_gather"]
        if mesh.get_local_rank() == 0:
            assert Counter(sent) == Counter(costs.transfers[1])
        assert sum(map(stored_bytes, model.parameters())) == costs.bytes_per_rank[mesh.get_local_rank()]


@on_ranks(slow=[2, 3])
def test_compiled_exact_logits_equal_one_ranks(mesh):
    model, reference = with_reference(tiny("llama", num_hidden_layers=1), "int8-exact")
    parallelize(model, mesh)
    with torch.no_grad():
        logits = [torch.compile(m, fullgraph=True)(TOKENS, use_cache=False).logits for m in (model, reference)]
    assert_equal(*logits)


@on_ranks(2)
@pytest.mark.parametrize("family", quick_and_slow(["gpt2"], ["gemma", "phi3", "mixtral"]))
def test_unusual_layers_compile(mesh, family):
    model = parallelize(quantize_(tiny(family, num_hidden_layers=1), "int8-exact"), mesh)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_close(compiled(TOKENS, use_cache=False).logits, model(TOKENS, use_cache=False).logits)


def test_every_style_of_transformers_is_known():
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    assert "colwise" in ALL_PARALLEL_STYLES
    assert all(isinstance(styles.lookup(name), styles.Style) for name in ALL_PARALLEL_STYLES)
