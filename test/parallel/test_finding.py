"""Plans that are found, and written ones that have to be fitted to a block's code."""

import copy
import itertools
import pickle

import pytest
import torch
from support import zoo
from support.helpers import MLP, assert_close, assert_equal, varied
from support.models import TOKENS, tiny
from support.plans import plan_of
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant import parallelize, quantize_
from tpquant.comm.transport import recording
from tpquant.nn import modules
from tpquant.nn.shards import slot_groups
from tpquant.parallel.plan.match import as_spec
from tpquant.parallel.plan.trace.local_run import Way
from tpquant.parallel.state.state_dict import gather


def split_share(model, whole):
    sizes = {
        name: parameter.numel()
        for name, parameter in whole.named_parameters(remove_duplicate=False)
        if parameter.ndim == 2 and not isinstance(modules.slot_named(whole, name).module, nn.Embedding)
    }
    slots = [modules.slot_named(model, name) for name in sizes]
    return sum(sizes[slot.fqn] for slot in slots if slot_groups(slot)) / sum(sizes.values())


def assert_same_model(model, whole, inputs):
    outputs = [zoo.output_of(each, inputs) for each in (model, whole)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    weights = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(0))
    for out in outputs:
        out.backward(weights)
    largest = max(weight.grad.abs().max() for weight in whole.parameters() if weight.grad is not None)
    for name, expected in whole.named_parameters():
        if expected.grad is not None:
            slot = modules.slot_named(model, name)
            tolerance = 1e-4 * float(expected.grad.abs().max()) + 1e-6 * float(largest)
            torch.testing.assert_close(gather(slot.get().grad, slot), expected.grad, rtol=0, atol=tolerance, msg=name)


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("name", quick_and_slow(["t5", "clip", "timm-like", "nn.Transformer"], zoo.MAKERS))
def test_a_found_plan_splits_nearly_all_and_changes_nothing(mesh, name):
    whole, inputs = zoo.made(name)
    guesses = mesh.size() == 3 and name != "dit"  # nobody could guess that one's inputs
    model = parallelize(copy.deepcopy(whole), mesh, "auto", example_inputs=None if guesses else inputs)
    assert split_share(model, whole) >= 0.9
    assert_same_model(model, whole, inputs)
    with torch.no_grad():  # where torch's encoder has a path of its own
        torch.testing.assert_close(zoo.output_of(model, inputs), zoo.output_of(whole, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name", quick_and_slow(["bert", "bloom", "timm-like"], ["bert", "t5", "bloom", "whisper", "timm-like"])
)
def test_attention_runs_on_its_own_heads(name):
    cuts = plan_of(zoo.made(name)[0], "auto", 2).cuts
    assert sum(cut.heads is not None for cut in cuts) >= 2 and {cut.way for cut in cuts} == {Way.LOCAL}


@pytest.mark.parametrize(
    "name", quick_and_slow(["nanogpt-like", "nn.Transformer"], ["bert", "nanogpt-like", "nn.Transformer", "t5"])
)
def test_a_found_plan_means_the_same_when_it_is_written_down(name):
    model, _ = zoo.made(name)
    found = plan_of(model, "auto", 3)
    plan = as_spec(found)
    assert any("*" in key for key in plan)
    assert plan_of(model, plan, 3).resolved.layouts == found.resolved.layouts


def layers(prefix, colwise, rowwise, style="colwise"):
    return {f"{prefix}.{name}": style for name in colwise} | {f"{prefix}.{rowwise}": "rowwise"}


WRITTEN = {
    "nanogpt-like": layers("h.*.attn", ["c_attn"], "c_proj", "packed_colwise"),
    "timm-like": layers("blocks.*.attn", ["qkv"], "proj", "packed_colwise"),
    "bert": layers("bert.encoder.layer.*.attention", ["self.query", "self.key", "self.value"], "output.dense"),
    "bloom": layers("transformer.h.*.self_attention", ["query_key_value"], "dense"),
    "t5": layers("*.block.*.layer.0.SelfAttention", "qkv", "o"),
    "nn.Transformer": layers("*.layers.*", ["linear1"], "linear2")
    | layers("*.layers.*.self_attn", ["in_proj_weight"], "out_proj", "packed_colwise"),
}


@on_ranks(2, slow=[3, 4])
@pytest.mark.parametrize("name", quick_and_slow(["bert", "bloom", "nanogpt-like"], WRITTEN))
def test_a_written_plan_needs_no_word_on_heads(mesh, name):
    whole, inputs = zoo.made(name)
    assert_same_model(parallelize(copy.deepcopy(whole), mesh, WRITTEN[name]), whole, inputs)


@on_ranks(3)
def test_a_block_that_fixes_its_widths_sends_no_more_and_keeps_the_bits(mesh):
    whole, inputs = zoo.made("nanogpt-like")
    model = parallelize(quantize_(copy.deepcopy(whole), "int8"), mesh, WRITTEN["nanogpt-like"])
    with recording() as sent, torch.no_grad():
        model(*inputs)
    assert [transfer.kind for transfer in sent if transfer.dtype.is_floating_point] == ["sum", "sum"]
    model = parallelize(copy.deepcopy(quantize_(whole, "int8-exact")), mesh, "auto")
    with torch.no_grad():
        assert_equal(model(*inputs)[0], whole(*inputs)[0])


@on_ranks(2)
@pytest.mark.parametrize("name", quick_and_slow(["nanogpt-like"], ["nanogpt-like", "bloom", "nn.Transformer"]))
def test_it_compiles_and_pickles(mesh, name):
    whole, inputs = zoo.made(name)
    model = pickle.loads(pickle.dumps(parallelize(copy.deepcopy(whole), mesh, "auto")))
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=name != "nn.Transformer")
        torch.testing.assert_close(zoo.output_of(compiled, inputs), zoo.output_of(whole, inputs), rtol=1e-4, atol=1e-4)


class Between(nn.Module):
    def __init__(self, function, outputs=24):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(8, outputs), nn.Linear(24, 8), function
        self.gain, self.scalar = nn.Parameter(torch.randn(24)), nn.Parameter(torch.randn(()))

    def forward(self, x):
        return self.down(self.function(self, self.up(x), x))


def _written_through_a_view(self, h, x):
    h = h.clone()
    h[..., :12] += h[..., 12:].detach()
    return h


def _complex(self, h, x):
    return torch.view_as_real(torch.view_as_complex(h.unflatten(-1, (-1, 2))) * (0.6 + 0.8j)).flatten(-2)


# What runs between two layers, their width, and whether the ranks can do without a gather.
BETWEEN_LAYERS = {
    "a gain for each feature": (lambda self, h, x: h * self.gain, 24, True),
    "one gain for all": (lambda self, h, x: h.tanh() * self.scalar, 24, True),
    "interleaved gates": (lambda self, h, x: h[..., ::2].sigmoid() * h[..., 1::2], 48, True),
    "a softmax in groups": (lambda self, h, x: h.unflatten(-1, (6, 4)).softmax(-1).flatten(-2), 24, True),
    "another order": (lambda self, h, x: h.unflatten(-1, (2, 12)).mT.flatten(-2), 24, True),
    "a flip": (lambda self, h, x: h.flip(-1), 24, True),
    "positions": (lambda self, h, x: h + torch.arange(h.shape[-1]), 24, True),
    "complex numbers": (_complex, 24, True),
    "a mean": (lambda self, h, x: h - h.mean(-1, keepdim=True), 24, False),
    "a threshold": (lambda self, h, x: h * (h > h.median(-1, keepdim=True).values), 24, False),
    "a running sum": (lambda self, h, x: h.cumsum(-1), 24, False),
    "an op with no rule": (lambda self, h, x: torch.fft.fft(h).real, 24, False),
    "the input again": (lambda self, h, x: h * x.repeat(1, 1, 3), 24, False),
    "a write through a view": (_written_through_a_view, 24, None),
    "a weight that is read": (lambda self, h, x: h * self.up.weight.sum(1), 24, None),
}


@on_ranks(3)
@pytest.mark.parametrize("plan", ["auto", None])
def test_any_code_between_two_layers(mesh, plan):
    for name, (function, outputs, stays_split) in BETWEEN_LAYERS.items():
        whole = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), Between(function, outputs))
        if plan is None and name == "a weight that is read":
            continue
        whole[2]._tp_plan = {"up": "colwise", "down": "rowwise"}
        inputs = (torch.randn(2, 3, 8),)
        model = parallelize(copy.deepcopy(whole), mesh, plan)
        with recording() as sent, torch.no_grad():
            model[2](*inputs)
        assert stays_split in (None, "all_gather" not in {transfer.kind for transfer in sent}), name
        assert_same_model(model, whole, inputs)


@on_ranks(2)
def test_a_written_plan_that_cannot_be_right(mesh):
    with pytest.raises(ValueError, match=r"attn\.qkv is 3 projections in one.*packed_colwise"):
        parallelize(zoo.SmallViT(), mesh, layers("blocks.*.attn", ["qkv"], "proj"))
    whole = Between(BETWEEN_LAYERS["a mean"][0])
    with pytest.warns(UserWarning, match=r"aten\.mean.*gathered"):
        model = parallelize(copy.deepcopy(whole), mesh, {"up": "colwise", "down": "rowwise"})
    assert_same_model(model, whole, (torch.randn(2, 3, 8),))


@on_ranks(3)
def test_torchs_attention_with_every_option(mesh):
    for batch_first, extras, separate in itertools.product([True, False], repeat=3):
        sizes = {"kdim": 10, "vdim": 6} if separate else {}
        whole = nn.MultiheadAttention(
            16, 2 + 2 * extras, 0, not separate, extras, extras, **sizes, batch_first=batch_first
        )
        model, heads = parallelize(copy.deepcopy(whole), mesh, {"": "multihead_attention"}), whole.num_heads
        batched = [torch.randn(2, 5, width) for width in (16, whole.kdim, whole.vdim)]
        inputs = batched if batch_first else [x.transpose(0, 1) for x in batched]
        masks = {"attn_mask": torch.randn(2 * heads, 5, 5), "key_padding_mask": torch.randn(2, 5)}
        for options in (masks, {"average_attn_weights": False}, {"need_weights": False, **masks}):
            torch.testing.assert_close(model(*inputs, **options), whole(*inputs, **options))
        torch.testing.assert_close(model(*(x[0] for x in batched)), whole(*(x[0] for x in batched)))
        assert_same_model(model, whole, inputs)


@on_ranks(2)
def test_an_activations_parameters_get_their_whole_gradient(mesh):
    whole = tiny("apertus", num_attention_heads=4, num_key_value_heads=2).float()
    assert_same_model(parallelize(copy.deepcopy(whole), mesh), whole, (TOKENS,))


@on_ranks(2)
def test_load_finds_a_plan_for_a_module_of_ones_own(mesh, tmp_path):
    whole, inputs = zoo.made("nanogpt-like")
    if mesh.get_local_rank() == 0:
        tpquant.save(whole, tmp_path / "model")
    torch.distributed.barrier(mesh.get_group())
    with torch.device("meta"):
        empty = zoo.SmallGPT()
    model = tpquant.load(tmp_path / "model", mesh, model=empty)
    assert split_share(model, whole) == 1
    assert_close(model(*inputs)[0].detach(), whole(*inputs)[0], 1e-4)


@on_ranks(2)
def test_tracing_leaves_no_trace(mesh):
    model = nn.Sequential(nn.BatchNorm1d(8), MLP(8, 16), nn.Dropout()).train()
    state = torch.get_rng_state()
    parallelize(model, mesh, "auto", example_inputs=(varied(4, 8),))
    assert model.training and model[0].num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(ValueError, match="found nothing to split"):
        parallelize(nn.Sequential(nn.Conv1d(2, 2, 1)), mesh, "auto")
    with pytest.raises(TypeError, match='"auto"'):
        parallelize(MLP(8, 16), mesh, "automatic")
