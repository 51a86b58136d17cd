from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from support import invariant_cases
from support.backends import BACKENDS, using
from support.helpers import assert_close, assert_equal, linear_problems, size_of_terms
from support.models import tiny
from support.selection import Needs, quick_and_slow

from tpquant import Generator, invariant_, logprobs, quantize_
from tpquant.engine import routes
from tpquant.invariant.fusion import fuse_
from tpquant.kernels import cpu
from tpquant.kernels import invariant as kernels
from tpquant.kernels.cpu import native
from tpquant.kernels.cpu.linear import FLOATS
from tpquant.kernels.functions import Function


def examples_for(backend, cost=1):
    cost *= {"native": 1, "reference": 4, "triton": 25}[backend]
    return settings(max_examples=max(settings().max_examples // cost, 2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_match_float64_wherever_they_lie(backend):
    @examples_for(backend, 2)
    @given(invariant_cases.row_problems)
    def check(problem):
        invariant_cases.check_rows("cpu", *problem)

    with using(backend):
        check()
        invariant_cases.check_values_that_are_not_finite("cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_functions_are_accurate_over_all_floats(backend):
    with using(backend):
        for function in invariant_cases.PRECISE + [Function.GELU] * (backend != "triton"):
            invariant_cases.check_over_all_floats("cpu", function, 2**20 + 1 if backend == "triton" else 2**16 + 1)


@pytest.mark.parametrize("backend", quick_and_slow(["native"], BACKENDS))
def test_a_long_row(backend):
    with using(backend):
        invariant_cases.check_a_long_row("cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_matmul_has_the_same_bits_in_any_shape_and_layout(backend):
    @examples_for(backend, 2)
    @given(invariant_cases.matmul_problems)
    def check(problem):
        invariant_cases.check_matmul("cpu", **problem, adds_by_fmas=backend != "reference")

    with using(backend):
        check()
        invariant_cases.check_matmul_edges("cpu")


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_matmul_has_the_same_bits_across_its_blocks(dtype):
    for shape in invariant_cases.LARGE_MATMULS:
        invariant_cases.check_matmul("cpu", dtype, *shape, is_layer=False)


@pytest.mark.parametrize("backend", quick_and_slow(["native", "reference"], BACKENDS))
def test_dense_attention_has_the_same_bits_under_any_form_of_mask(backend):
    @examples_for(backend, 3)
    @given(invariant_cases.dense_problems)
    def check(problem):
        invariant_cases.check_dense_attention("cpu", **problem)

    with using(backend):
        check()


def test_dense_attention_names_what_does_not_fit():
    x = torch.ones(1, 3, 2, 4)
    for key, mask, message in [
        (x[:, :2], None, "whole number of query heads"),
        (x[..., :3], None, "a key has shape"),
        (x, torch.ones(2, 3), "does not fit scores"),
        (x, torch.ones(2, 2).long(), "bool or float"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            kernels.attend_dense(x, key, key, mask, None, 1.0, 0.0, False)


def test_float64_keeps_its_accuracy():
    for function in Function:
        invariant_cases.check_rows("cpu", torch.float64, 37, function)
    invariant_cases.check_matmul("cpu", torch.float64, 2, 5, 37, 9, False, adds_by_fmas=False)
    invariant_cases.check_dense_attention("cpu", torch.float64, 2, 3, 9, 11, 1.5, True, True)


def checked_natively(model):
    """Runs a `Generator`'s check of itself now. In Triton's interpreter it would take half a minute."""
    return mock.patch.object(routes, "choose", return_value=routes.choose(model, []))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_generator_agrees_with_the_forward_on_other_backends(backend):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model, prompts = tiny("qwen3", **sizes, num_attention_heads=2, num_key_value_heads=1), [[4, 9], [7]]
    with torch.no_grad(), checked_natively(quantize_(model, "int8-exact")), using(backend):
        completion, _ = Generator(model).generate(prompts, 3)
        logits = invariant_(model)(torch.tensor([prompts[0] + completion.token_ids])).logits[0, 1:-1]
        assert_equal(logprobs(logits, completion.token_ids), completion.logprobs)


@pytest.mark.parametrize("preset", ["int8-exact", "fp8-dynamic"])
def test_on_a_gpu_norms_and_gates_quantize_for_the_next_layer(preset):
    with using("triton"), torch.no_grad():
        from tpquant.kernels.cuda import quantizer, shared_inputs

        layer = quantize_(tiny("llama", intermediate_size=40), preset).model.layers[0]
        block, x, learned = torch.nn.Sequential(layer.input_layernorm, layer.mlp), torch.randn(3, 96), {}
        fuse_(block)
        with shared_inputs.fusing(learned):
            unfused = block(x)
            with mock.patch.object(quantizer.Quantizer, "__call__", side_effect=AssertionError("a launch of its own")):
                assert_equal(block(x), unfused)


def test_on_a_gpu_a_generator_sees_a_hook_write_to_a_norms_output():
    def in_place(module, args, output):
        output.data.neg_()

    model = tiny("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    norm, found = quantize_(model, "int8-exact").model.layers[0].post_attention_layernorm, []
    for hook in (in_place, lambda module, args, output: -output):
        with torch.no_grad(), checked_natively(model), using("triton"), norm.register_forward_hook(hook):
            found.append(Generator(model).generate([[4, 9]], 1)[0].logprobs)
    assert_equal(*found)


@pytest.mark.skipif(native.instruction_set() not in ("avx512", "amx"), reason=Needs.AVX512.value)
def test_avx2_and_avx512_give_the_same_bits():
    model, avx2 = quantize_(tiny("gemma2", intermediate_size=100), "int8-exact"), using("avx2")
    wide = Generator(model).generate([list(range(40))], 5, temperature=1.0, seeds=[0])
    with avx2:
        assert native.instruction_set() == "avx2"
        narrow = Generator(quantize_(tiny("gemma2", intermediate_size=100), "int8-exact"))
        assert_equal(narrow.generate([list(range(40))], 5, temperature=1.0, seeds=[0])[0].logprobs, wide[0].logprobs)

    @given(linear_problems().filter(lambda problem: cpu.supports(*problem)))
    def check(problem):
        with avx2:
            narrow = cpu.linear(*problem)
        compare = (
            assert_equal if problem[1].spec.exact else lambda *outs: assert_close(*outs, scale=size_of_terms(*problem))
        )
        compare(narrow, cpu.linear(*problem))

    check()
