"""Programs and files from the first release. Never regenerate the fixtures: they stand for what users have."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.helpers import assert_close, assert_equal
from support.ranks import PROCESSES, TIMEOUT, on_ranks
from support.released import public_surface
from torch import nn

import tpquant
from tpquant import styles
from tpquant.launch import launcher

V1 = Path(__file__).parent / "checkpoint/fixtures/v1"
PLAN = {"0": "packed_colwise", "2": "packed_rowwise"}
REMOVED = {"tpquant generate --compile"}  # it had no effect


def blank(preset):
    return tpquant.quantize_(nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8)), preset)


def values_of(model):
    state = tpquant.full_state_dict(model)
    return {name: value.dequantize() if hasattr(value, "qdata") else value for name, value in state.items()}


def stored(name, **options):
    return torch.load(V1 / "layers" / name, **options)


def test_every_released_call_still_binds():
    now = public_surface()
    for name, released in json.loads((V1 / "surface.json").read_text()).items():
        if name in REMOVED:
            continue
        assert name in now
        by_name = {parameter[0]: parameter for parameter in now[name]}
        for index, (parameter, kind, default) in enumerate(released):
            assert by_name[parameter][1] == kind and default in (None, by_name[parameter][2]), (name, parameter)
            assert kind == "KEYWORD_ONLY" or now[name][index][0] == parameter, (name, parameter)
        added = by_name.keys() - {parameter for parameter, _, _ in released}
        assert all(by_name[parameter][2] is not None for parameter in added), name


@pytest.mark.parametrize("preset", ["int8-exact", "int8-dynamic"])
def test_a_pickled_model_gives_the_bits_that_it_gave(preset):
    model, expected = stored(f"{preset}.model.pt", weights_only=False), stored(f"{preset}.expected.pt")
    assert_equal(values_of(model), expected["values"])
    assert_equal(model(expected["input"]), expected["output"])


@on_ranks(2)
def test_each_ranks_pickled_shards(mesh):
    model = tpquant.parallelize(blank("int8-exact"), mesh, PLAN)
    model.load_state_dict(stored(f"int8-exact.rank{mesh.get_local_rank()}.pt"))
    assert_equal(values_of(model), stored("int8-exact.expected.pt")["values"])


@on_ranks(3)
@pytest.mark.parametrize("preset", ["int8-exact", "mxfp8"])
def test_a_distributed_checkpoint_from_two_ranks(mesh, preset):
    model = tpquant.parallelize(blank(preset), mesh, PLAN)
    dcp.load(state := model.state_dict(), checkpoint_id=V1 / "layers" / preset, process_group=mesh.get_group())
    model.load_state_dict(state)
    assert_equal(values_of(model), stored(f"{preset}.expected.pt")["values"])


def test_pickled_configs_layouts_and_styles():
    settings = [tpquant.Int8Config(32), tpquant.Float8Config(), tpquant.MXConfig(), styles.Splitter(2).layout(0, 8)]
    settings += [styles.Colwise(parts=2), styles.Rowwise(), styles.SequenceParallel(), styles.PrepareInput()]
    assert stored("settings.pt", weights_only=False) == [*settings, styles.PrepareFloat8Input()]


def test_a_pickled_model_that_trains_in_fp8():
    saved = stored("training.pt", weights_only=False)
    assert_close(saved["model"](saved["input"]), saved["output"])


def run_pickled_shards(mesh):
    saved = stored(f"sharded.rank{mesh.get_local_rank()}.pt", weights_only=False)
    assert_equal(saved["model"](saved["input"]), saved["output"])
    return [list(value.shape) for value in tpquant.full_state_dict(saved["model"]).values()]


def test_a_pickled_sharded_model():
    """It names its process group, so it needs ranks of its own."""
    process = PROCESSES.Process(target=runpy.run_path, args=(__file__, None, "launch"))
    process.start()
    process.join(TIMEOUT.total_seconds())
    process.kill()
    assert process.exitcode == 0


if __name__ == "launch":
    assert launcher.launch(run_pickled_shards, 2) == [[12, 8], [12], [8, 12], [8]]
