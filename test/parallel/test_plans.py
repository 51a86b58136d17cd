import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import MLP, assert_close, assert_equal, assert_same_state, varied, with_reference
from support.models import tiny
from support.ranks import on_ranks
from torch import nn

from tpquant import full_state_dict, parallelize, quantize_, styles
from tpquant.parallel.plan.declared import declared_plan
from tpquant.parallel.styles.heads import HeadSplitter
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import length

GOOD = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}


def stack():
    model = nn.Sequential()
    model.layers = nn.Sequential(MLP(8, 64), MLP(8, 64))
    return model


@on_ranks(2)
def test_a_bad_plan_raises_everywhere_and_changes_nothing(mesh):
    rank = mesh.get_local_rank()
    for plan, message in [
        (
            {**GOOD, "layers.*.upp": "colwise"},
            r"'layers\.\*\.upp' matches no .* did you mean 'layers\.\*\.up'",
        ),
        ({**GOOD, "layers.*.down": "row"}, "unknown style 'row'"),
        ({**GOOD, "layers.*.down": ["rowwise", "row"][rank]}, "unknown style 'row'"),
        ({**GOOD, "layers.*.down": ["rowwise", "rowwise_rep"][rank]}, "ranks disagree on the plan"),
        ({**GOOD, "layers.1.up": "rowwise"}, "second style"),
        ({**GOOD, "layers.1": "colwise"}, r"layers\.1: it splits a linear layer or an embedding, not a MLP"),
        ({"layers.*.up": styles.Colwise(parts=3)}, "64 cannot be divided"),
        ({"layers.0": "ep_dispatch_experts"}, "stacks of experts, not a MLP"),
        ({"layers.0.up": 3}, "expected a style name"),
        ({}, "the plan is empty"),
        (None, "has no plan of its own"),
    ]:
        model = stack()
        before = list(model.parameters())
        with pytest.raises((ValueError, TypeError), match=message):
            parallelize(model, mesh, plan)
        assert all(old is new for old, new in zip(before, model.parameters()))
        assert_equal(model(varied(2, 8)), stack()(varied(2, 8)))
    with pytest.raises(ValueError, match="only once"):
        parallelize(parallelize(stack(), mesh, GOOD), mesh, GOOD)
    with pytest.raises(ValueError, match="ranks disagree on the model"):
        parallelize(MLP(8 + rank, 4), mesh, {"up": "colwise"})
    with pytest.raises(ValueError, match="one tied tensor"):
        parallelize(tiny("llama"), mesh, {"lm_head": "colwise_rep", "model.embed_tokens": "embedding_colwise"})


@on_ranks(3)
def test_submodules_bring_their_own_plans(mesh):
    model, reference = with_reference(stack(), "int8")
    for layer in model.layers:
        layer._tp_plan = {"up": "Colwise", "down": "Rowwise", "only_in_larger_sizes": "Colwise"}
    parallelize(model, mesh)
    assert model.layers[1].up.weight.shape == ([32, 16, 16][mesh.get_local_rank()], 8)
    assert_close(model(varied(2, 8)), reference(varied(2, 8)))


def test_a_plan_on_a_sub_config_is_found():
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=tiny("llama").config, vision_config=vision)
    plan = declared_plan(transformers.LlavaForConditionalGeneration(config))
    assert plan["model.language_model.layers.*.self_attn.q_proj"] == "colwise"


@on_ranks(3, slow=[2])
def test_a_sharded_model_loads_whole_tensors_and_its_own_shards(mesh):
    floats = stack().state_dict()
    expected = quantize_(stack(), "fp8-block").state_dict()
    sharded = [parallelize(model, mesh, GOOD).state_dict() for model in (stack(), quantize_(stack(), "fp8-block"))]
    for state in (floats, expected, *sharded):
        model = stack()
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        parallelize(quantize_(model, "fp8-block"), mesh, GOOD).load_state_dict(state)
        assert_same_state(full_state_dict(model), expected)


@on_ranks(3)
def test_a_state_dict_never_passes_a_shard_off_as_the_whole(mesh):
    entry = parallelize(stack(), mesh, GOOD).state_dict()["layers.0.up.weight"]
    assert entry.shape == (64, 8)
    with pytest.raises(NotImplementedError, match="full_state_dict"):
        torch.sum(entry)


@given(kv_heads=st.integers(1, 9), group=st.integers(1, 8), ranks=st.integers(1, 64))
def test_every_query_head_keeps_its_kv_head(kv_heads, group, ranks):
    splitter = HeadSplitter(ranks, kv_heads * group, kv_heads, 4)
    summed = splitter.layout(1, kv_heads * group * 4, summed=True)
    assert [head for ((start, stop),) in summed.ranges for head in range(start, stop)] == list(range(summed.size))
    for queries, keys in zip(splitter.queries, splitter.keys):
        local_group = len(range(*queries)) // len(range(*keys))
        assert [head // group for head in range(*queries)] == [key for key in range(*keys) for _ in range(local_group)]


@given(size=st.integers(1, 2000), parts=st.integers(1, 3), ranks=st.integers(1, 64))
def test_every_entry_is_held_once(size, parts, ranks):
    layout = Splitter(ranks).layout(0, size * parts, parts)
    held = [index for ranges in layout.ranges for edges in ranges for index in range(*edges)]
    assert sorted(held) == list(range(size * parts))
    assert max(map(length, layout.ranges)) <= 2 * parts * -(-size // ranks)
