"""Plants one plausible fault at a time in a copy of the package, and fails unless `make test` would notice it.

`python -m tools.faults [WORD ...]` tries those whose names have one of the words.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str  # the file that should notice, to save running them all


FAULTS = [
    Fault(
        "a slice takes the next scale",
        "formats/grid.py",
        "first = axis.block_of(start)",
        "first = axis.block_of(start + 1)",
        "tensor/test_algebra.py",
    ),
    Fault("codes are truncated", "formats/casts.py", "scaled.round_()", "scaled.trunc_()", "tensor/test_matmul.py"),
    Fault(
        "a row of e5m2 is off by one",
        "formats/elements.py",
        "min_exponent=-14",
        "min_exponent=-13",
        "tensor/test_new_element.py",
    ),
    Fault(
        "an embedding ignores its offset",
        "tensor/ops_copy.py",
        "(flat + rows.offset) // rows.block",
        "flat // rows.block",
        "tensor/test_matmul.py",
    ),
    Fault(
        "a copy keeps the old scales",
        "tensor/ops_copy.py",
        "        target.scales.write(scales)",
        "        pass",
        "tensor/test_copy.py",
    ),
    Fault(
        "the backward product keeps the row offset",
        "kernels/interface.py",
        "row_offset=old.col_offset",
        "row_offset=old.row_offset",
        "parallel/test_layers.py",
    ),
    Fault(
        "every expert has the first one's scales",
        "kernels/interface.py",
        "self.codes[index], self.scale[block]",
        "self.codes[index], self.scale[0]",
        "tensor/test_matmul.py",
    ),
    Fault(
        "C++ takes the next row's scale",
        "kernels/cpu/csrc/weights.h",
        "w.scale)[row + i]",
        "w.scale)[row + (i | 1) % count]",
        "tensor/test_matmul.py",
    ),
    Fault(
        "Triton drops the row offset",
        "kernels/cuda/triton_elements.py",
        "(rows + layout.row_offset) //",
        "rows //",
        "kernels/test_cuda_interpreted.py",
    ),
    Fault(
        "ranks keep their own activation scales",
        "sharding/maxima.py",
        "        return all_max(own, group)",
        "        return own",
        "parallel/test_layers.py",
    ),
    Fault(
        "cut groups are not agreed on",
        "sharding/maxima.py",
        '"amax"), group)',
        '"amax"), group._replace(size=1))',
        "parallel/test_layers.py",
    ),
    Fault(
        "a shard keeps its own maxima",
        "sharding/maxima.py",
        "            own.copy_(edge[in_edge])",
        "            pass",
        "parallel/test_either_order.py",
    ),
    Fault(
        "the sum over ranks is missing",
        "linear/stages.py",
        "return collectives.all_sum(sums, tp.group)",
        "return sums",
        "parallel/test_layers.py",
    ),
    Fault(
        "each rank adds the bias",
        "linear/stages.py",
        "add_bias(_added_up(sums, tp), bias)",
        "_added_up(add_bias(sums, bias), tp)",
        "parallel/test_layers.py",
    ),
    Fault(
        "a local layer adds the bias on each rank",
        "parallel/styles/layers.py",
        " * (site.group.rank == 0)",
        "",
        "parallel/test_styles.py",
    ),
    Fault(
        "scattered sums take the first biases",
        "linear/stages.py",
        "bias.narrow(0, start, count)",
        "bias.narrow(0, 0, count)",
        "parallel/test_exact_sums.py",
    ),
    Fault(
        "a scattered bias lacks other ranks' gradients",
        "linear/stages.py",
        "bias = collectives.fan_out(bias, tp.group)",
        "pass",
        "parallel/test_styles.py",
    ),
    Fault(
        "a colwise input's gradient is not summed",
        "parallel/styles/layers.py",
        "whole = fan_out(activations.replicated(site, x, self.input_dim), site.group)",
        "whole = activations.replicated(site, x, self.input_dim)",
        "parallel/test_layers.py",
    ),
    Fault(
        "two ranks embed the token at a cut",
        "parallel/styles/layers.py",
        "(whole >= stop)",
        "(whole > stop)",
        "parallel/test_styles.py",
    ),
    Fault(
        "a repeated head's gradient counts on each rank",
        "training/fp8.py",
        "torch.where(stands_in, whole.index_select(1, own), 0)",
        "whole.index_select(1, own)",
        "training/test_parity.py",
    ),
    Fault(
        "a repeated head counts twice in the norm",
        "parallel/state/clip.py",
        " / own_holders",
        "",
        "training/test_optimizers.py",
    ),
    Fault(
        "a loaded shard takes the first scales",
        "checkpoint/lazy/stored.py",
        "own.indices(count)[:2]",
        "(0, len(range(count)[own]))",
        "checkpoint/test_save.py",
    ),
    Fault(
        "a window is one token too wide",
        "engine/kv_cache.py",
        "(stops - window)",
        "(stops - window - 1)",
        "engine/test_generator.py",
    ),
    Fault(
        "a reused page keeps its old name",
        "engine/block_manager.py",
        "del self._by_content[self._contents.pop(page)]",
        "pass",
        "engine/test_scheduler.py",
    ),
    Fault(
        "a cut group is searched without its other part",
        "sharding/halos.py",
        "shared = all_max(shared, group)",
        "shared = shared.clamp(min=0)",
        "parallel/test_four_bits.py",
    ),
    Fault(
        "GPTQ v1's zero points are taken as stored",
        "checkpoint/readers/gptq_and_awq.py",
        "added=1",
        "added=0",
        "checkpoint/test_four_bit_formats.py",
    ),
]


def is_noticed(fault, copy):
    path = copy / "tpquant" / fault.file
    original = path.read_text()
    path.write_text(original.replace(fault.right, fault.wrong))
    try:
        if "csrc" in fault.file:
            build = [sys.executable, "setup.py", "build_ext", "--inplace", "--force"]
            subprocess.run(build, cwd=copy, check=True, capture_output=True)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-qx",
            "-m",
            "",
            "--timeout=60",
            "--hypothesis-profile=hasty",
            f"test/{fault.tests}",
        ]
        environment = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1"}
        status = subprocess.run(command, cwd=copy, env=environment, capture_output=True, timeout=900).returncode
    finally:
        path.write_text(original)
        for library in ROOT.glob("tpquant/**/*.so"):
            shutil.copy(library, copy / library.relative_to(ROOT))
    return status == 1  # any other is a pass, or a run that never reached the tests


def main():
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
        for fault in FAULTS:
            if any(word in fault.name for word in sys.argv[1:] or [""]):
                noticed = is_noticed(fault, copy)
                print(f"{'noticed' if noticed else 'MISSED'}: {fault.name}", flush=True)
                missed += [] if noticed else [fault.name]
    sys.exit(f"{len(missed)} faults went unnoticed" if missed else 0)


if __name__ == "__main__":
    main()
