"""`tpquant plan` on quantized checkpoints and adapters. The oracle is what `load` then holds and sends."""

import contextlib
import io
import json

import peft
import pytest
import torch
from support import other_writers as other
from support.models import TOKENS
from support.ranks import on_ranks
from support.selection import quick_and_slow

import tpquant
from tpquant.cli.plan import plan
from tpquant.comm.group import exchange, group_of
from tpquant.comm.transport import recording
from tpquant.tensor.queries import stored_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def write_ours(folder, preset):
    tpquant.save(tpquant.quantize_(other.source(), preset) if preset else other.source(), folder)


def write_adapter(folder, preset, loading, **options):
    write_ours(folder / "base", preset)
    config = peft.LoraConfig(r=4, target_modules="all-linear", **options)
    peft.get_peft_model(tpquant.load(folder / "base", **loading), config).save_pretrained(folder)


WRITERS = {
    **{preset: (write_ours, preset) for preset in ("int4", "int4-exact", "fp8-block", "mxfp8", "nvfp4")},
    **{name: (other.write_compressed_tensors, name) for name in ("W8A8", "W4A16_ASYM", "FP8", "NVFP4")},
    "gptq": (other.write_gptq, "gptq"),
    "gptq, Conv1D": (other.write_gptq, "gptq", 64, False, "gpt2"),
    "awq": (other.write_awq,),
    "modelopt": (other.write_modelopt,),
    "gpt-oss": (other.write_gpt_oss,),
    "fine-grained FP8": (other.write_fine_grained,),
    "an adapter on floats": (write_adapter, None, {"config": "int4-exact"}),
    "an adapter on codes": (write_adapter, "int4-exact", {}),
    "an adapter on codes made exact": (write_adapter, "int8", {"exact": True}),
}


def planned(folder, **options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        plan(str(folder), as_json=True, **options)
    return json.loads(printed.getvalue())


@pytest.fixture(params=quick_and_slow(["gptq", "an adapter on codes made exact"], WRITERS))
def written(request, tmp_path):
    write, *arguments = WRITERS[request.param]
    write(tmp_path, *arguments)
    return tmp_path


@on_ranks(2, slow=[3])
def test_the_figures_are_those_of_the_loaded_model(mesh, written):
    report, rank = planned(written, tp=mesh.size()), mesh.get_local_rank()
    model = tpquant.load(written, mesh, dtype=torch.float32)
    with torch.no_grad(), recording() as sent:
        model(TOKENS[:1, :1])
    assert report["bytes_per_rank"][rank] == sum(map(stored_bytes, model.parameters()))
    assert report["collectives_per_token"] == len(sent)
    by_rank = exchange([transfer.nbytes for transfer in sent], group_of(mesh))
    assert report["bytes_sent_per_token"] == sum(map(max, *by_rank))  # the shares of a gather may be uneven


def test_it_does_not_guess_a_stored_format(tmp_path):
    write_ours(tmp_path, "int4")
    stored = planned(tmp_path)
    with pytest.raises(ValueError, match="already quantized"):
        planned(tmp_path, quant="int8")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="pass --quant"):
        planned(tmp_path)
    assert planned(tmp_path, quant="int4")["passes"] == stored["passes"]


def test_it_refuses_the_adapters_that_load_does(tmp_path):
    write_adapter(tmp_path / "dora", None, {}, use_dora=True)
    with pytest.raises(NotImplementedError, match="other than plain LoRA"):
        planned(tmp_path / "dora", quant="none")
    write_adapter(tmp_path / "lora", "int8-exact", {})
    write_ours(tmp_path / "lora/base", "int4-exact")
    with pytest.raises(ValueError, match="the adapter was trained on"):
        planned(tmp_path / "lora")
