"""Which instruction set is chosen, and the blocked kernels of this CPU against the reference."""

import contextlib
import os
import platform
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.helpers import assert_equal, quantized
from support.matmul_cases import many_token_problems

from tpquant.kernels import cpu, reference
from tpquant.kernels.cpu import abi, native
from tpquant.tensor.quantized import as_weight


def load(setting):
    with mock.patch.dict(os.environ, TPQUANT_NATIVE=setting):
        return native._load()


@contextlib.contextmanager
def cpu_with(base, extension, passes_check=True):
    """Replaces each library with one that answers as it would on such a CPU."""

    def library(path):
        is_wide = "avx512" in path
        return mock.Mock(
            tpq_instruction_set=lambda: b"avx2" if not is_wide else b"avx512" if base == "avx512" else None,
            tpq_header_checksum=lambda: abi.CHECKSUM,
            tpq_enable_extension=lambda: extension if is_wide == (extension == abi.Extension.AMX) else 0,
            tpq_check_extension=lambda extension: passes_check,
        )

    with (
        mock.patch.object(native, "Library", library),
        mock.patch.object(native.importlib.util, "find_spec", lambda name: mock.Mock(origin=name)),
    ):
        yield


@pytest.mark.parametrize(
    ("base", "extension", "expected"),
    [
        ("avx2", abi.Extension.NO_EXTENSION, ["avx2"] * 5),
        ("avx2", abi.Extension.AVX_VNNI, ["avx2", *["avx-vnni"] * 4]),
        ("avx512", abi.Extension.AVX_VNNI, ["avx2", "avx-vnni", *["avx512"] * 3]),
        ("avx512", abi.Extension.AMX, ["avx2", "avx2", "avx512", "amx", "amx"]),
    ],
)
def test_the_best_allowed_set_is_chosen(base, extension, expected):
    with cpu_with(base, extension):
        assert [load(setting).instruction_set for setting in (*native.X86_SETS, "")] == expected


def test_an_extension_that_fails_its_check_is_not_used():
    with cpu_with("avx512", abi.Extension.AMX, passes_check=False), pytest.warns(match="amx kernels failed"):
        loaded = load("")
    assert (loaded.instruction_set, loaded.extension) == ("avx512", abi.Extension.NO_EXTENSION)


def test_an_unknown_setting_is_an_error():
    with pytest.raises(ValueError, match="TPQUANT_NATIVE is 'avx3'"):
        load("avx3")


def test_layers_pass_the_extension_to_the_library():
    weight, x = as_weight(quantized(4, 8, config="int8-exact")), torch.ones(2, 8)
    library = mock.Mock(extension=abi.Extension.AMX, **{"tpq_linear.return_value": 0})
    with mock.patch.object(native, "library", lambda: library):
        cpu.linear(x, weight, None)
        cpu.prepare(weight, x.dtype)(x, None)
    assert [call.args[0]._obj.extension for call in library.tpq_linear.call_args_list] == [abi.Extension.AMX] * 2


def test_every_set_of_this_cpu_gives_the_references_bits():
    libraries = {loaded.instruction_set: loaded for loaded in map(load, native.X86_SETS)}
    if platform.machine() == "x86_64" and (info := Path("/proc/cpuinfo")).exists():
        assert ("avx-vnni" in libraries) == ("avx_vnni" in info.read_text().split())
    for x, weight, bias in many_token_problems():
        x_scales = 2 * reference.activation_scales(x, weight.spec)  # as if another rank had larger inputs
        expected = reference.linear(x, weight, bias), reference.accumulate(x, weight, x_scales)
        for loaded in libraries.values():
            with mock.patch.object(native, "library", mock.Mock(return_value=loaded)):
                assert_equal((cpu.linear(x, weight, bias), cpu.accumulate(x, weight, x_scales)), expected)


@pytest.mark.parametrize("size", [(1 << 24) + 1, (1 << 51) - 9, (1 << 51) + (1 << 27), (1 << 62) + (1 << 38)])
def test_a_sum_of_any_size_is_rounded_once(size):
    weight, x_scales = as_weight(quantized(17, 8, config="int8-exact")), torch.ones(2, 1)
    sums = torch.tensor([[1], [-1]]) * (size + torch.arange(-8, 9))
    assert_equal(cpu.finish(sums, weight, None, x_scales, torch.float32), sums.float() * weight.scale.view(1, -1))
