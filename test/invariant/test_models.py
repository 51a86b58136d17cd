import copy
import pickle
import warnings

import peft
import pytest
import torch
import transformers
from support.helpers import assert_close, assert_equal
from support.models import FAMILIES_AND_DTYPES, INVARIANT_FAMILIES, prefill_and_decode, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

from tpquant import invariant_, logprobs, parallelize, quantize_
from tpquant.invariant import attention

SEQUENCES = torch.randint(1, 101, (3, 37), generator=torch.Generator().manual_seed(0))


def exact(family, dtype=torch.float32, **overrides):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "invariant_")
        return invariant_(quantize_(tiny(family, **overrides).to(dtype), "int8-exact"))


@pytest.mark.parametrize("family", [*INVARIANT_FAMILIES, "gpt_oss"])
def test_computes_what_transformers_does_with_its_gradients(family):
    plain = tiny(family)
    ours, mask = invariant_(copy.deepcopy(plain)), (torch.arange(37) < torch.tensor([[37], [20], [5]])).long()
    outs = [model(SEQUENCES, attention_mask=mask, labels=SEQUENCES.where(mask > 0, -100)) for model in (ours, plain)]
    assert_close(outs[0].logits[mask > 0], outs[1].logits[mask > 0], 1e-4)
    sum(out.loss for out in outs).backward()
    for actual, expected in zip(ours.parameters(), plain.parameters()):
        assert_close(actual.grad.flatten(), expected.grad.flatten(), 1e-3)


@pytest.mark.parametrize(("family", "dtype"), FAMILIES_AND_DTYPES, ids=str)
@torch.no_grad()
def test_a_token_depends_on_its_prefix_alone(family, dtype):
    model = exact(family, dtype, intermediate_size=100)
    whole = model(SEQUENCES).logits
    assert_equal(model(SEQUENCES[1:2, :9]).logits, whole[1:2, :9])
    assert_equal(prefill_and_decode(model, SEQUENCES, 3), whole)
    first = model(SEQUENCES[:, :19], use_cache=True)
    assert_equal(model(SEQUENCES[:, 19:], cache=first.cache).logits, whole[:, 19:])

    mask, padded = torch.zeros(3, 50, dtype=torch.long), torch.zeros(3, 50, dtype=torch.long)
    for row, left in enumerate([0, 6, 13]):
        mask[row, left : left + 37], padded[row, left : left + 37] = 1, SEQUENCES[row]
    assert_equal(model(padded, attention_mask=mask).logits[mask > 0], whole.flatten(0, 1))

    positions = torch.cat([torch.arange(21), torch.arange(37)])[None]
    packed = model(torch.cat([SEQUENCES[0, :21], SEQUENCES[1]])[None], position_ids=positions)
    assert_equal(packed.logits[0, 21:], whole[1])


@torch.no_grad()
def test_threads_and_padding_in_the_middle():
    model, threads = exact("llama", intermediate_size=1001), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        whole = model(SEQUENCES).logits
        torch.set_num_threads(3)
        mask = (torch.arange(42) // 5 != 2).expand(3, 42)
        padded = torch.zeros(3, 42, dtype=torch.long).masked_scatter(mask, SEQUENCES)
        assert_equal(model(padded, attention_mask=mask).logits[mask], whole.flatten(0, 1))
    finally:
        torch.set_num_threads(threads)


@on_ranks(3)
@pytest.mark.parametrize("family", quick_and_slow(["gpt2"], ["gpt2", "gemma2", "qwen3_moe"]))
@torch.no_grad()
def test_before_or_after_sharding(mesh, family):
    widths = {"intermediate_size": 100}
    expected = exact(family, **widths)(SEQUENCES).logits
    after = invariant_(parallelize(quantize_(tiny(family, **widths), "int8-exact"), mesh))
    for model in (parallelize(exact(family, **widths), mesh), after):
        assert_equal(prefill_and_decode(model, SEQUENCES), expected)


@on_ranks(2)
def test_names_float_layers_that_were_split_before_the_others_were_quantized(mesh):
    model = quantize_(parallelize(tiny("llama"), mesh), "int8-exact", lambda module, name: "mlp" in name)
    with pytest.warns(UserWarning, match=r"Linear \(model.layers.0.self_attn.o_proj and 1 more\): the ranks add"):
        invariant_(model)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_transformers_generate_and_pickling(cache):
    model = pickle.loads(pickle.dumps(exact("gemma2")))
    out = model.generate(
        SEQUENCES[:, :11],
        max_new_tokens=5,
        output_logits=True,
        return_dict_in_generate=True,
        cache_implementation=cache,
    )
    assert_equal(torch.stack(out.logits, 1), model(out.sequences).logits[:, 10:-1].detach())


def test_compiles_as_one_graph():
    model = exact("gemma2")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    packed = compiled(SEQUENCES[:2].view(1, -1), position_ids=torch.arange(37).repeat(1, 2))
    assert_equal(packed.logits.view(2, 37, -1), model(SEQUENCES[:2]).logits)


def test_names_the_layers_whose_preset_is_not_exact():
    with pytest.warns(UserWarning, match=r"Linear \(model.layers.0.self_attn.q_proj and 14 more\): only an exact"):
        quantize_(invariant_(tiny("qwen2")))
    with pytest.warns(UserWarning, match="only an exact preset"):
        invariant_(quantize_(tiny("qwen2")))


@torch.no_grad()
def test_float_layers_are_invariant_too():
    some = quantize_(tiny("mixtral"), "int8-exact", lambda module, name: name.endswith("q_proj"))
    model = invariant_(some)
    assert_equal(prefill_and_decode(model, SEQUENCES[1:2]), model(SEQUENCES).logits[1:2])


def test_refuses_what_cannot_be_invariant():
    tree = torch.ones(37, 37).tril().bool()
    tree[20, 5] = False
    with pytest.raises(RuntimeError, match="consecutive"):
        exact("llama")(SEQUENCES[:1], attention_mask=tree[None, None])
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(RuntimeError, match="change after 30 tokens"):
        exact("llama", max_position_embeddings=30, rope_parameters=rope)(SEQUENCES)


def test_casting_and_loading_in_bfloat16_agree():
    cast, loaded = tiny("llama").bfloat16(), tiny("llama")
    for parameter in loaded.parameters():
        parameter.data = parameter.data.bfloat16()
    assert_equal(invariant_(cast)(SEQUENCES).logits, invariant_(loaded)(SEQUENCES).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_logprobs(dtype):
    logits = (torch.randn(3, 37, 5001, generator=torch.Generator().manual_seed(0)) * 8).to(dtype).requires_grad_()
    wide = logits.detach().double().requires_grad_()
    actual, expected = logprobs(logits, SEQUENCES, 0.7), (wide / 0.7).log_softmax(-1).gather(-1, SEQUENCES[..., None])
    torch.testing.assert_close(actual, expected[..., 0].float(), rtol=1e-6, atol=1e-6)
    (actual.sum() + expected.sum()).backward()
    assert_close(logits.grad, wide.grad)
    assert_equal(logprobs(logits[1, 5], SEQUENCES[1, 5], 0.7), actual[1, 5])
    assert_equal(logprobs(logits, SEQUENCES, 0), logprobs(logits, SEQUENCES))
    with pytest.raises(ValueError, match=r"need tokens of shape \[3, 37\]"):
        logprobs(logits, SEQUENCES[:, 1:])
    with pytest.raises(RuntimeError, match=r"out of bounds.* -100, pass labels.clamp"):
        logprobs(logits, SEQUENCES - 100)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_flash_attn_kwargs": True, "return_position_ids": False},
        {"return_seq_idx": True, "return_position_ids": False},
    ],
)
def test_a_flattening_collator_gives_each_sequence_its_own_bits(options):
    model, sequences = exact("gemma2"), [SEQUENCES[0, :21], SEQUENCES[1, :1], SEQUENCES[2]]
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": ids.tolist()} for ids in sequences])
    assert_equal(model(**batch).logits, torch.cat([model(ids[None]).logits for ids in sequences], 1))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_packing_with_padding_and_across_calls(family):
    model, positions = exact(family), torch.arange(20).repeat(1, 3)
    tokens, expected = SEQUENCES[:, :20].reshape(1, -1), model(SEQUENCES[:, :20]).logits.flatten(0, 1)
    mask = torch.stack([torch.arange(63) >= 3, torch.arange(63) < 60])
    padded = [torch.zeros(2, 63, dtype=torch.long).masked_scatter(mask, x.repeat(2, 1)) for x in (tokens, positions)]
    assert_equal(model(padded[0], mask.long(), padded[1]).logits[mask], expected.repeat(2, 1))
    for cache in (transformers.DynamicCache(config=model.config), transformers.StaticCache(model.config, 64)):
        chunks = zip(*(x.split([25, 1, 14, 9, 11], 1) for x in (tokens, positions)))
        logits = [model(ids, position_ids=at, cache=cache).logits[0] for ids, at in chunks]
        assert_equal(torch.cat(logits), expected)


@pytest.mark.parametrize("positions", [None, torch.arange(9)[None]])
@torch.no_grad()
def test_a_mask_as_long_as_a_static_cache(positions):
    model, ids = exact("llama"), SEQUENCES[:1, :9]
    mask, cache = (torch.arange(20) < 9)[None].long(), transformers.StaticCache(model.config, 20)
    assert_equal(model(ids, mask, positions, cache=cache).logits, model(ids).logits)


def test_a_tuned_prefix_is_still_seen():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    plain = peft.get_peft_model(tiny("llama"), config).eval()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = plain.generate(input_ids=SEQUENCES, **options).logits
    actual = invariant_(plain).generate(input_ids=SEQUENCES, **options).logits
    assert_close(torch.stack(actual), torch.stack(expected), 1e-4)


@pytest.mark.parametrize(("family", "name"), [("llama", "act_fn"), ("phi3", "activation_fn")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_activation_that_is_hooked_or_replaced_runs(family, name, dtype):
    model, seen = exact(family, dtype), []
    mlp, expected = model.model.layers[0].mlp, model(SEQUENCES).logits
    with getattr(mlp, name).register_forward_hook(lambda *call: seen.append(call[2])):
        assert_equal(model(SEQUENCES).logits, expected)
    assert len(seen) == 1
    setattr(mlp, name, nn.Threshold(torch.inf, 0))
    assert not mlp(torch.ones(1, 96, dtype=dtype)).any()


def test_a_forward_that_was_put_on_a_class_runs(monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x * self.weight / 2)
    expected = model(SEQUENCES).logits
    assert_close(invariant_(model)(SEQUENCES).logits, expected, 1e-4)


def test_no_config_is_ever_changed():
    model = tiny("gemma2")
    other, before, caps = type(model)(model.config), copy.deepcopy(model.config), []
    invariant_(model).lm_head.register_forward_hook(lambda *_: caps.append(model.config.final_logit_softcapping))
    model(SEQUENCES)
    assert other.config == before and caps == [3.0] and model.config is model.model.layers[1].self_attn.config


def test_long_rope_on_one_kind_of_layer():
    long = {"rope_type": "longrope", "short_factor": [1.5] * 5, "long_factor": [4.0] * 5, "factor": 2.0}
    rope = {
        "full_attention": long | {"rope_theta": 1e4, "original_max_position_embeddings": 20},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    model = tiny("gemma3_text", rope_parameters=rope)
    expected = model(SEQUENCES[:, :20]).logits
    assert_close(invariant_(model)(SEQUENCES[:, :20]).logits, expected, 1e-4)
    with pytest.raises(RuntimeError, match="change after 20 tokens"):
        model(SEQUENCES[:, :21])


def test_refuses_attention_weights_and_padding_inside_a_window():
    model = exact("mistral")
    with pytest.raises(ValueError, match="no weights"):
        model(SEQUENCES, output_attentions=True)
    with pytest.raises(RuntimeError, match="Pad only at the ends"):
        model(SEQUENCES, attention_mask=(torch.arange(37) != 5).expand(3, 37))


def test_the_check_of_a_mask_for_a_gpu():
    seen = torch.ones(1, 1, 5, 5).tril().bool()
    attention.check_mask(torch.where(seen, 0, -torch.inf))
    with pytest.raises(RuntimeError, match="not a bias"):
        attention.check_mask(torch.where(seen, 0, -1.0))
    seen[..., 4, 2] = False
    with pytest.raises(RuntimeError, match="consecutive"):
        attention.check_mask(seen)


def test_an_input_with_no_memory():
    norm = invariant_(nn.LayerNorm(8))
    nn.init.normal_(norm.bias)
    with torch.no_grad():
        assert_equal(norm(torch._efficientzerotensor(2, 8)), norm.bias.expand(2, 8))
