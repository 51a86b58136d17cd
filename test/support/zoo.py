"""Tiny models that have no plan of their own, each with example inputs."""

import math

import torch
import torch.nn.functional as F
import transformers
from torch import nn

IDS = torch.tensor([[5, 17, 9, 44, 23, 61, 12], [31, 8, 52, 27, 19, 40, 6]])
_SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
_IMAGES = {"image_size": 16, "patch_size": 4}


class SizedByItsInput(nn.Module):
    """Attention as nanoGPT has it: the width of the input says how wide the heads are."""

    def __init__(self, width, heads):
        super().__init__()
        self.n_head, self.n_embd = heads, width
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, width = x.shape
        parts = self.c_attn(x).split(self.n_embd, 2)
        q, k, v = (part.view(batch, tokens, self.n_head, width // self.n_head).transpose(1, 2) for part in parts)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(out.transpose(1, 2).reshape(batch, tokens, width))


class FusedAttention(nn.Module):
    """Attention as timm has it, with a norm on each head and a slope for each."""

    def __init__(self, width, heads):
        super().__init__()
        self.num_heads, self.head_dim = heads, width // heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.slopes = nn.LayerNorm(self.head_dim), nn.Parameter(torch.rand(heads))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        scores = self.q_norm(q) @ k.mT / math.sqrt(self.head_dim) - self.slopes[:, None, None] * torch.arange(
            x.shape[1]
        )
        return self.proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attention, width=48):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), attention(width, 3), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 80), nn.GELU(), nn.Linear(80, width))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class SmallGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(65, 48), nn.Embedding(16, 48)
        self.h = nn.ModuleList(Block(SizedByItsInput) for _ in range(2))
        self.norm, self.lm_head = nn.LayerNorm(48), nn.Linear(48, 65, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, ids, targets=None):
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.norm(x)), None


class SmallViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm, self.head = nn.Conv2d(3, 48, 4, 4), nn.LayerNorm(48), nn.Linear(48, 10)
        self.blocks = nn.Sequential(Block(FusedAttention), Block(FusedAttention))

    def forward(self, images):
        return self.head(self.norm(self.blocks(self.patches(images).flatten(2).mT)).mean(1))


def _bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=99, **_SIZES)), {"input_ids": IDS}


def _vit():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**_SIZES, **_IMAGES))
    return model, (torch.randn(2, 3, 16, 16),)


def _t5():
    config = transformers.T5Config(vocab_size=99, d_model=48, d_kv=8, d_ff=80, num_layers=2, num_heads=5)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": IDS, "decoder_input_ids": IDS[:, :4]}


def _whisper():
    halves = {"layers": 2, "attention_heads": 3, "ffn_dim": 80}
    sizes = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = transformers.WhisperConfig(
        vocab_size=99, d_model=48, num_mel_bins=8, max_source_positions=6, **sizes, **ids
    )
    inputs = {"input_features": torch.randn(2, 8, 12), "decoder_input_ids": IDS}
    return transformers.WhisperForConditionalGeneration(config), inputs


def _clip():
    text = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 12, **_SIZES}
    config = transformers.CLIPConfig(text_config=text, vision_config=_SIZES | _IMAGES, projection_dim=24)
    return transformers.CLIPModel(config), {"input_ids": IDS, "pixel_values": torch.randn(3, 3, 16, 16)}


def _bloom():
    return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=99, hidden_size=40, n_head=5)), (IDS,)


def _dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(3, 16, num_layers=2, sample_size=8, num_embeds_ada_norm=10)
    return model, (torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.tensor([1, 7]))


def _transformer():
    masks = {"src_key_padding_mask": IDS > 50, "memory_key_padding_mask": IDS > 50}
    inputs = {"src": torch.randn(2, 7, 48), "tgt": torch.randn(2, 4, 48), "tgt_mask": torch.ones(4, 4).triu(1).bool()}
    return nn.Transformer(48, 4, 2, 2, 80, batch_first=True), inputs | masks


MAKERS = {
    "bert": _bert,
    "vit": _vit,
    "t5": _t5,
    "whisper": _whisper,
    "clip": _clip,
    "bloom": _bloom,
    "dit": _dit,
    "timm-like": lambda: (SmallViT(), (torch.randn(2, 3, 16, 16),)),
    "nanogpt-like": lambda: (SmallGPT(), (IDS,)),
    "nn.Transformer": _transformer,
}


def made(name):
    torch.manual_seed(0)
    model, inputs = MAKERS[name]()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval(), inputs


def output_of(model, inputs):
    out = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    return out if isinstance(out, torch.Tensor) else out[0]
