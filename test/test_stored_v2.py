"""Files from the release that brought format version 2. Never regenerate them: they stand for what users have."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support.helpers import assert_close, assert_equal
from support.ranks import PROCESSES, TIMEOUT, on_ranks

import tpquant
from tpquant.launch import launcher

V2 = Path(__file__).parent / "checkpoint/fixtures/v2"
PRESETS = ["int8-exact", "int4-exact"]


def blank(preset):
    config = transformers.AutoConfig.from_pretrained(V2 / preset / "saved", tie_word_embeddings=True)
    del config.quantization_config
    return tpquant.quantize_(transformers.LlamaForCausalLM(config), preset)


def assert_has_the_stored_values(model, preset):
    state = tpquant.full_state_dict(model)
    values = {name: value.dequantize() if hasattr(value, "qdata") else value for name, value in state.items()}
    assert_equal(values, torch.load(V2 / preset / "values.pt"))


@on_ranks(3)
@pytest.mark.parametrize("preset", PRESETS)
def test_weights_open_on_other_ranks(mesh, preset):
    assert_has_the_stored_values(tpquant.load(V2 / preset / "saved", mesh), preset)

    model = tpquant.parallelize(blank(preset), mesh)
    model.load_state_dict(torch.load(V2 / preset / "state.pt"))
    assert_has_the_stored_values(model, preset)

    model = tpquant.parallelize(blank(preset), mesh)
    dcp.load(state := model.state_dict(), checkpoint_id=V2 / preset / "distributed", process_group=mesh.get_group())
    model.load_state_dict(state)
    assert_has_the_stored_values(model, preset)


def check_pickled_model(path, folder):
    """It gives the output that it gave, trains if it did, and can be pickled again."""
    saved = torch.load(path, weights_only=False)
    torch.save(saved["model"], again := folder / path.name)
    for model in (saved["model"], torch.load(again, weights_only=False)):
        output = model(saved["input"])
        output = getattr(output, "logits", output)
        is_invariant = any(word in path.name for word in ("invariant", "trainer", "experts"))
        (assert_equal if is_invariant else assert_close)(output.detach(), saved["output"])
        if trainable := [parameter for parameter in model.parameters() if parameter.requires_grad]:
            output.square().sum().backward()
            assert all(parameter.grad is not None for parameter in trainable), path.name


@pytest.mark.parametrize("name", sorted(path.name for path in (V2 / "models").iterdir()))
def test_a_pickled_model(name, tmp_path):
    check_pickled_model(V2 / "models" / name, tmp_path)


def test_pickled_sharded_models(tmp_path):
    """They name their process group, so they need ranks of their own."""
    process = PROCESSES.Process(target=runpy.run_path, args=(__file__, {"FOLDER": tmp_path}, "launch"))
    process.start()
    process.join(TIMEOUT.total_seconds())
    process.kill()
    assert process.exitcode == 0


@torch.enable_grad()
def check_pickled_shards(mesh):
    paths = sorted((V2 / "sharded").glob(f"*.rank{mesh.get_local_rank()}.pt"))
    for path in paths:
        check_pickled_model(path, globals()["FOLDER"])
    return len(paths)


if __name__ == "launch":
    assert launcher.launch(check_pickled_shards, 2) == 4
