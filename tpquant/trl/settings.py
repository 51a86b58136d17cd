"""Refuses the settings that would set a trainer apart from its sampler, and translates those for sampling."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.formats.configs import Config
from tpquant.nn.shards import groups_of
from tpquant.training.recipes import integer_config
from tpquant.training.straight_through import StraightThrough

_OWN_SAMPLER = "it samples with a Generator"
_REFUSED = {
    "use_vllm": _OWN_SAMPLER,
    "use_transformers_continuous_batching": _OWN_SAMPLER,
    "use_liger_kernel": "Liger's kernels are not batch-invariant",
    "torch_compile": "compiled code rounds otherwise than the sampler",
    "neftune_noise_alpha": "the sampler would not have that noise",
    "cast_lm_head_to_fp32": "the head is quantized, and its sums are exact",
    "bf16_full_eval": "that casts the model, and not its sampler",
    "fp16_full_eval": "that casts the model, and not its sampler",
    "deepspeed": "it runs under DDP or FSDP2",
}
_SAMPLING = {"max_new_tokens", "min_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"}
_SAMPLING |= {"eos_token_id", "temperature", "do_sample"}
_WITHOUT_EFFECT = {"pad_token_id", "bos_token_id", "cache_implementation", "use_cache"}


def refusal(setting: str, reason: str) -> ValueError:
    return ValueError(f"tpquant's GRPOTrainer cannot take {setting}: {reason}")


def exact_config(quant: Any) -> Config:
    config = integer_config(quant)
    if config is None or not StraightThrough.of(config).is_exact:
        raise ValueError(f"quant must be an exact preset or config, such as int8-exact or int4-exact; got {quant!r}")
    return config


def check_arguments(args: Any) -> None:
    """Checks a `GRPOConfig`, before TRL acts on it."""
    for name, reason in _REFUSED.items():
        if getattr(args, name):
            raise refusal(name, reason)
    if (args.model_init_kwargs or {}).get("use_kernels"):
        raise refusal("use_kernels", "the Hub's kernels are not batch-invariant")
    given = args.generation_kwargs or {}
    if unknown := given.keys() - _SAMPLING - _WITHOUT_EFFECT:
        raise refusal(f"{min(unknown)} in generation_kwargs", f"its sampler knows {', '.join(sorted(_SAMPLING))}")
    if given.get("temperature", args.temperature) != args.temperature:
        raise refusal("a temperature in generation_kwargs", "the loss would not use it. Set GRPOConfig's temperature")
    if not (given.get("do_sample", True) and args.temperature > 0):
        raise refusal("greedy decoding", "a prompt's completions would all be the same")
    if given.get("max_new_tokens", args.max_completion_length) is None:
        raise refusal("max_completion_length=None", "its sampler needs a limit")


def check_accelerator(accelerator: Any) -> None:
    """Checks what `accelerate launch` may have set, beside the arguments."""
    fsdp, parallelism = getattr(accelerator.state, "fsdp_plugin", None), accelerator.parallelism_config
    if getattr(accelerator.state, "deepspeed_plugin", None) is not None:
        raise refusal("DeepSpeed", _REFUSED["deepspeed"])
    if accelerator.state.dynamo_plugin.backend.value != "NO":
        raise refusal("a dynamo backend", _REFUSED["torch_compile"])
    if accelerator.mixed_precision == "fp8":
        raise refusal("mixed precision in fp8", "quant sets the precision of its layers")
    if parallelism is not None and parallelism.tp_enabled:
        raise refusal("tensor parallelism", _REFUSED["deepspeed"])
    if fsdp is not None and fsdp.fsdp_version != 2:
        raise refusal("FSDP1", _REFUSED["deepspeed"])
    if fsdp is not None and fsdp.cpu_ram_efficient_loading:
        raise refusal("FSDP's cpu_ram_efficient_loading", "every process needs the weights, to quantize them")


def check_model(model: Any) -> None:
    if (method := getattr(model, "quantization_method", None)) not in (None, "tpquant"):
        raise refusal(f"a model quantized by {getattr(method, 'value', method)}", "it quantizes the model itself")
    if any(getattr(config, "use_dora", False) for config in getattr(model, "peft_config", {}).values()):
        raise refusal("DoRA", "it needs the base's weights as floats. Use plain LoRA")
    if any(name in torch_private.WRAPPED_MODULE_NAMES for name, _ in model.named_children()):
        raise refusal("a compiled model", _REFUSED["torch_compile"])
    if groups_of(model) or any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise refusal("a model that is sharded already", "pass a whole one, and let accelerate apply DDP or FSDP2")
    if len({*getattr(model, "hf_device_map", {}).values()}) > 1:
        raise refusal("a model that a device_map spreads over devices", "each process needs all of it on its own")


def check_datasets(*datasets: Any) -> None:
    for given in datasets:
        for dataset in given.values() if isinstance(given, dict) else [given]:
            if {"image", "images"} & {*(getattr(dataset, "column_names", None) or ())}:
                raise refuse_images()


def refuse_images() -> ValueError:
    return refusal("images", "its sampler takes only text")


def noise_rates(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yields the name, module and attribute of each rate of dropout or of a router's jitter that is not zero."""
    for name, module in model.named_modules():
        is_dropout = isinstance(module, torch_private.DropoutBase)
        for attribute, value in vars(module).items():
            is_rate = attribute == "p" if is_dropout else "dropout" in attribute or "jitter_noise" in attribute
            if is_rate and isinstance(value, float) and value > 0:
                yield name, module, attribute


def sampling_options(config: Any, stop_token_ids: list[int], vocabulary: int) -> dict[str, Any]:
    """Returns the arguments of `Generator.generate` for the `GenerationConfig` that TRL has made."""
    stops = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    options = {
        "max_new_tokens": config.max_new_tokens,
        "top_k": config.top_k,
        "top_p": config.top_p,
        "min_p": config.min_p,
        "repetition_penalty": None if config.repetition_penalty == 1 else config.repetition_penalty,
        "min_tokens": config.min_new_tokens,
        "logit_bias": dict.fromkeys(config.suppress_tokens or (), -math.inf),
    }
    # TRL ends a completion at its own stop tokens, whatever `generation_kwargs` says.
    known_stops = sorted(token for token in {*stops, *stop_token_ids} - {None} if token < vocabulary)
    return {name: value for name, value in options.items() if value} | {"stop_token_ids": known_stops}
