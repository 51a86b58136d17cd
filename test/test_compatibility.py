"""Programs and files from earlier releases. Never regenerate the fixtures: they stand for what users have.

v1 is the first release, and v2 and v3 those that brought format versions 2 and 3.
"""

import copy
import io
import json
import pickle
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from support.helpers import INT4_IN_UNITS, assert_close, assert_equal
from support.pickles import STABLE_NAMES, names_in, pickled
from support.ranks import PROCESSES, TIMEOUT, on_ranks
from support.released import public_surface
from torch import nn

import tpquant
from tpquant import migrations, styles
from tpquant.launch import launcher
from tpquant.nn.state import state_of
from tpquant.parallel.styles import lookup

V1 = Path(__file__).parent / "checkpoint/fixtures/v1"
V2, V3 = V1.with_name("v2"), V1.with_name("v3")
PLAN = {"0": "packed_colwise", "2": "packed_rowwise"}
REMOVED = {"tpquant generate --compile"}  # it had no effect


def blank(preset):
    return tpquant.quantize_(nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8)), preset)


def values_of(model):
    state = tpquant.full_state_dict(model)
    return {name: value.dequantize() if hasattr(value, "qdata") else value for name, value in state.items()}


def stored(name, **options):
    return torch.load(V1 / "layers" / name, **options)


@pytest.mark.parametrize("release", [V1, V2], ids=["v1", "v2"])
def test_every_released_call_still_binds(release):
    now = public_surface()
    for name, released in json.loads((release / "surface.json").read_text()).items():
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


def blank_llama(folder, config):
    fields = transformers.AutoConfig.from_pretrained(folder / "saved", tie_word_embeddings=True)
    del fields.quantization_config
    return tpquant.quantize_(transformers.LlamaForCausalLM(fields), config)


@on_ranks(3)
@pytest.mark.parametrize(
    ("folder", "config"),
    [(V2 / "int8-exact", "int8-exact"), (V2 / "int4-exact", INT4_IN_UNITS), (V3 / "int4-exact", "int4-exact")],
    ids=["int8-exact", "int4-exact-v2", "int4-exact-v3"],
)
def test_weights_open_on_other_ranks(mesh, folder, config):
    expected = torch.load(folder / "values.pt")
    assert_equal(values_of(tpquant.load(folder / "saved", mesh, config=folder.name)), expected)

    model = tpquant.parallelize(blank_llama(folder, config), mesh)
    model.load_state_dict(torch.load(folder / "state.pt"))
    assert_equal(values_of(model), expected)

    model = tpquant.parallelize(blank_llama(folder, config), mesh)
    dcp.load(state := model.state_dict(), checkpoint_id=folder / "distributed", process_group=mesh.get_group())
    model.load_state_dict(state)
    assert_equal(values_of(model), expected)


def test_a_pickled_config_keeps_the_meaning_of_its_preset():
    assert torch.load(V2 / "int4-exact/config.pt", weights_only=False) == INT4_IN_UNITS


def blank_hybrid():
    """A recurrent block, float layers and experts beside exact ones, and an adapter on an exact rowwise layer."""
    sizes = {"vocab_size": 6, "hidden_size": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    sizes |= {"linear_key_head_dim": 2, "linear_value_head_dim": 2, "linear_num_key_heads": 2}
    sizes |= {"linear_num_value_heads": 4, "num_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    model = transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(layer_types=["linear_attention"], **sizes))
    tpquant.quantize_(model, "int8-exact", lambda module, name: name.endswith(("qkvz", "out_proj", "gate_proj")))
    peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["out_proj"], init_lora_weights=False), model)
    floats = [parameter.requires_grad_() for parameter in model.parameters() if not hasattr(parameter, "qdata")]
    return model, torch.optim.SGD(floats, lr=1.0, momentum=1.0)


def stored_hybrid(world, rank):
    return torch.load(V2 / f"hybrid/rank{rank}of{world}.pt")


@on_ranks(2, 3)
def test_each_ranks_state_dicts_in_layouts_that_have_changed(mesh):
    (model, optimizer), saved = blank_hybrid(), stored_hybrid(mesh.size(), mesh.get_local_rank())
    tpquant.parallelize(model, mesh).load_state_dict(saved["model"])
    assert_equal(values_of(model), torch.load(V2 / "hybrid/values.pt"))

    optimizer.zero_grad()
    optimizer.load_state_dict(saved["optimizer"])  # each momentum equals its parameter, so a step leaves zeros
    floats = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for parameter in floats.values():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert {name for name, value in values_of(model).items() if not value.any()} == floats.keys()


@on_ranks(2)
@pytest.mark.parametrize(("size", "ranks"), [(2, [0, 0]), (2, [1, 0]), (3, [0, 1])], ids=["one", "swapped", "of3"])
def test_other_ranks_state_dicts_are_refused_on_every_rank(mesh, size, ranks):
    model = tpquant.parallelize(blank_hybrid()[0], mesh)
    before = copy.deepcopy(values_of(model))
    with pytest.raises(ValueError, match=r"sharded differently.*its own file"):
        model.load_state_dict(stored_hybrid(size, ranks[mesh.get_local_rank()])["model"])
    assert_equal(values_of(model), before)


def check_pickled_model(saved, name):
    """It gives the output that it gave, trains if it did, and pickles again without a trace of the old names."""
    again = pickled(saved["model"])
    assert names_in(again) <= STABLE_NAMES, name
    for model in (saved["model"], torch.load(io.BytesIO(again), weights_only=False)):
        assert not [key for module in model.modules() for key in vars(module) if key.startswith("_tpquant_")], name
        output = model(saved["input"])
        output = getattr(output, "logits", output)
        is_invariant = any(word in name for word in ("invariant", "trainer", "experts.rank"))
        # Last bits between the layers differ by version, and an exact layer's rounding magnifies them.
        assert_close(output.detach(), saved["output"], 2e-4 if is_invariant and output.itemsize == 4 else None)
        assert not is_invariant or any(state_of(module).op_mode for module in model.modules()), name
        if trainable := [parameter for parameter in model.parameters() if parameter.requires_grad]:
            output.square().sum().backward()
            assert all(parameter.grad is not None for parameter in trainable), name


@pytest.mark.parametrize("name", sorted(str(path.relative_to(V1.parent)) for path in V1.parent.glob("v*/models/*")))
def test_a_pickled_model(name):
    check_pickled_model(torch.load(V1.parent / name, weights_only=False), name)


@pytest.mark.parametrize("release, count", [(V1, 1), (V2, 4)], ids=["v1", "v2"])
def test_pickled_models_of_other_kinds(release, count):
    kinds = torch.load(release / "kinds/whole.pt", weights_only=False)
    assert len(kinds) == count
    for name, saved in kinds.items():
        check_pickled_model(saved, name)


@pytest.mark.parametrize("release", [V1, V2], ids=["v1", "v2"])
def test_every_pickled_style(release):
    by_name = torch.load(release / "kinds/styles.pt", weights_only=False)
    assert len(by_name) > 20
    for name, style in by_name.items():
        assert type(style) is type(lookup(name)), name
        # A field that came later has its default on the class.
        assert {field: getattr(style, field) for field in vars(lookup(name))} == vars(lookup(name)), name


def test_pickled_sharded_models():
    """They name their process group, so they need ranks of their own."""
    process = PROCESSES.Process(target=runpy.run_path, args=(__file__, None, "launch"))
    process.start()
    process.join(TIMEOUT.total_seconds())
    process.kill()
    assert process.exitcode == 0


@torch.enable_grad()
def check_pickled_shards(mesh):
    suffix = f"rank{mesh.get_local_rank()}.pt"
    first = stored(f"sharded.{suffix}", weights_only=False)
    assert_equal(first["model"](first["input"]), first["output"])
    shapes = [list(value.shape) for value in tpquant.full_state_dict(first["model"]).values()]
    assert shapes == [[12, 8], [12], [8, 12], [8]]

    cases = [(path.name, torch.load(path, weights_only=False)) for path in sorted(V2.glob(f"sharded/*.{suffix}"))]
    for release in (V1, V2):
        cases += torch.load(release / f"kinds/sharded.{suffix}", weights_only=False).items()
    for name, saved in cases:
        check_pickled_model(saved, name)
    return len(cases)


def test_an_old_name_opens_a_pickle_and_an_unknown_one_does_not():
    assert pickle.loads(b"ctpquant.config\nInt8Config\n.") is tpquant.Int8Config
    with pytest.raises(AttributeError, match="Int7Config"):
        pickle.loads(b"ctpquant.config\nInt7Config\n.")


def test_no_old_module_hides_a_present_one():
    root = Path(tpquant.__file__).parent
    for name in migrations.OLD_NAMES:
        path = root / name.replace(".", "/")
        exists = path.with_suffix(".py").exists() or (path / "__init__.py").exists()
        assert hasattr(sys.modules[f"tpquant.{name}"], "__file__") == exists, name


if __name__ == "launch":
    assert launcher.launch(check_pickled_shards, 2) == 4 + 6 + 10
