"""Small random transformers models, and the real ones."""

from pathlib import Path

import huggingface_hub
import torch
import transformers

SMOLLM_135M, SMOLLM_360M = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
GPT2 = "openai-community/gpt2"

_COMMON = {"vocab_size": 101, "hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 2}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1}
_COMMON |= {"max_position_embeddings": 64}
FAMILIES = {
    "llama": {"num_attention_heads": 6, "num_key_value_heads": 3, "tie_word_embeddings": True},
    "mistral": {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 12},
    "qwen2": {"num_attention_heads": 6, "num_key_value_heads": 2},
    "qwen3": {"num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 16},
    "gemma": {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    "phi3": {"num_attention_heads": 6, "num_key_value_heads": 3},
    "mixtral": {"num_attention_heads": 6, "num_key_value_heads": 2, "num_local_experts": 4},
    "gpt2": {"num_attention_heads": 3},
}
_ROUTED = {"num_experts": 12, "num_experts_per_tok": 5, "moe_intermediate_size": 40, "norm_topk_prob": True}
_WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_OTHERS = {
    "gemma2": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, **_WINDOWED}
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 10, **_WINDOWED},
    "qwen3_moe": {"num_attention_heads": 6, "num_key_value_heads": 2, **_ROUTED},
    "gpt_oss": {"num_attention_heads": 6, "num_key_value_heads": 2, "num_local_experts": 4, **_WINDOWED},
}
INVARIANT_FAMILIES = [*FAMILIES, "gemma2", "gemma3_text", "qwen3_moe"]
_HALF = dict.fromkeys(["mistral", "gemma", "gpt2", "qwen3_moe"], torch.bfloat16)
_HALF |= dict.fromkeys(["qwen2", "phi3", "gemma2"], torch.float16)
FAMILIES_AND_DTYPES = [(family, _HALF.get(family, torch.float32)) for family in INVARIANT_FAMILIES]
TOKENS = torch.tensor([[5, 100, 17, 3, 64, 50, 33], [9, 2, 77, 34, 68, 1, 99]])


def tiny(family, **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(_COMMON | (FAMILIES | _OTHERS).get(family, {}) | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start as zeros and norms as ones, which would hide mistakes
            parameter.data += torch.randn_like(parameter) * 0.1
    return model


def as_floats(quantized, floats):
    """Fills a float model with the values that a quantized one's weights stand for, and returns it."""
    state = quantized.state_dict()
    floats.load_state_dict({name: x.dequantize() if hasattr(x, "qdata") else x for name, x in state.items()})
    return floats


def pretrained(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


@torch.no_grad()
def prefill_and_decode(model, tokens=TOKENS, steps=2):
    outputs = [model(tokens[:, :-steps], use_cache=True)]
    for column in tokens[:, -steps:].split(1, 1):
        outputs.append(model(column, cache=outputs[-1].cache, use_cache=True))
    return torch.cat([out.logits for out in outputs], 1)


def real_tokenizer(name=SMOLLM_135M):
    """By its hub id, transformers would list the repository, and retry for half a minute on a mirror that cannot."""
    files = [
        huggingface_hub.hf_hub_download(name, f"{stem}.json") for stem in ("tokenizer", "tokenizer_config", "config")
    ]
    return transformers.AutoTokenizer.from_pretrained(Path(files[0]).parent)
