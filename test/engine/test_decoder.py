import pytest
import torch
from helpers import assert_close, assert_equal, dtypes, varied
from hypothesis import given
from hypothesis import strategies as st
from models import FAMILIES, TOKENS, tiny
from ranks import on_ranks
from torch._dynamo.utils import counters

from tpquant import parallelize, quantize_
from tpquant.engine.decoder import Decoder
from tpquant.kernels import attention
from tpquant.kernels.reference import attention as reference

PROMPT = TOKENS.flatten().tolist()


def decode(decoder):
    return torch.stack([decoder.prefill(PROMPT[:6]), *(decoder.step(token) for token in PROMPT[6:])])


@pytest.mark.parametrize("family", [*FAMILIES, "olmo2"])
def test_matches_one_pass_of_transformers(family):
    model = quantize_(tiny(family, num_attention_heads=6, num_key_value_heads=3) if family == "olmo2" else tiny(family))
    with torch.no_grad():
        assert_close(decode(Decoder(model, 20)), model(torch.tensor([PROMPT])).logits[0, 5:], 1e-4)


@on_ranks(2)
@pytest.mark.parametrize(
    ("family", "preset"),
    [
        ("llama", "int8-exact"),
        *(pytest.param(family, "int8", marks=pytest.mark.slow) for family in ("mixtral", "gpt2")),
    ],
)
def test_the_compiled_step(mesh, family, preset):
    models = [quantize_(tiny(family, num_hidden_layers=1), preset) for _ in range(2)]
    sharded, whole = Decoder(parallelize(models[0], mesh), 20), Decoder(models[1], 20)
    sharded.compile()
    with torch.no_grad():
        assert_close(decode(sharded), models[1](torch.tensor([PROMPT])).logits[0, 5:], 1e-3)
    if preset == "int8-exact":
        # The embedding's sum, QKV, attention, output, gate and up, down, the head, and the gather of logits.
        assert [program.is_native for program in sharded._step.programs] == [True] * 7 + [False]
        whole.compile()
        hits = counters["inductor"]["fxgraph_cache_hit"]
        whole.compile()
        assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
        assert_equal(decode(sharded), decode(whole))


def test_a_prompt_longer_than_the_sliding_window():
    model = tiny("mistral")
    with torch.no_grad():
        assert_close(Decoder(model, 20).prefill(PROMPT), model(torch.tensor([PROMPT])).logits[0, -1], 1e-4)


def test_a_full_cache_is_an_error():
    with pytest.raises(ValueError, match="do not fit"):
        decode(Decoder(tiny("llama"), 8))


@given(
    dtype=dtypes,
    shape=st.tuples(st.integers(1, 3), st.integers(1, 4), st.sampled_from([8, 12, 64, 80, 128])),
    position=st.integers(0, 49),
    window=st.sampled_from([0, 1, 20]),
)
def test_the_attention_kernel_matches_float64(dtype, shape, position, window):
    kv_heads, group, dim = shape
    new = [
        varied(count, dim, seed=seed, dtype=dtype) * 30
        for seed, count in enumerate([kv_heads * group, kv_heads, kv_heads])
    ]
    cache = [varied(kv_heads, 50, dim, seed=seed, dtype=dtype) * 30 for seed in (3, 4)]
    wide, at = [x.double() for x in (*new, *cache)], torch.tensor([position])
    assert_close(
        attention.attend(*new, at, *cache, 0.2, window),
        reference.attend(*wide[:3], at, *wide[3:], 0.2, window),
        2e-5 if dtype == torch.float32 else None,
    )
    assert_equal([x.double() for x in cache], wide[3:])
