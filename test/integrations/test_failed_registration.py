"""A library that tpquant cannot register with."""

import sys
from unittest import mock

import peft
import pytest
import torch
import transformers
from support.models import tiny
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import tpquant
from tpquant import integrations


@pytest.fixture
def fail_to_register():
    def fail(name, library):
        with mock.patch.dict(sys.modules, {f"tpquant.integrations.{name}": None}):
            integrations._import(name, library)

    model = transformers.PreTrainedModel
    with (
        mock.patch.dict(torch.nn.modules.module._global_module_registration_hooks),
        mock.patch.object(model, "save_pretrained", vars(model)["save_pretrained"]),
    ):
        yield fail


def test_only_the_uses_that_need_it_are_refused(fail_to_register, tmp_path):
    model = tpquant.quantize_(tiny("llama", num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    for name, library in [("peft_support", peft), ("hf_quantizer", transformers), ("hf_saving", transformers)]:
        fail_to_register(name, library)
    peft.get_peft_model(tiny("llama"), peft.LoraConfig()).unload().save_pretrained(tmp_path / "floats")
    assert torch.equal(tpquant.load(tmp_path).lm_head.weight.qdata, model.lm_head.weight.qdata)
    with pytest.raises(RuntimeError, match=r"support for peft.*ModuleNotFoundError"):
        peft.get_peft_model(model, peft.LoraConfig())
    with pytest.raises(RuntimeError, match="support for transformers"):
        model.save_pretrained(tmp_path)
    with mock.patch.dict(AUTO_QUANTIZATION_CONFIG_MAPPING):
        del AUTO_QUANTIZATION_CONFIG_MAPPING["tpquant"]
        with pytest.raises(RuntimeError, match="support for transformers"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
