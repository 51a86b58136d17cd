"""llama.cpp with Q8_0 or Q4_0 weights, converted here from the same checkpoint."""

import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file

CAPACITY = 2048  # of one call


def convert(folder: Path, target: Path, kind: str) -> None:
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
    names, blocks = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), gguf.GGMLQuantizationType[kind]
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, where transformers rotates a head's two halves.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        values, renamed = tensor.float().numpy(), names.get_name(name, try_suffixes=[".weight"])
        if values.ndim == 2:
            writer.add_tensor(renamed, gguf.quantize(values, blocks), raw_dtype=blocks)
        else:
            writer.add_tensor(renamed, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Decoder:
    """Through the C API, since the Python class runs only one sequence."""

    def __init__(self, path: Path, threads: int, flash_attention: bool) -> None:
        self._owner = llama_cpp.Llama(str(path), n_ctx=32, verbose=False, use_mmap=False)
        self._threads, self._flash_attention = threads, flash_attention
        self._contexts: dict[tuple[int, int], object] = {}
        self._batch = llama_cpp.llama_batch_init(CAPACITY, 0, 1)

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        shape = len(prompts), len(prompts[0])
        if shape not in self._contexts:
            self._contexts[shape] = self._new_context(*shape)
        self._context, self._lengths = self._contexts[shape], [0] * len(prompts)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return self._evaluate(prompts)

    def step(self, tokens: list[int]) -> torch.Tensor:
        return self._evaluate([[token] for token in tokens])

    def _new_context(self, sequences: int, prompt: int) -> object:
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.n_ctx = sequences, (prompt // 256 + 1) * 256 * sequences
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = int(self._flash_attention)
        return llama_cpp.llama_init_from_model(self._owner.model, options)

    def _evaluate(self, chunks: list[list[int]]) -> torch.Tensor:
        batch, count = self._batch, 0
        for sequence, chunk in enumerate(chunks):
            for token in chunk:
                batch.token[count], batch.pos[count], batch.logits[count] = token, self._lengths[sequence], False
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                self._lengths[sequence] += 1
                count += 1
            batch.logits[count - 1] = True
        batch.n_tokens = count
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = llama_cpp.llama_get_logits(self._context)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (len(chunks), self._owner.n_vocab())))
