"""llama.cpp with Q8_0 weights, converted here from the same checkpoint."""

import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads, layers = config["num_attention_heads"], config["num_key_value_heads"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["merges"]])
    names, q8_0 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, where transformers rotates a head's two halves.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        values, renamed = tensor.float().numpy(), names.get_name(name, try_suffixes=[".weight"])
        if values.ndim == 2:
            writer.add_tensor(renamed, gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(renamed, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Decoder:
    def __init__(self, path: Path, capacity: int, threads: int, flash_attention: bool) -> None:
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention, "use_mmap": False}
        self.model = llama_cpp.Llama(str(path), n_ctx=capacity, verbose=False, **options)

    def prefill(self, prompt: list[int]) -> torch.Tensor:
        self.model.reset()
        return self._evaluate(prompt)

    def step(self, token: int) -> torch.Tensor:
        return self._evaluate([token])

    def _evaluate(self, tokens: list[int]) -> torch.Tensor:
        self.model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).copy())
