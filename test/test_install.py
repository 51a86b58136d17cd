"""Each way of installing, into a new environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from support.models import SMOLLM_135M

ROOT = Path(__file__).parent.parent


def run(*command, cwd, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | environment
    result = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True, timeout=550)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://localhost{ROOT}",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("source", "compiler"), [("wheel", False), ("sdist", True), ("git", True), ("sdist", False)])
def test_installs_and_generates(built, source, compiler, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    programs, address = tmp_path / "env/bin", built[source] if source == "git" else built[source].as_uri()
    tools = {} if compiler else {"CC": "/no/compiler", "CXX": "/no/compiler"}
    requirements = f"tpquant[models] @ {address}", f"torch=={torch.__version__.partition('+')[0]}"
    run(programs / "pip", "install", "--no-cache-dir", *requirements, cwd=tmp_path, **tools)

    imported = run(programs / "python", "-c", "import tpquant", cwd=tmp_path)
    assert not imported.stdout + imported.stderr
    (package,) = (tmp_path / "env").glob("lib/*/site-packages/tpquant")
    assert (package / "py.typed").exists() and list(package.parent.glob("tpquant-*/licenses/LICENSE"))

    options = "--tp", 2, "--quant", "int8-exact", "--max-new-tokens", 12, "--json"
    answer = run(programs / "tpquant", "generate", SMOLLM_135M, *options, cwd=tmp_path)
    assert "blue" in json.loads(answer.stdout)["text"]
    is_native = compiler or source == "wheel"
    assert bool(list(package.glob("kernels/cpu/_library*"))) == is_native
    assert answer.stderr.count("slow plain-torch path") == (not is_native), answer.stderr


@pytest.mark.parametrize("compiler", [True, False])
def test_an_error_in_the_kernels_fails_the_build_where_there_is_a_compiler(compiler, tmp_path):
    (sources := tmp_path / "tpquant/kernels/cpu/csrc").mkdir(parents=True)
    (sources / "broken.cpp").write_text("#error a planted mistake\n")
    shutil.copy(ROOT / "tpquant/kernels/cpu/csrc/abi.h", sources)
    shutil.copy(ROOT / "setup.py", tmp_path)
    environment = os.environ | ({} if compiler else {"CC": "/no/compiler", "CXX": "/no/compiler"})
    command = sys.executable, "setup.py", "build_ext", "--inplace"
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode != 0) == compiler, result.stderr
    assert ("a planted mistake" if compiler else "no C++ compiler") in result.stderr
