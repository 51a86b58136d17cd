import pytest
import torch
import transformers
from support.helpers import assert_close, assert_equal, assert_same_state
from support.models import TOKENS, real_tokenizer, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from transformers import AutoModelForCausalLM

import tpquant
from tpquant import QuantizedTensor, TransformersConfig, quantize_


@pytest.mark.parametrize(
    ("family", "preset"),
    quick_and_slow(
        [("llama", "int8-exact"), ("gpt2", "int4-exact"), ("mixtral", "mxfp8")],
        [
            ("llama", "int8-exact"),
            ("qwen2", "fp8-block"),
            ("gpt2", "fp8"),
            ("mixtral", "mxfp8"),
            ("gpt2", "int4-exact"),
            ("mixtral", "nvfp4"),
        ],
    ),
)
def test_from_pretrained_and_save_pretrained(family, preset, tmp_path):
    tiny(family).save_pretrained(tmp_path / "float")
    expected = quantize_(tiny(family), preset)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=TransformersConfig(preset))
    model.save_pretrained(tmp_path / "theirs", max_shard_size="200kB")
    tpquant.save(model, tmp_path / "ours")
    again, report = AutoModelForCausalLM.from_pretrained(tmp_path / "theirs", output_loading_info=True)
    assert not any(report.values())
    models = [model, again, tpquant.load(tmp_path / "theirs"), tpquant.load(tmp_path / "ours")]
    if family != "llama":  # which tpquant.save writes as compressed-tensors
        models.append(AutoModelForCausalLM.from_pretrained(tmp_path / "ours"))
    for each in models:
        assert_same_state(each.state_dict(), expected.state_dict())
        assert [p.requires_grad for p in each.parameters()] == [p.requires_grad for p in expected.parameters()]
        assert_equal(each(TOKENS).logits, expected(TOKENS).logits)


def test_modules_can_stay_in_float(tmp_path):
    tiny("llama").save_pretrained(tmp_path)

    def quantized_names(*skipped):
        config = TransformersConfig(tpquant.Int8Config(32), skipped)
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, dtype=torch.bfloat16)
        assert model(TOKENS).logits.dtype == torch.bfloat16
        return {name for name, weight in model.named_parameters() if isinstance(weight, QuantizedTensor)}

    expected = {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert quantized_names("lm_head", "layers.0", "self_attn") == expected
    assert quantized_names("embed_tokens", "layers.0", "self_attn") == expected  # it is tied to the head
    with pytest.raises(ValueError, match="'lm_haed', which matches no module"):
        quantized_names("lm_haed")


def test_pipeline(tmp_path):
    floats, tokenizer = tiny("llama", vocab_size=49152), real_tokenizer()
    floats.save_pretrained(tmp_path)
    options = {"quantization_config": TransformersConfig("int8-exact")}
    pipeline = transformers.pipeline(
        "text-generation", str(tmp_path), tokenizer=tokenizer, model_kwargs=options, device="cpu"
    )
    assert isinstance(pipeline.model.lm_head.weight, QuantizedTensor)
    (answer,) = pipeline("The capital is", max_new_tokens=4, do_sample=False, return_tensors=True)
    prompt = tokenizer("The capital is", return_tensors="pt")
    assert (
        answer["generated_token_ids"]
        == quantize_(floats, "int8-exact").generate(**prompt, max_new_tokens=4)[0].tolist()
    )


@on_ranks((2, 2))
@pytest.mark.parametrize(
    ("family", "config"),
    quick_and_slow([("llama", "int8")], [("llama", "int8"), ("mistral", "fp8-block"), ("phi3", "int4")]),
)
def test_their_tensor_parallelism_changes_no_weight(mesh, family, config, tmp_path):
    def build():
        return tiny(family, num_attention_heads=4, num_key_value_heads=4, vocab_size=104)

    def on_four_ranks(folder, **options):
        distributed = transformers.DistributedConfig(tp_size=4)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=distributed, **options)

    build().save_pretrained(tmp_path / "float")
    torch.distributed.barrier()
    expected = quantize_(build(), config)
    model = on_four_ranks(tmp_path / "float", quantization_config=TransformersConfig(config))
    model.save_pretrained(tmp_path / "saved")
    torch.distributed.barrier()
    assert_same_state(tpquant.load(tmp_path / "saved").state_dict(), expected.state_dict())
    for each in (model, on_four_ranks(tmp_path / "saved")):
        assert isinstance(each.model.layers[0].mlp.down_proj.weight, torch.distributed.tensor.DTensor)
        assert_same_state(tpquant.full_state_dict(each), expected.state_dict())
        with torch.no_grad():
            assert_close(each(TOKENS).logits, expected(TOKENS).logits, None if config == "int8" else 0.15)


def test_a_tied_weight_that_was_left_in_float_can_still_be_trained(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    config = tpquant.TransformersConfig(modules_to_not_convert=["lm_head"])
    AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config).save_pretrained(
        tmp_path / "own"
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "own").lm_head.weight.requires_grad


def test_a_new_head_stays_trainable_and_a_variant_is_the_one_loaded(tmp_path):
    tiny("qwen2").save_pretrained(tmp_path / "float")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "float", quantization_config=TransformersConfig()
    )
    assert type(classifier.score.weight) is torch.nn.Parameter and classifier.score.weight.requires_grad
    for preset, variant in [("int8", None), ("fp8", "small")]:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=TransformersConfig(preset))
        model.save_pretrained(tmp_path / "both", variant=variant)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "both", variant="small")
    assert_same_state(loaded.state_dict(), model.state_dict())
    assert TransformersConfig("fp8") == TransformersConfig("fp8") != TransformersConfig("int8")
