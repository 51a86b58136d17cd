"""`invariant_` on a model that a user wrote, and on encoders. The oracle is the same model without it."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.helpers import assert_close, assert_equal
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from tpquant import invariant_

IDS = torch.randint(2, 50, (3, 21), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(21) < torch.tensor([[21], [9], [14]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(36), nn.Linear(36, 108), nn.Linear(36, 36)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 3, 12)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return x + self.out(F.gelu(mixed.transpose(1, 2).flatten(2)))


class Embedder(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.block, self.reentrant = nn.Embedding(50, 36), Block(), reentrant
        self.stock = nn.TransformerEncoderLayer(36, 3, 50, 0.0, batch_first=True)

    def forward(self, ids, mask):
        x = self.table(ids)
        x = (
            self.step(x, mask)
            if self.reentrant is None
            else checkpoint(self.step, x, mask, use_reentrant=self.reentrant)
        )
        x = self.stock(x, src_key_padding_mask=~mask)
        return F.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), dim=-1)

    def step(self, x, mask):
        return self.block(x, mask).tanh()


def alone(model):
    return torch.cat([model(ids[mask][None], mask[mask][None]) for ids, mask in zip(IDS, MASK)])


def gradients(model, run=None):
    (model if run is None else run)(IDS, MASK)[:, 0].sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_embedding_does_not_depend_on_its_batch(dtype):
    plain = Embedder().to(dtype).eval()
    model = pickle.loads(pickle.dumps(invariant_(copy.deepcopy(plain))))
    expected = model(IDS, MASK).detach()
    assert_close(expected, plain(IDS, MASK), 20 * torch.finfo(dtype).eps)
    with torch.inference_mode():
        assert_equal(alone(model), expected)
        on_the_left = torch.stack([ids.roll(int((~mask).sum())) for ids, mask in zip(IDS, MASK)])
        assert_equal(model(on_the_left, MASK.flip(1)), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(alone(model), model(IDS, MASK))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_with_and_without_checkpointing(reentrant):
    assert_close(gradients(invariant_(Embedder(reentrant))), gradients(Embedder()), 1e-4)


@pytest.mark.parametrize("backend", quick_and_slow(["aot_eager"], ["eager", "inductor"]))
def test_compiles_as_one_graph(backend):
    model = invariant_(Embedder(reentrant=False))
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_equal(compiled(IDS, MASK), alone(model))
    assert_close(gradients(model, compiled), gradients(Embedder()), 1e-4)


@pytest.mark.slow
def test_a_compiled_part_and_a_graph_break():
    model, expected = invariant_(Embedder()), invariant_(Embedder())(IDS, MASK)
    model.block.compile(backend="aot_eager", fullgraph=True)
    model.stock.compile(backend="aot_eager", fullgraph=True)
    assert_equal(model(IDS, MASK), expected)
    assert_close(gradients(model), gradients(Embedder()), 1e-4)
    model.stock._compiled_call_impl = None
    model.block.out.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    model.block._compiled_call_impl = None
    assert_equal(torch.compile(model, backend="aot_eager")(IDS, MASK), expected)
    assert not torch.overrides.has_torch_function([IDS])


@on_ranks(2)
def test_fsdp(mesh):
    model = invariant_(Embedder(reentrant=False))
    expected, reference = model(IDS, MASK), Embedder()
    for module in (model.block, model):
        fully_shard(module, mesh=mesh)
    assert_equal(model(IDS, MASK), expected)
    model(IDS, MASK)[:, 0].sum().backward()
    actual = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
    assert_close(actual, gradients(reference), 1e-4)


@torch.no_grad()
def test_torchs_encoder_leaves_its_fast_path():
    plain, x = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(36, 4, 50, batch_first=True), 1).eval(),
        torch.randn(3, 21, 36),
    )
    model = invariant_(copy.deepcopy(plain))
    out = model(x, src_key_padding_mask=~MASK)
    assert_close(out[MASK], plain(x, src_key_padding_mask=~MASK)[MASK])
    assert_equal(out[1:2, :9], model(x[1:2, :9]))


def test_gradients_by_torch_func():
    model = invariant_(Embedder())
    by_name = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, (IDS, MASK))[:, 0].sum())
    actual = torch.cat([x.flatten() for x in by_name(dict(model.named_parameters())).values()])
    assert_close(actual, gradients(Embedder()), 1e-4)


def test_nothing_outside_the_forward_is_replaced():
    x, seen = torch.randn(9, 1001), []
    model, expected = invariant_(nn.Sequential(nn.Softmax(-1))), x.softmax(-1)

    def in_another_thread(*_):
        thread = threading.Thread(target=lambda: seen.append(x.softmax(-1)))
        thread.start()
        thread.join()

    model[0].register_forward_hook(in_another_thread)
    assert not torch.equal(model(x), expected)
    with pytest.raises(IndexError):
        invariant_(nn.Softmax(5))(x)
    assert_equal([*seen, x.softmax(-1)], [expected, expected])


def test_a_forward_that_was_set_on_the_model_runs_in_the_mode():
    model, x = nn.Identity(), torch.randn(9, 1001)
    model.forward = lambda x: x.softmax(-1)
    assert_equal(invariant_(model)(x), invariant_(nn.Softmax(-1))(x))


class Solver(nn.Module):
    def forward(self, x):
        return torch.linalg.solve_triangular(x, x, upper=True)


def test_an_unknown_op_raises_and_names_its_module():
    x = torch.eye(4)
    with pytest.raises(NotImplementedError, match=r"1.0 \(Solver\) calls aten.linalg_solve_triangular"):
        invariant_(nn.Sequential(nn.ReLU(), nn.Sequential(Solver())))(x)
    with pytest.raises(NotImplementedError, match=r"the model \(BatchNorm1d\).* statistics from the batch"):
        invariant_(nn.BatchNorm1d(4))(x)
    with pytest.raises(TypeError, match="0 is TorchScript"):
        invariant_(nn.Sequential(torch.jit.script(Solver())))
    model = invariant_(nn.Sequential(nn.ReLU()))
    model[0].register_forward_hook(lambda module, args, out: torch.linalg.svdvals(out).sum().item() and None)
    with pytest.warns(UserWarning, match=r"a hook on 0 \(ReLU\) calls aten._linalg_svd"):
        assert_equal(model(x), x)


ENCODERS = {
    "bert": transformers.AutoModelForSequenceClassification,
    "roberta": transformers.AutoModelForSequenceClassification,
    "modernbert": transformers.AutoModelForSequenceClassification,
    "deberta-v2": transformers.AutoModelForSequenceClassification,
    "qwen3": transformers.AutoModelForSequenceClassification,
    "mpnet": transformers.AutoModel,
    "t5": transformers.AutoModelForTextEncoding,
}


@pytest.mark.parametrize("family", quick_and_slow(["bert", "t5"], ENCODERS))
@torch.no_grad()
def test_encoders_and_reward_models(family):
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4}
    others = {"vocab_size": 50, "pad_token_id": 1, "num_key_value_heads": 2, "initializer_range": 0.1}
    plain = ENCODERS[family].from_config(transformers.AutoConfig.for_model(family, **sizes, **others)).eval()
    model, ids = invariant_(copy.deepcopy(plain)), IDS.where(MASK, 1)

    def first(output):
        return output[0] if output[0].ndim == 2 else output[0][:, 0]

    together = first(model(ids, attention_mask=MASK.long()))
    assert_close(together, first(plain(ids, attention_mask=MASK.long())), 1e-4)
    assert_equal(torch.cat([first(model(row[mask][None])) for row, mask in zip(ids, MASK)]), together)


def test_an_activation_that_all_of_transformers_shares_is_left_alone():
    x = torch.randn(999)
    config = transformers.XLMConfig(vocab_size=50, emb_dim=32, n_layers=1, n_heads=2)
    model = invariant_(transformers.XLMModel(config).eval())
    assert not torch.equal(model.ffns[0].act(x), F.gelu(x))  # the invariant one has other last bits
    assert_equal(transformers.activations.gelu(x), F.gelu(x))
