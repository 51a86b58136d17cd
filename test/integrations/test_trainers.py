"""transformers' and TRL's own trainers, with their default settings, on quantized and straight-through models."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from support import grpo
from support.helpers import assert_close, assert_close_gradients, assert_equal, assert_same_state
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from trl.trainer.utils import add_fused_lm_head

import tpquant
from tpquant import quantize_, quantize_for_training_

TEXTS = ["7 8 9 10 11", "20 21", "30 31 32", "40 41 42 43 44 45 46"]


def trainer_for(kind, model, folder, adapter=None, **options):
    settings = {"max_steps": 3, "learning_rate": 3e-3, "use_cpu": True, "disable_tqdm": True, "logging_steps": 1}
    settings |= {"output_dir": str(folder), "per_device_train_batch_size": 4, "save_steps": 2}
    options |= {"processing_class": grpo.tokenizer(), "peft_config": adapter}
    if kind == "Trainer":
        rows = [{"input_ids": row, "labels": row} for row in TOKENS.tolist()]
        model = model if adapter is None else peft.get_peft_model(model, adapter)
        return transformers.Trainer(model, transformers.TrainingArguments(**settings), train_dataset=rows)
    if kind == "SFT":
        data = datasets.Dataset.from_dict({"text": TEXTS})
        return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=data, **options)
    if kind == "DPO":
        data = datasets.Dataset.from_dict({"prompt": TEXTS, "chosen": [" 80 81"] * 4, "rejected": [" 60"] * 4})
        return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=data, **options)
    data, settings = datasets.Dataset.from_dict({"prompt": TEXTS}), settings | {"max_completion_length": 4}
    if kind == "distillation":
        args = trl.DistillationConfig(**settings)
        return trl.DistillationTrainer(model, quantize_(grpo.policy()), args=args, train_dataset=data, **options)
    return trl.GRPOTrainer(model, grpo.Reward(), trl.GRPOConfig(**settings, num_generations=4), data, **options)


@pytest.fixture
def base(tmp_path):
    grpo.policy(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


KINDS = ["Trainer", "SFT", "DPO", "GRPO", "distillation"]


def assert_learns(trainer):
    trainer.train()
    norms = torch.tensor(grpo.logged(trainer, "grad_norm"))
    assert len(norms) == 3 and norms.isfinite().all() and (norms > 0).all()
    if not hasattr(trainer, "generation_config"):  # a loss on samples need not fall
        first, *_, last = grpo.logged(trainer, "loss")
        assert last < first


@pytest.mark.parametrize("kind", quick_and_slow(["SFT"], KINDS))
def test_lora_on_a_quantized_base(kind, base, tmp_path):
    trainer = trainer_for(kind, tpquant.load(base, config="int4-exact"), tmp_path, grpo.lora())
    assert_learns(trainer)
    assert_same_state(tpquant.load(tmp_path / "checkpoint-3").state_dict(), trainer.model.get_base_model().state_dict())
    resumed = trainer_for(kind, tpquant.load(base, config="int4-exact"), tmp_path, grpo.lora())
    resumed.train(str(tmp_path / "checkpoint-2"))
    if kind in ("Trainer", "SFT", "DPO"):
        torch.testing.assert_close(grpo.trained_weights(resumed), grpo.trained_weights(trainer))


@pytest.mark.slow
def test_trl_loads_and_quantizes_the_base_itself(base, tmp_path):
    quantization = tpquant.TransformersConfig("int8-exact")
    trainer = trainer_for("SFT", str(base), tmp_path, grpo.lora(), quantization_config=quantization)
    assert_learns(trainer)
    assert_same_state(tpquant.load(tmp_path / "checkpoint-3").state_dict(), trainer.model.get_base_model().state_dict())


@pytest.mark.parametrize("kind", quick_and_slow(["DPO"], KINDS))
def test_a_straight_through_model(kind, base, tmp_path):
    model = quantize_for_training_(tpquant.load(base), "int4-exact")
    assert_learns(trainer_for(kind, model, tmp_path))
    assert not torch.equal(model.lm_head.weight, tpquant.load(base).lm_head.weight)
    assert_same_state(tpquant.load(tmp_path / "checkpoint-3").state_dict(), model.state_dict())


def test_straight_through_experts_are_resumed(tmp_path):
    models = [quantize_for_training_(grpo.policy("experts", num_hidden_layers=1), "int8-exact") for _ in range(2)]
    trainer_for("Trainer", models[0], tmp_path).train()
    trainer_for("Trainer", models[1], tmp_path).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def assert_the_fused_head_is_the_head(make, reference=None):
    model, reference = make(), reference or make()
    add_fused_lm_head(model.get_base_model() if isinstance(model, peft.PeftModel) else model)
    scored = model(input_ids=TOKENS, labels=TOKENS, fused_lm_head=True).log_probs
    expected = reference(TOKENS).logits[:, :-1].log_softmax(-1).gather(-1, TOKENS[:, 1:, None]).squeeze(-1)
    assert_close(scored, expected)
    for each in (scored, expected):
        each.sum().backward()
    assert_close_gradients(model, reference)
    assert_equal(model(input_ids=TOKENS).logits, reference(TOKENS).logits)


def one_layer(family="llama"):
    return tiny(family, num_hidden_layers=1)


@pytest.mark.parametrize("preset", ["int4-exact", "int4", "int8-dynamic"])
@pytest.mark.parametrize("quantize", [quantize_, quantize_for_training_])
def test_the_fused_head_gets_the_rounded_weight(preset, quantize):
    assert_the_fused_head_is_the_head(lambda: quantize(one_layer(), preset))


def test_the_fused_head_takes_a_copy_that_peft_trains():
    adapter = grpo.lora(modules_to_save=["lm_head"], init_lora_weights=False)
    assert_the_fused_head_is_the_head(
        lambda: peft.get_peft_model(quantize_for_training_(one_layer("qwen2"), "int4-exact"), adapter)
    )


@on_ranks(slow=[3])
@pytest.mark.parametrize("quantize", [quantize_, quantize_for_training_])
def test_the_fused_head_of_a_sharded_model(mesh, quantize):
    reference = quantize(one_layer(), "int4-exact")
    assert_the_fused_head_is_the_head(lambda: tpquant.parallelize(quantize(one_layer(), "int4-exact"), mesh), reference)


def test_another_fused_loss_is_still_refused_afterwards():
    add_fused_lm_head(model := quantize_for_training_(one_layer(), "int4"))
    kept = model(input_ids=TOKENS, labels=TOKENS, fused_lm_head=True)
    model.forward = lambda: {"loss": kept.loss}
    with pytest.raises(NotImplementedError, match="would skip its rounding"):
        model()


def test_the_fused_head_refuses_an_fp8_recipe():
    add_fused_lm_head(model := quantize_for_training_(one_layer(), "rowwise"))
    with pytest.raises(NotImplementedError, match="would skip its rounding"):
        model(input_ids=TOKENS, labels=TOKENS, fused_lm_head=True)


def test_nothing_to_train_is_said_before_the_first_step(tmp_path):
    for model, message in [
        (quantize_(one_layer("mixtral")), "only the likes of norms and embeddings"),
        (peft.get_peft_model(quantize_(one_layer()), grpo.lora(inference_mode=True)), "no other parameter requires"),
    ]:
        trainer = trainer_for("Trainer", model, tmp_path)
        assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0
        with pytest.raises(ValueError, match=f"has nothing to train.*{message}"):
            trainer.train()
        assert trainer.state.global_step == 0
    with_a_float_head = quantize_(one_layer(), filter_fn=lambda module, name: name.endswith("proj"))
    assert_learns(trainer_for("Trainer", with_a_float_head, tmp_path))
