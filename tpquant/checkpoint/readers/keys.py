"""Refuses a config key that a reader does not understand, since it may change what the stored tensors mean."""

from collections.abc import Mapping
from typing import Any

# Each key has ANY, a tuple of the values that are understood, or the keys of its own object.
Keys = Mapping[str, Any]
ANY = None  # the reader takes it into account, or it changes nothing
EVERY_NAME = "*"  # for an object whose keys are the writer's own names


def any_of(names: str) -> Keys:
    return dict.fromkeys(names.split(), ANY)


def check_keys(fields: Any, known: Keys, path: str = "quantization_config") -> None:
    """Raises for a key or a value that `known` lacks. A key that is null or empty passes, whatever its name."""
    for key, value in fields.items():
        rule, name = known.get(key, known.get(EVERY_NAME, ())), f"{path}.{key}"
        if rule is ANY or value in (None, [], {}):
            continue
        if isinstance(rule, Mapping) and isinstance(value, Mapping):
            check_keys(value, rule, name)
        elif isinstance(rule, Mapping) or (value.lower() if isinstance(value, str) else value) not in rule:
            raise NotImplementedError(
                f"this checkpoint has {name} = {value!r:.80}, which tpquant does not understand, and which may change "
                "what its weights mean. Quantize the float model with tpquant, or remove the key if it only takes notes"
            )


# How GPTQModel, AutoGPTQ, AutoAWQ, optimum and transformers calibrated, which layers they chose, and which kernels they
# prefer. GPTQModel keeps `meta` for notes that do not bear on inference.
GPTQ_FAMILY_NOTES = any_of(
    """quant_method method meta lm_head desc_act sym static_groups true_sequential act_group_aware mse damp_percent
    damp_auto_increment dataset tokenizer batch_size pad_token_id model_seqlen block_name_to_quantize
    module_name_preceding_first_block cache_block_outputs modules_in_block_to_quantize modules_to_not_convert
    model_name_or_path model_file_base_name backend use_cuda_fp16 use_exllama disable_exllama disable_exllamav2
    exllama_config max_input_length do_fuse fuse_max_seq_len modules_to_fuse"""
)
# The same for auto-round, which exports to the formats of others.
AUTO_ROUND_NOTES = {
    **any_of(
        """provider autoround_version amp batch_size dataset enable_minmax_tuning enable_norm_bias_tuning
        enable_quanted_input gradient_accumulate_steps iters lr minmax_lr low_gpu_mem_usage nsamples n_samples seqlen
        scale_dtype train_bs quant_block_list to_quant_block_names block_name_to_quantize"""
    ),
    "act_bits": (16, 32),
}
