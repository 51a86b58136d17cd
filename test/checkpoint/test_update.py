import pytest
import torch
from helpers import MLP, assert_equal, assert_same_state, varied
from models import prefill_and_decode, tiny
from ranks import on_ranks

from tpquant import full_state_dict, parallelize, quantize_, update_weights_
from tpquant._torch import local_tensor

PLAN = {"up": "colwise", "down": "rowwise"}


def addresses(model):
    shards = [local_tensor(parameter.detach()) for parameter in model.parameters()]
    return [part.data_ptr() for x in shards for part in ((x.qdata, x.scale) if hasattr(x, "qdata") else (x,))]


def zeroed(model):
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


@on_ranks(3)
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "mixtral"])
def test_equals_a_cold_start_in_the_same_memory(mesh, family):
    for preset in ("int8-exact", "fp8-block"):
        model, cold = (parallelize(quantize_(m, preset), mesh) for m in (zeroed(tiny(family)), tiny(family)))
        before = addresses(model)
        update_weights_(model, tiny(family).named_parameters())
        assert addresses(model) == before
        assert_same_state(full_state_dict(model), full_state_dict(cold))
        assert_equal(prefill_and_decode(model), prefill_and_decode(cold))


@on_ranks(2)
def test_nothing_recompiles(mesh):
    model = parallelize(quantize_(zeroed(MLP(8, 40)), "int8-exact"), mesh, PLAN)
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        assert not compiled(varied(3, 8)).any()
        update_weights_(model, MLP(8, 40).state_dict())
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_equal(compiled(varied(3, 8)), quantize_(MLP(8, 40), "int8-exact")(varied(3, 8)))


@on_ranks(2)
def test_a_bad_update_changes_nothing(mesh):
    model, good = parallelize(quantize_(MLP(8, 40)), mesh, PLAN), {"up.weight": torch.ones(40, 8)}
    last_column = torch.ones(8, 40).index_fill(1, torch.tensor(39), torch.nan)
    for bad, message in [
        ({"nope": torch.ones(1)}, "no parameter or buffer named nope"),
        ({"down.weight": torch.ones(8, 20)}, r"down\.weight has shape \[8, 40\] unsharded"),
        ({"down.weight": last_column}, r"down\.weight holds NaN"),
        ({"down.bias": torch.ones(8)} if mesh.get_local_rank() else {}, "different names"),
    ]:
        with pytest.raises(ValueError, match=message):
            update_weights_(model, good | bad)
        assert_same_state(full_state_dict(model), quantize_(MLP(8, 40)).state_dict())
