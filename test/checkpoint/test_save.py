import multiprocessing
import os
import resource
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from support.helpers import ALL_PRESETS, CONFIGS, INT4_IN_UNITS, MLP, assert_close, assert_equal, assert_same_state
from support.models import TOKENS, prefill_and_decode, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import tpquant
from tpquant import QuantizedTensor, full_state_dict, parallelize, quantize_
from tpquant.checkpoint.io.file_names import INDEX
from tpquant.checkpoint.io.safetensors_writer import FileWriter
from tpquant.checkpoint.writers import native

FIXTURES = Path(__file__).parent / "fixtures"
# Between them: uneven and repeated heads, a tied head, packed weights, transposed ones, and experts.
CASES = [
    *(("llama", preset) for preset in ("int8", "fp8-dynamic", "int4-exact")),
    *(("phi3", preset) for preset in ("int8-exact", "fp8-block", "mxfp4", None)),
    *(("gpt2", preset) for preset in ("int8-dynamic", "mxfp8", "nvfp4")),
    *(("mixtral", preset) for preset in ("fp8", "int4", "int4-exact")),
    *(("gemma", preset) for preset in ("mxfp8", None)),
]


def small(family, config, **options):
    model = tiny(family, num_hidden_layers=1, **options)
    return quantize_(model, config) if config else model


@on_ranks((2, 2))
@pytest.mark.parametrize(
    ("family", "preset"),
    quick_and_slow([("phi3", "int8-exact"), ("gpt2", "mxfp8"), ("mixtral", "int4")], CASES),
)
def test_saved_at_one_size_and_loaded_at_another(mesh, tmp_path, family, preset):
    expected, everyone = small(family, preset), DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
    with mock.patch("tpquant.checkpoint.save.MAX_FILE_BYTES", 50_000):
        tpquant.save(parallelize(small(family, preset), everyone), tmp_path)
    assert (tmp_path / INDEX).exists()
    for other in (None, mesh["tp"]):
        loaded = tpquant.load(tmp_path, other)
        assert_same_state(full_state_dict(loaded), expected.state_dict())
        assert len(list(loaded.parameters())) == len(list(expected.parameters()))  # ties included
    if preset == "int8-exact":
        assert_equal(prefill_and_decode(loaded), prefill_and_decode(expected))


@pytest.mark.slow
@on_ranks((2, 2))
def test_every_format_of_a_users_own_module(mesh, tmp_path):
    for config in CONFIGS:
        model = parallelize(
            quantize_(MLP(7, 70), config), mesh["tp"], {"up": "packed_colwise", "down": "packed_rowwise"}
        )
        tpquant.save(fully_shard(model, mesh=mesh["dp"]), tmp_path)
        assert_same_state(
            tpquant.load(tmp_path, model=MLP(7, 70).to("meta")).state_dict(), quantize_(MLP(7, 70), config).state_dict()
        )
        assert len(load_file(tmp_path / "model.safetensors")) >= 6


@pytest.mark.parametrize("tied", quick_and_slow([False], [False, True]))
@pytest.mark.parametrize("preset", [*(name for name in ALL_PRESETS if name != "int4-exact"), INT4_IN_UNITS], ids=str)
def test_plain_transformers_opens_the_result(tmp_path, preset, tied):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128}
    model = small("llama", preset, tie_word_embeddings=tied, **sizes)
    if preset in ("mxfp8", "mxfp4", "nvfp4"):
        model.bfloat16()  # all that compressed-tensors decompresses these formats to
    tpquant.save(model, tmp_path)
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        assert_close(
            opened(TOKENS).logits,
            model(TOKENS).logits,
            1e-3 if preset in ("int8", "int8-exact", "fp8") else 0.08,
        )
    weights = {name: value for name, value in model.state_dict().items() if isinstance(value, QuantizedTensor)}
    assert len(weights) >= 7
    for name, weight in weights.items():
        assert_equal(opened.get_parameter(name).data, weight.dequantize())


def reopened(folder):
    return tpquant.load(folder, model=MLP(64, 96).to("meta")).state_dict()


def interrupted_save(folder, how):
    if how == "disk full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    else:
        FileWriter.close = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    tpquant.save(quantize_(MLP(64, 96), "fp8"), folder)


@pytest.mark.parametrize("how", ["killed", "disk full"])
def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path, how):
    folder, earlier = tmp_path / "model", quantize_(MLP(64, 96))
    tpquant.save(earlier, folder)
    (folder / "notes.txt").write_text("mine")

    def child():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        interrupted_save(folder, how)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == (-signal.SIGKILL if how == "killed" else 1)
    assert_same_state(reopened(folder), earlier.state_dict())
    later = quantize_(MLP(64, 96), "mxfp8")
    tpquant.save(later, folder)
    assert_same_state(reopened(folder), later.state_dict())
    assert (folder / "notes.txt").read_text() == "mine" and os.listdir(tmp_path) == ["model"]


@on_ranks(2)
def test_failures_reach_every_rank(mesh, tmp_path):
    model = parallelize(MLP(8, 8), mesh, {"up": "colwise", "down": "rowwise"})
    full = mock.patch.object(FileWriter, "add", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(OSError, match="No space left"):
        tpquant.save(model, tmp_path)
    if mesh.get_local_rank() == 0:
        with pytest.raises(RuntimeError, match="every rank must call"):
            tpquant.save(model, tmp_path, timeout=0.2)
    tpquant.comm.all_reduce(torch.ones(1), mesh)
    tpquant.save(model, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_newer_format_is_refused(tmp_path):
    with mock.patch.object(native, "_version_for", return_value="5"):
        tpquant.save(quantize_(MLP(64, 96), "int4"), tmp_path)
    with pytest.raises(ValueError, match=r"model\.safetensors has format version 5.*upgrade tpquant"):
        reopened(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_version_1_checkpoints_still_open(name):
    """Never regenerate these: they stand for what users have stored."""
    expected = load_file(FIXTURES / "v1" / name / "expected.tensors")
    state = tpquant.load(FIXTURES / "v1" / name).state_dict()
    assert any(isinstance(value, QuantizedTensor) for value in state.values())
    assert_equal(
        {key: value.dequantize() if hasattr(value, "qdata") else value for key, value in state.items()}, expected
    )


def test_version_1_pickles_still_open():
    stored = torch.load(FIXTURES / "v1/tensor.pt", weights_only=True)
    assert_equal(stored["weight"].dequantize(), stored["expected"])


@on_ranks((2, 2))
@pytest.mark.parametrize(("family", "preset"), quick_and_slow([("phi3", "fp8-block")], CASES))
def test_distributed_checkpoints_reshard(mesh, tmp_path, family, preset):
    expected, everyone = small(family, preset), DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
    for index, (first, second) in enumerate([(everyone, mesh["tp"]), (mesh["tp"], everyone), (everyone, None)]):
        dcp.save(parallelize(small(family, preset), first).state_dict(), checkpoint_id=tmp_path / str(index))
        model = tiny(family, num_hidden_layers=1)
        for parameter in model.parameters():
            nn.init.constant_(parameter, 1.0)
        model = quantize_(model, preset) if preset else model
        state = (parallelize(model, second) if second else model).state_dict()
        dcp.load(state, checkpoint_id=tmp_path / str(index))
        model.load_state_dict(state)
        assert_same_state(full_state_dict(model), expected.state_dict())
