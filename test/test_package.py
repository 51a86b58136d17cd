import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tpquant
from tools.faults import FAULTS, is_stale

REGISTERING = re.compile(
    r"wrapt\.(wrap_|patch_|register_)|add_safe_globals|allow_in_graph\(|register_(optimizer_step|module_|quantiz|graph_)"
    r"|Interface\.register|sys\.(modules\.setdefault|meta_path\.)|mock\.patch"
)
MAY_WRITE = (
    *("_support/patches.py", "_support/torch_private/"),
    *("nn/state.py", "nn/dispatch.py", "migrations.py"),  # only tpquant's own attribute and `forward`
    *("nn/shallow_copy.py", "checkpoint/hf/", "parallel/plan/trace/"),  # only into models that tpquant has built
    *("_support/rebinding.py", "invariant/fusion.py"),  # only into their own copies of a function or a module
)


def patches_in(source):
    """Returns the lines that register with a library, or write to a name from it or behind an object's back."""
    tree = ast.parse(source)
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "module", "").startswith("tpquant")
        for alias in node.names
    }
    written = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and re.search(r"(__dict__|^vars\(\w+\))\.update$", ast.unparse(node.func)):
            written.append(ast.unparse(node.func))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            written.append(f"{ast.unparse(node.args[0])}.attribute")
    return [line.strip() for line in source.splitlines() if REGISTERING.search(line)] + [
        target for target in written if is_patch(target, imported)
    ]


def is_patch(target, imported):
    if re.match(r"(vars\()?(self|cls|ctx|site)\b|os\.environ|sys\.argv", target) or "_tpquant" in target:
        return False
    is_private = re.search(r"\._[a-z]\w*(\[.*\])?$|\.__dict__\b|^vars\(", target)
    return bool(is_private) or re.match(r"\w*", target)[0] in imported


def test_only_one_file_patches_other_libraries():
    root = Path(tpquant.__file__).parent
    found = {path.relative_to(root).as_posix(): patches_in(path.read_text()) for path in root.rglob("*.py")}
    assert found["_support/patches.py"]
    assert {name: patches for name, patches in found.items() if patches and not name.startswith(MAY_WRITE)} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.nn.Module.to = ours",
        "from peft import PeftModel; setattr(PeftModel, name, ours)",
        "model.__dict__['generate'] = ours",
        "attention.__dict__.update(counts)",
        "vars(model)['generate'] = ours",
        "model._weight_conversions = []",
        "wrapt.wrap_function_wrapper('peft', 'get_peft_model', ours)",
        "nn.modules.module.register_module_forward_hook(ours)",
    ],
)
def test_a_patch_is_recognized(source):
    assert patches_in(source)


def test_importing_is_silent_and_a_missing_library_is_reported_once():
    script = """
import sys, torch, tpquant
assert not {"torchao", "transformers"} & sys.modules.keys()
for name in ("_library", "_library_avx512"):
    sys.modules[f"tpquant.kernels.cpu.{name}"] = None  # as if there had been no compiler
print("imported", file=sys.stderr)
layer = tpquant.quantize_(torch.nn.Linear(4, 4))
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
