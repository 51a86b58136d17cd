"""Each tutorial runs as a script on the pool's ranks, and the first also under torchrun, as its docstring says."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.models import real_tokenizer, tiny
from support.ranks import on_ranks
from support.server import save_small_model

TUTORIALS = Path(__file__).parent.parent / "tutorials"


def run(mesh, name, *arguments):
    """What the tutorial prints, on a group and a mesh that already exist."""
    with (
        mock.patch("sys.argv", [name, *map(str, arguments)]),
        mock.patch.multiple("torch.distributed", init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch("torch.distributed.device_mesh.init_device_mesh", return_value=mesh),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(TUTORIALS / name), run_name="__main__")
    return output.getvalue()


def check_errors(output, names):
    errors = dict(re.findall(r"(\w+): largest error .* (\S+)", output))
    assert errors.keys() == names and all(float(error) < 1e-5 for error in errors.values())


def test_tensor_parallel():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    result = subprocess.run([*torchrun, TUTORIALS / "tensor_parallel.py"], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    check_errors(result.stdout, {"eager", "compiled"})


@on_ranks(3, slow=[2])
def test_own_style(mesh):
    check_errors(run(mesh, "own_style.py"), set() if mesh.get_local_rank() else {"output", "gradient"})


@on_ranks(slow=[2])
def test_real_model(mesh, tmp_path):
    output = run(mesh, "real_model.py", tmp_path)
    assert mesh.get_local_rank() or ("Paris" in output and output.endswith("same bits on one rank: True\n"))


@on_ranks(2)
def test_training(mesh, tmp_path):
    def losses(steps, *options):
        return [float(loss) for loss in re.findall(r"loss (\S+)", run(mesh, "training.py", "--steps", steps, *options))]

    straight, floats = losses(4), losses(4, "--recipe", "none")
    resumed = losses(2, "--checkpoint", tmp_path)[:1] + losses(4, "--checkpoint", tmp_path)
    assert resumed == straight == pytest.approx(floats, rel=0.02)
    assert mesh.get_local_rank() or floats[1] != straight[1] < straight[0]


@pytest.mark.slow
def test_rollouts(tmp_path):
    tiny("llama", vocab_size=49152, num_hidden_layers=1).save_pretrained(tmp_path)
    real_tokenizer().save_pretrained(tmp_path)
    output = run(None, "rollouts.py", tmp_path / "plot.png", "--model", tmp_path, "--steps", 2, "--seeds", 1)
    exact, ordinary = re.findall(r"difference/max: from (\S+) to (\S+)", output)
    assert exact == ("0", "0") and float(ordinary[0]) > 0 and (tmp_path / "plot.png").stat().st_size


@pytest.mark.slow
def test_serving(tmp_path):
    output = run(None, "serving.py", tmp_path / "plot.png", "--model", save_small_model(tmp_path), "--repeats", 4)
    assert output.startswith("int8-exact: 1 different texts, 1 different") and (tmp_path / "plot.png").stat().st_size
