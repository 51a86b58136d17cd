"""Tiny GRPO runs, with TRL's default settings but for their sizes."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file

import tpquant
from support.helpers import assert_same_state
from support.models import tiny

GAP = "sampling/sampling_logp_difference"
PROMPTS = ["7 8 9 10 11", "20", "30 31 32", "40 41 42 43 44 45 46"] * 3
_SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MODELS = {
    "dense": ("llama", _SMALL),
    "experts": ("qwen3_moe", _SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "hybrid": (
        "qwen3_5_text",
        _SMALL | _DELTA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
    ),
}
STOPS = list(range(2, 7)) + list(range(90, 101))  # so that completions have all lengths


def policy(kind="dense", **overrides):
    family, sizes = MODELS.get(kind, (kind, {}))
    model = tiny(family, **sizes | overrides)
    model.generation_config.eos_token_id = STOPS
    return model


def tokenizer():
    """Its words are token ids, in digits."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(101)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2", padding_side="left"
    )


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


class Reward:
    """Prefers high tokens, and keeps all that it has seen."""

    __name__ = "high"

    def __init__(self):
        self.seen = []

    def __call__(self, prompts, completion_ids, **others):
        self.seen.append(list(zip(prompts, completion_ids)))
        return [sum(ids) / len(ids) / 100 for ids in completion_ids]


def trainer(folder, model=None, quant="int8-exact", adapter=None, trainer_options=None, stock=False, **settings):
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4, "max_steps": 3}
    sizes |= {"max_completion_length": 6, "learning_rate": 1e-2, "logging_steps": 1, "use_cpu": True}
    args = trl.GRPOConfig(str(folder), **sizes | {"disable_tqdm": True, "save_strategy": "no"} | settings)
    data = datasets.Dataset.from_dict({"prompt": PROMPTS})
    options = {"train_dataset": data, "eval_dataset": data.select(range(2)), "processing_class": tokenizer()}
    options |= {"peft_config": adapter, **(trainer_options or {})}
    model = policy() if model is None else model
    if stock:
        return trl.GRPOTrainer(model, Reward(), args, **options)
    return tpquant.trl.GRPOTrainer(model, Reward(), args, quant=quant, **options)


def logged(run, name):
    return [entry[name] for entry in run.state.log_history if name in entry]


def assert_trains_with_no_gap(run, **options):
    run.train(**options)
    steps = run.args.max_steps
    assert logged(run, f"{GAP}/max") == logged(run, f"{GAP}/mean") == [0] * steps
    norms = torch.tensor(logged(run, "grad_norm"))
    assert len(norms) == steps and norms.isfinite().all() and (norms > 0).all()


def assert_stops_at_a_gap(run, step):
    """Spoils the first process's logits after `step` steps."""

    class Spoil(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            if run.state.global_step == step and run.accelerator.is_main_process:
                run.model.get_output_embeddings().register_forward_hook(lambda module, args, out: out * 1.01)

    run.add_callback(Spoil())
    with pytest.raises(RuntimeError, match=f"differ from its sampler's.* saved in .*checkpoint-{step}"):
        run.train()


def assert_same_checkpoints(folder, expected):
    assert sorted(x.name for x in folder.rglob("*")) == sorted(x.name for x in expected.rglob("*"))
    (weights,) = expected.glob("*.safetensors")
    assert_same_state(load_file(folder / weights.name), load_file(weights))


def trained_weights(run):
    weights = {name: x.detach() for name, x in run.model.named_parameters() if x.requires_grad}
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for name, x in weights.items()}
