"""Runs the GPU's code on CPU tensors, in Triton's interpreter."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tpquant._support import torch_private
from tpquant.kernels import cpu, scaled_mm
from tpquant.kernels.cuda import routes

# numpy lacks these, so the interpreter keeps their bits. It truncates them and multiplies them as integers.
NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
torch_mm = torch.mm


def upcast(handle):
    if handle.dtype.scalar not in NARROW:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(NARROW[handle.dtype.scalar]).float().numpy()


def stored_as(values, dtype):
    storage = interpreter._get_np_dtype(dtype)
    if dtype not in NARROW:
        return interpreter.TensorHandle(values.astype(storage), dtype)
    rounded = torch.from_numpy(values.astype(np.float32)).to(NARROW[dtype]).contiguous()
    return interpreter.TensorHandle(rounded.view(torch.uint8).numpy().view(storage), dtype)


def dot(builder, left, right, sums, *precision):
    if left.dtype.scalar == tl.float32:  # a GPU adds these by one chain of FMAs
        total, doubles = sums.data, left.data.astype(np.float64)
        for k in range(doubles.shape[-1]):
            total = (doubles[..., k, None] * right.data[..., None, k, :] + total).astype(np.float32)
        return stored_as(total, tl.float32)
    # float64 holds every integer sum, and numpy multiplies it far faster. The cast wraps as an int32 sum would.
    total = upcast(left).astype(np.float64) @ upcast(right).astype(np.float64) + sums.data
    return stored_as(total.astype(np.int64) if sums.dtype.scalar.is_int() else total, sums.dtype.scalar)


def scaled_mm_on_cpu(left, right, left_scale, right_scale, bias=None, *, out_dtype):
    """`torch._scaled_mm` with row or block scales, which has no CPU kernel."""
    if left_scale.shape[1] > 1:
        left_scale = left_scale.repeat_interleave(128, 1)
        right_scale = right_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    out = (left.float() * left_scale) @ (right.float() * right_scale)
    return (out if bias is None else out + bias).to(out_dtype)


def mm(left, right, out_dtype=None, **options):
    """`torch.mm` with `out_dtype`, which has no CPU kernel."""
    return torch_mm(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), **options)


@contextlib.contextmanager
def interpreted_gpu(capability):
    def cast(builder, source, dtype, *rounding):
        return stored_as(upcast(source), dtype.scalar)

    def multiply(builder, left, right):
        return stored_as(upcast(left) * upcast(right), left.dtype.scalar)

    def subtract(builder, left, right):
        return stored_as(upcast(left) - upcast(right), left.dtype.scalar)

    def bfloat16(builder, value):
        return stored_as(np.array([value]), tl.bfloat16)

    arithmetic = {"cast_impl": cast, "create_fp_to_fp": cast, "create_fmul": multiply, "create_fsub": subtract}
    arithmetic |= {"create_dot": dot, "get_bf16": bfloat16}
    routes.route_for.cache_clear()
    with (
        mock.patch.multiple(interpreter.InterpreterBuilder, create=True, **arithmetic),
        mock.patch.object(scaled_mm, "capability", lambda device: capability),
        mock.patch.object(cpu, "supports", lambda *operands: False),
        mock.patch.object(cpu.invariant, "supports", lambda *operands: False),
        mock.patch.object(torch_private, "scaled_mm", scaled_mm_on_cpu),
        mock.patch.object(torch, "mm", mm),
        np.errstate(all="ignore"),
    ):
        yield
    routes.route_for.cache_clear()
