import re
import subprocess
import sys
from pathlib import Path

TUTORIALS = Path(__file__).parent.parent / "tutorials"


def torchrun(script):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_tensor_parallel():
    errors = dict(re.findall(r"(\w+): largest error .* (\S+)", torchrun(TUTORIALS / "tensor_parallel.py")))
    assert errors.keys() == {"eager", "compiled"}
    assert all(float(error) < 1e-5 for error in errors.values())
