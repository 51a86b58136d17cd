import re
import subprocess
import sys
from pathlib import Path

import pytest

import tpquant
from tools.faults import FAULTS, is_stale

PATCHING = re.compile(
    r"wrapt\.|add_safe_globals|allow_in_graph\(|register_optimizer_step|Interface\.register|register_quantiz|sys\.modules"
)


def test_only_one_file_patches_other_libraries():
    root = Path(tpquant.__file__).parent
    patching = [path.relative_to(root) for path in root.rglob("*.py") if PATCHING.search(path.read_text())]
    assert patching == [Path("_support/patches.py")]


def test_importing_is_silent_and_a_missing_library_is_reported_once():
    script = """
import sys, torch, tpquant
assert not {"torchao", "transformers"} & sys.modules.keys()
for name in ("_library", "_library_avx512"):
    sys.modules[f"tpquant.kernels.cpu.{name}"] = None  # as if there had been no compiler
layer = tpquant.quantize_(torch.nn.Linear(4, 4))
print("imported", file=sys.stderr)
assert torch.equal(layer(torch.zeros(4)), layer.bias) and torch.equal(layer(torch.zeros(4)), layer.bias)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert result.stderr.startswith("imported\n") and result.stderr.count("slow plain-torch path") == 1


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["tpquant, {}", "{}, tpquant"])
def test_registers_whichever_is_imported_first(modules):
    script = f"""
import {modules.format("transformers.modeling_utils, torchao.quantization")}, torch
assert "tpquant" in transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING
torchao.quantization.quantize_(layer := torch.nn.Linear(4, 4), tpquant.Int8Config())
assert isinstance(layer.weight, tpquant.QuantizedTensor)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_every_planted_fault_still_has_its_line_and_its_test():
    assert FAULTS and [fault.name for fault in FAULTS if is_stale(fault)] == []
