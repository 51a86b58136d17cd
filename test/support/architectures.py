"""A tiny random model of any architecture that transformers has, made by shrinking its default config."""

import re

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
OTHERS = {
    "t5": "T5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
    "marian": "MarianMTModel",
    "whisper": "WhisperForConditionalGeneration",
    "switch_transformers": "SwitchTransformersForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration",
    "llama4": "Llama4ForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "ernie4_5_vl_moe": "Ernie4_5_VLMoeForConditionalGeneration",
}
# Their configs do not take this shrinking, or need timm. Any other that fails to build fails its test.
NO_TINY_MODEL = {
    "BltForCausalLM",
    "CohereCompassForCausalLM",
    "DoryForCausalLM",
    "Dots3NoteForCausalLM",
    "Ernie4_5_VLMoeForConditionalGeneration",
    "Gemma3nForConditionalGeneration",
    "Gemma4AssistantForCausalLM",
    "Kolibri1_1ForCausalLM",
    "MusicgenForCausalLM",
    "MusicgenMelodyForCausalLM",
    "Qwen4ExpForCausalLM",
}
# They build, but need more than token ids, or their tiny config does not run in transformers.
NO_TEXT_FORWARD = {"BailingHybridForCausalLM", "Gemma4UnifiedAssistantForCausalLM", "WhisperForConditionalGeneration"}
MODEL_TYPES = {name: kind for table in (CAUSAL, OTHERS) for kind, name in table.items()}
_TYPES = [(name, kind) for table in (CAUSAL, IMAGE_TEXT) for kind, name in table.items()]
# Each language and image-text class. Where several model types share one, the type that it is named after holds.
EVERY = dict(sorted(_TYPES, key=lambda pair: pair[0].lower().startswith(pair[1].replace("_", ""))))
_LIMITS = {
    r"(.*_)?(layers|layer|depth)": 4,
    r".*vocab_size.*": 128,
    r"image_size": 16,
    r"patch_size": 4,
    r".*(attention_heads|n_heads?|num_heads|key_value_heads|kv_heads|query_groups)": 4,
    r".*(head_dim|d_kv|d_head|rotary_dim|kv_channels)": 16,
    r".*(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim|hidden_dim|lru_width)": 64,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|d_inner|lora_rank)": 32,
    r".*(experts_per_tok.*|top_?k|moe_k)": 2,
    r"(n_group|topk_group|n_groups|num_group)": 1,
    r".*(num|n)_(\w+_)?experts": 4,
    r".*(max_position_embeddings|n_positions|n_ctx|max_seq_len)": 64,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_n_groups": 1}
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_DOUBLED = {"attention_hidden_size": 128, "attention_head_dim": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
# What has no default, or must fit the other sizes.
_ALSO = {
    "falcon_h1": _MAMBA,
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **dict.fromkeys(["bailing_hybrid", "kimi_linear"], _HYBRID),
    "blenderbot": {"encoder_layers": 4},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}, "ffn_config": {"ffn_hidden_size": 32}},
    "longcat_flash": {"qk_nope_head_dim": 16, "qk_head_dim": 32},
    "mistral4": {"head_dim": 32},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "paligemma": {"projection_dim": 64},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "glm5_next_text": {"index_topk": 16},
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "nemotron"], _HEADS),
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{kind: {"layer_types": ["conv", "full_attention"] * 2} for kind in ("lfm2", "lfm2_moe")},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0} | _DOUBLED,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 4} | _DOUBLED,
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "qwen4_exp_text": _HEADS,
}
# So that a sequence of a hundred tokens crosses windows and chunks.
_SHORT_SPANS = {
    r".*(max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions)": 128,
    r".*(sliding_window.*|window_size|local_attention)": 12,
    r"attention_chunk_size|floor_scale": 24,
    r"(mamba_)?chunk_size|block_size": 16,
    r"index_topk": 16,
}
_MOST_PARAMETERS = 30_000_000


def _shrunk(config, limits):
    """Returns arguments for a tiny config. They give only sizes, so that what follows from those is worked out anew."""
    arguments = {}
    for key, value in config.to_dict().items():
        limit = next((limit for pattern, limit in limits if re.fullmatch(pattern, key)), None)
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            arguments[key] = {"model_type": inner.model_type, **_shrunk(inner, limits)}
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value >= 128:
            arguments[key] = 3
        elif type(value) is int and limit and value > limit:
            arguments[key] = limit
    if 2 < (vars(config).get("num_key_value_heads") or 0) < (vars(config).get("num_attention_heads") or 0):
        arguments["num_key_value_heads"] = 2  # so that they stay shared
    return arguments | _ALSO.get(config.model_type, {})


def tiny_model(class_name, model_type, for_long_sequences=False, **settings):
    torch.manual_seed(0)
    model_class, config_class = getattr(transformers, class_name), transformers.CONFIG_MAPPING[model_type]
    limits = [*(_SHORT_SPANS.items() if for_long_sequences else ()), *_LIMITS.items()]
    if (
        for_long_sequences
        and getattr(config_class(), "is_decoder", None) is False
        and not config_class().is_encoder_decoder
    ):
        settings["is_decoder"] = True  # BERT and its kind are causal only then
    config = config_class(**_shrunk(config_class(), limits) | settings)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        count = model_class._from_config(config).num_parameters()
    assert count <= _MOST_PARAMETERS, f"{count} parameters"
    model = model_class._from_config(config).eval()
    for rotary in model.modules():
        if len(getattr(rotary, "mrope_section", None) or ()) == 3 and hasattr(rotary, "inv_freq"):
            quarter = len(rotary.inv_freq) // 4
            rotary.mrope_section = [len(rotary.inv_freq) - 2 * quarter, quarter, quarter]
            rotary.config.rope_parameters["mrope_section"] = rotary.mrope_section
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 if parameter.is_floating_point() else 0
    return model


def every_architecture(*quick):
    """Parametrizes a test over `class_name` and `model_type`. Only the classes named run in `make test`."""
    names = sorted(MODEL_TYPES.keys() - NO_TINY_MODEL)
    assert set(quick) <= set(names)
    cases = [
        pytest.param(name, MODEL_TYPES[name], id=name, marks=() if name in quick else pytest.mark.slow)
        for name in names
    ]
    return pytest.mark.parametrize(("class_name", "model_type"), cases)
