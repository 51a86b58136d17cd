"""Needs NVIDIA GPUs, and is skipped without them. The CPU kernels are the oracle."""

import copy
import json

import pytest
import torch
import transformers
from helpers import ALL_PRESETS, GatedMLP, assert_close, assert_equal, linear_problems, quantized, varied
from hypothesis import given, settings
from models import SMOLLM_135M, TOKENS, tiny
from ranks import run_command

from tpquant import QuantizedTensor, kernels, quantize_, quantize_for_training_
from tpquant.kernels import cuda, reference
from tpquant.training.recipes import RECIPES

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA device")
FP8_SUMS = 2e-2  # FP8 tensor cores keep fewer bits in their sums than float32 has


def to_gpu(*values):
    """With their strides and offsets, which `.to` would drop."""
    return [
        torch.empty(0, dtype=x.dtype, device="cuda").set_(
            x.untyped_storage().cuda(), x.storage_offset(), x.shape, x.stride()
        )
        if isinstance(x, torch.Tensor)
        else x
        for x in values
    ]


@settings(max_examples=60)  # most examples compile a kernel
@given(linear_problems())
def test_matches_the_reference(problem):
    x, codes, _, _, spec = operands = to_gpu(*problem)
    assert kernels.backend(x, codes) is cuda
    actual, expected = cuda.linear(*operands).cpu(), reference.linear(*problem)
    assert_equal(actual, expected) if spec.exact else assert_close(
        actual, expected, FP8_SUMS if spec.activations else None
    )


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_quantizing_gives_the_cpus_weights(preset):
    actual = QuantizedTensor.from_float(*to_gpu(varied(200, 300)), preset)
    assert_equal(actual.dequantize().cpu(), quantized(200, 300, config=preset).dequantize())


@pytest.mark.parametrize("rows", [1, 16, 17, 300])
@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_a_cuda_graph_captures_a_compiled_model(preset, rows):
    from tpquant.integrations.cuda_graph import CapturedStep

    model, x = quantize_(GatedMLP(256, 392).bfloat16(), preset), varied(rows, 256, dtype=torch.bfloat16)
    with torch.no_grad():
        expected = model(x)
        step = CapturedStep(torch.compile(model.to("cuda"), fullgraph=True), *to_gpu(torch.zeros_like(x)))
        assert_close(step(*to_gpu(x)).cpu(), expected, 0.1)


@pytest.mark.parametrize("preset", ["int8", "int8-exact"])
def test_experts(preset):
    model = quantize_(tiny("mixtral"), preset)
    with torch.no_grad():
        expected = model(TOKENS).logits
        assert_close(model.to("cuda")(*to_gpu(TOKENS)).logits.cpu(), expected, 1e-3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_matches_the_emulation(recipe):
    layer, results = quantize_for_training_(GatedMLP(40, 100).w1, recipe), []
    for device in ("cpu", "cuda"):
        own, x = copy.deepcopy(layer).to(device), varied(2, 7, 40).to(device).requires_grad_()
        (out := own(x)).backward(varied(2, 7, 100, seed=1).to(device))
        results.append([value.detach().cpu() for value in (out, x.grad, own.weight.grad)])
    for expected, actual in zip(*results):
        assert_close(actual, expected, FP8_SUMS)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_commands_over_nccl(ranks, tmp_path):
    if ranks > GPUS:
        pytest.skip(f"needs {ranks} GPUs")
    tiny("llama", vocab_size=49152, max_position_embeddings=128).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(SMOLLM_135M).save_pretrained(tmp_path)
    options = "generate", tmp_path, "--quant", "int8-exact", "--max-new-tokens", 8, "--json", "--tp", ranks
    runs = [run_command(*options, *more) for more in (["--device", "cpu"], ["--device", "cuda"], ["--compile"])]
    assert [run.returncode for run in runs] == [0] * 3, [run.stderr for run in runs]
    assert len({tuple(json.loads(run.stdout)["token_ids"]) for run in runs}) == 1
    verified = run_command("verify", tmp_path, "--tp", ranks, "--device", "cuda")
    assert verified.returncode == 0, verified.stdout + verified.stderr
