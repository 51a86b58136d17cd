"""What a CPU can check of training's FP8 matmuls on a GPU."""

from unittest import mock

import pytest
import torch
from support.helpers import assert_close, assert_equal, varied
from torchao.prototype.mx_formats.utils import to_blocked

from tpquant import quantize_for_training_
from tpquant._support import torch_private
from tpquant.kernels import scaled_mm
from tpquant.linear import NO_TP
from tpquant.training.casts import cast
from tpquant.training.recipes import RECIPES


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_scaled_mm_with_padding_matches_emulation(recipe):
    """torch has a CPU `_scaled_mm` for one scale, which is all that these take below compute capability 9."""
    results = []
    for supported in (False, True):
        torch.manual_seed(0)
        layer, x = quantize_for_training_(torch.nn.Linear(21, 5), recipe), varied(7, 21).requires_grad_()
        with (
            mock.patch.object(scaled_mm, "is_supported", return_value=supported),
            mock.patch.object(torch_private, "scaled_mm", wraps=torch_private.scaled_mm) as calls,
        ):
            (out := layer(x)).backward(varied(7, 5))
        assert calls.call_count == 3 * supported
        results.append([out.detach(), x.grad, layer.weight.grad])
    for expected, actual in zip(*results):
        assert_close(actual, expected)


def test_mx_scales_are_laid_out_as_torchao_lays_them_out():
    operand = cast(varied(130, 170), torch.float8_e4m3fn, 32, NO_TP, None)
    with mock.patch.object(torch_private, "scaled_mm", return_value=torch.zeros(130, 144)) as call:
        scaled_mm.on_device(operand, operand, torch.float32, 32)
    expected = to_blocked(operand.scale.to(torch.float8_e8m0fnu).view(torch.uint8))
    assert_equal(call.call_args.args[2].view(torch.uint8), expected)


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_training_keeps_to_scaled_mms_limits(recipe, capability):
    """torch holds meta tensors to CUDA's limits."""
    element, block = RECIPES[recipe]
    with mock.patch.object(scaled_mm, "capability", lambda device: capability):
        grads, inputs = (torch.empty(7, width, dtype=torch.bfloat16, device="meta") for width in (5, 21))
        left, right = (
            cast(grads.t(), element, block, NO_TP, None),
            cast(inputs.t(), torch.float8_e4m3fn, block, NO_TP, None),
        )
        assert scaled_mm.on_device(left, right, torch.bfloat16, block).shape == (5, 21)
