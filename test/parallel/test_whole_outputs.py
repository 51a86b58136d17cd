"""Outputs that a library's own code would give differently on one rank's shares."""

import copy
import itertools

import pytest
import torch
import transformers
from support import zoo
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from torch import nn

from tpquant import parallelize


@on_ranks(2, slow=[4])
def test_attention_weights_have_all_heads(mesh):
    whole, inputs = zoo.made("bert")
    whole.set_attn_implementation("eager")
    model = parallelize(copy.deepcopy(whole), mesh)
    torch.testing.assert_close(*(each(**inputs, output_attentions=True).attentions for each in (model, whole)))


@on_ranks(2)
@pytest.mark.filterwarnings("ignore")
def test_torchs_encoder_gives_padded_positions_what_it_did(mesh):
    whole = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, nn.LayerNorm(8)).eval()
    nn.init.normal_(whole.norm.bias)
    model, x = parallelize(copy.deepcopy(whole), mesh, "auto"), torch.randn(2, 4, 8)
    at_the_end = torch.arange(4) >= torch.tensor([[2], [3]])
    for padding, has_gradients in itertools.product([at_the_end, at_the_end.flip(1)], [False, True]):
        with torch.set_grad_enabled(has_gradients):
            torch.testing.assert_close(model(x, None, padding), whole(x, None, padding))


@on_ranks(2)
def test_a_static_cache_of_ones_own(mesh):
    whole = tiny("llama", num_attention_heads=4, num_key_value_heads=2).float()
    model = parallelize(copy.deepcopy(whole), mesh)
    with torch.no_grad():
        cache = transformers.StaticCache(model.config, 32)
        cache.early_initialization(len(TOKENS), 2, whole.config.head_dim, torch.float32, "cpu")
        logits = [model(part, cache=cache).logits for part in TOKENS.chunk(2, 1)]
        torch.testing.assert_close(torch.cat(logits, 1), whole(TOKENS).logits)
