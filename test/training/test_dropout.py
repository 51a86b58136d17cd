"""Dropout draws independent masks on the ranks' shards, and equal ones on what they all hold."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, assert_equal, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.utils.checkpoint import checkpoint

from tpquant import comm, parallelize
from tpquant.comm.group import exchange, group_of
from tpquant.parallel.styles import dropout

PLAN = {"up": "colwise", "down": "rowwise"}


class Block(nn.Module):
    """Returns its masks too: one on the split width, one on the input meanwhile, and one on the output."""

    def __init__(self, hidden, reentrant=None):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(16, hidden), nn.Dropout(0.25), nn.Linear(hidden, 16)
        self.call = (lambda f, h: f(h)) if reentrant is None else functools.partial(checkpoint, use_reentrant=reentrant)
        self.show = lambda h: None  # until it is sharded, or the plan would gather the features

    def forward(self, x):
        h = self.up(x).tanh() + 2
        beside = F.dropout(x, 0.25, self.training)
        h = self.call(self.drop, h)
        out = self.drop(self.down(h))
        return out + beside, self.show(h), beside != 0, out != 0


def runner(model, how):
    if how == "checkpoint":
        return lambda x: checkpoint(model, x, use_reentrant=False)
    if how == "compiled checkpoint":
        return torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True)
    if how == "module":
        return torch.compile(model, fullgraph=True)
    return torch.compile(lambda x: model(x), fullgraph=True, backend=how) if how in ("aot_eager", "inductor") else model


@on_ranks(2)
@pytest.mark.parametrize("hidden", quick_and_slow([128], [129]))
@pytest.mark.parametrize(
    "how",
    quick_and_slow(
        ["eager", "checkpoint", "inside", "reentrant", "aot_eager"], ["inductor", "module", "compiled checkpoint"]
    ),
)
def test_masks_and_gradients(mesh, how, hidden):
    whole, rank = Block(hidden, {"inside": False, "reentrant": True}.get(how)), mesh.get_local_rank()
    model = parallelize(copy.deepcopy(whole), mesh, PLAN)
    model.show = lambda h: h != 0
    run, earlier = runner(model, how), None
    for seed in (0, 1 + rank, None):
        if seed is not None:
            torch.manual_seed(seed)
        x, expected_x = (varied(64, 16).requires_grad_() for _ in range(2))
        out, local_mask, beside, last = run(x)
        out.square().sum().backward()
        assert type(out) is type(local_mask) is torch.Tensor
        masks = exchange(local_mask, group_of(mesh))
        assert abs(local_mask.float().mean() - 0.75) < 0.03
        assert abs((masks[0].flatten()[:4000] == masks[1].flatten()[:4000]).float().mean() - 0.625) < 0.04
        assert earlier is None or not torch.equal(local_mask, earlier)
        earlier = local_mask
        h = (whole.up(expected_x).tanh() + 2) * torch.cat(masks, 1) / 0.75
        expected = (whole.down(h) * last + expected_x * beside) / 0.75
        expected.square().sum().backward()
        assert_close(out, expected, 1e-4), assert_close(x.grad, expected_x.grad, 1e-4)
        assert_equal(*exchange(out.detach(), group_of(mesh)))
        assert len(set(exchange(torch.rand(()).item(), group_of(mesh)))) == (1 if seed == 0 else 2)


@on_ranks(2)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("how", quick_and_slow(["eager"], ["aot_eager"]))
def test_equal_heads_get_different_attention_masks(mesh, attention, how):
    options = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_dropout": 0.5, "num_hidden_layers": 1}
    model = tiny("llama", attn_implementation=attention, use_cache=False, **options).train()
    layer, seen = model.model.layers[0].self_attn, []
    layer.q_proj.weight.data = layer.q_proj.weight.data[:48].repeat(2, 1)
    parallelize(model, mesh)
    layer.o_proj.register_forward_pre_hook(lambda module, args: seen.append(args[0].detach() + 0))
    runner(model, how)(TOKENS).logits.sum().backward()
    assert not torch.allclose(*comm.all_gather(seen[0][None], mesh))


@on_ranks(2)
def test_loras_dropout_under_checkpointing_is_the_unsharded_one(mesh):
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    whole = peft.get_peft_model(tiny("llama", num_hidden_layers=1, num_key_value_heads=2), config).train()
    whole.gradient_checkpointing_enable()
    model, logits = parallelize(copy.deepcopy(whole), mesh), []
    for each, seed in ((model, mesh.get_local_rank()), (whole, 0)):
        torch.manual_seed(seed)
        logits.append(each(TOKENS).logits)
        logits[-1].square().sum().backward()
    assert_close(*logits, 1e-4)
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        if theirs.requires_grad:
            assert_close(ours.grad.flatten(), theirs.grad.flatten(), 1e-4)


@on_ranks(2)
def test_each_ranks_tokens_get_their_own_mask(mesh):
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16), nn.Dropout(0.5))
    parallelize(model, mesh, {"0": "colwise", "1": "rowwise_scatter"})
    assert not torch.equal(*comm.all_gather(model(varied(1, 8, 16)) == 0, mesh))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.ones(5, 5).tril(-1).bool(), "scale": 2}])
def test_a_graphs_attention_is_torchs(options, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    q, k, v = varied(2, 4, 5, 8), varied(2, 2, 5, 8, seed=1), varied(2, 2, 5, 8, seed=2)
    expected = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    assert_close(dropout._attention(q, k, v, enable_gqa=True, **options), expected)
