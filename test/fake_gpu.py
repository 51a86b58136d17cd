"""Stands in for a GPU: fake CUDA tensors, and a record of each Triton launch. As a script, it compiles those."""

import contextlib
import sys
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

from tpquant import QuantizedTensor, kernels
from tpquant.config import PRESETS
from tpquant.kernels import cuda, experts, scaled_mm, triton_matmul
from tpquant.kernels.spec import LinearSpec
from tpquant.tensor.linear import transposed_spec

# A CPU build of torch cannot index a fake CUDA tensor. It holds meta tensors to CUDA's limits, so those stand in.
DEVICE = "cuda" if torch.backends.cuda.is_built() else "meta"


@contextlib.contextmanager
def fake_gpu(capability):
    """Fake tensors have no values, so anything that would wait for the device raises."""
    launches = []
    kernel = mock.MagicMock()
    kernel.__getitem__.return_value = lambda *args, **options: launches.append((args, options))
    with (
        FakeTensorMode() if DEVICE == "cuda" else contextlib.nullcontext(),
        mock.patch.object(triton_matmul, "kernel", kernel),
        mock.patch.object(scaled_mm, "capability", lambda device: capability),
        mock.patch("torch.cuda.device_of", contextlib.nullcontext),
    ):
        yield launches


def fake_operands(config, *shape):
    """Codes, scale and spec."""
    weight = QuantizedTensor.from_float(torch.empty(shape, device="meta"), config)
    return *(
        torch.empty(part.shape, dtype=part.dtype, device=DEVICE) for part in (weight.qdata, weight.scale)
    ), weight.spec


def launches_to_compile(everything):
    cases = [("int8", 1, torch.bfloat16), ("fp8", 1, torch.bfloat16), ("fp8-block", 64, torch.bfloat16)]
    cases += [("mxfp8", 1, torch.float32)]
    if everything:
        dtypes = torch.bfloat16, torch.float16, torch.float32
        cases = [(preset, tokens, dtype) for preset in PRESETS for tokens in (1, 64, 512) for dtype in dtypes]
    with fake_gpu((8, 0)) as launches:
        for preset, tokens, dtype in cases:
            codes, scale, spec = fake_operands(preset, 8192, 8192)
            x, bias = (torch.empty(shape, dtype=dtype, device=DEVICE) for shape in [(tokens, 8192), (8192,)])
            kernels.backend(x, codes).linear(x, codes, scale, bias, spec)
        for preset in ("int8-dynamic", "int8"):
            codes, scale, spec = fake_operands(preset, 4, 512, 512)
            stack = experts.backend(cuda, torch.empty(4, dtype=torch.int32, device=DEVICE), 1, 0)
            x = torch.empty(8, 512, dtype=torch.bfloat16, device=DEVICE)
            stack.accumulate(x, codes, scale, spec, stack.activation_scales(x, spec) if spec.activations else None)
        codes, scale, spec = fake_operands("int8", 512, 512)  # a backward pass, with a scale for each input
        cuda.linear(x, codes.t(), scale.t(), None, LinearSpec(*transposed_spec(spec)))
    return launches


def compile_launch(args, options, arch):
    """Specializes the arguments as a launch would: ones and Nones are constants, and alignment is known."""
    import triton
    from triton.backends.compiler import GPUTarget

    types = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.int8: "i8", torch.int32: "i32"}
    kernel = triton_matmul.kernel
    constants = {name: value for name, value in options.items() if name.isupper()}
    signature, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (name, value) in enumerate(zip(kernel.arg_names, args)):
        is_pointer = isinstance(value, torch.Tensor)
        if not is_pointer and value in (None, 1):
            constants[name] = value
            continue
        signature[name] = f"*{types[value.dtype]}" if is_pointer else "i32"
        if is_pointer or value % 16 == 0:
            attributes[(index,)] = [["tt.divisibility", 16]]
    return triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, attributes),
        target=GPUTarget("cuda", arch, 32),
        options={name: value for name, value in options.items() if name.islower()},
    )


if __name__ == "__main__":
    for launch in launches_to_compile("everything" in sys.argv):
        for arch in (80, 90):
            compiled = compile_launch(*launch, arch)
            print(
                arch,
                len(compiled.asm["cubin"]),
                compiled.metadata.shared,
                "mma" in compiled.asm["ptx"],
                "cp.async.cg" in compiled.asm["ptx"],
            )
