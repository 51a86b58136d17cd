"""4-bit weights under splits that cut through their groups, and their calibration."""

import copy

import pytest
import torch
from support import oracle
from support.helpers import INT4_IN_UNITS, MLP, assert_close, assert_equal, assert_same_state, quantized, varied
from support.models import TOKENS, prefill_and_decode, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.distributed.fsdp import fully_shard

import tpquant
from tpquant import Int4Config, Int8Config, full_state_dict, invariant_, parallelize, quantize_, quantize_for_training_
from tpquant.nn.state import ATTRIBUTE, ModuleState, state_of

MLP_PLAN = {"up": "colwise", "down": "rowwise"}
BATCHES = [TOKENS, {"input_ids": TOKENS.flip(1)[:1]}]


def odd(family):
    """Its widths divide into no whole groups, and on most world sizes into no whole bytes."""
    return tiny(family, **{"n_inner" if family == "gpt2" else "intermediate_size": 101})


@pytest.mark.parametrize(
    "config", ["int4-exact", INT4_IN_UNITS, Int8Config(32, torch.int16), Int4Config("row", True, torch.int8)], ids=str
)
@on_ranks(3, slow=[2, 4])
def test_the_same_bits_when_a_shard_cuts_a_group(mesh, config):
    for hidden in (101, 3, 2):
        reference = quantize_(MLP(70, hidden), config)
        before = parallelize(copy.deepcopy(reference), mesh, MLP_PLAN)
        after = quantize_(parallelize(MLP(70, hidden), mesh, MLP_PLAN), config)
        x = varied(9, 70)
        for model in (before, after):
            assert_equal(model(x), reference(x))
            assert_equal(model(x[:1]), reference(x)[:1])


@pytest.mark.parametrize("family", quick_and_slow(["llama"], ["llama", "gpt2", "mixtral"]))
@on_ranks(3)
def test_whole_models_keep_their_bits_in_every_phase(mesh, family):
    reference = invariant_(quantize_(odd(family), "int4-exact"))
    sampler = invariant_(quantize_(parallelize(odd(family), mesh), "int4-exact"))
    trainer = invariant_(quantize_for_training_(parallelize(odd(family), mesh), "int4-exact"))
    expected = reference(TOKENS).logits
    assert_equal(prefill_and_decode(sampler), expected.detach())
    assert_equal((logits := trainer(TOKENS).logits), expected)
    logits.square().mean().backward()
    torch.optim.SGD(trainer.parameters(), 0.5).step()
    tpquant.update_weights_(sampler, trainer.state_dict())
    assert_equal(sampler(TOKENS).logits, trainer(TOKENS).logits)
    assert not torch.equal(sampler(TOKENS).logits, expected)


@pytest.mark.parametrize(
    ("family", "options"),
    quick_and_slow(
        [("phi3", {}), ("mixtral", {"expert_parallel": True})],
        [("phi3", {}), ("gpt2", {}), ("mixtral", {}), ("mixtral", {"expert_parallel": True})],
    ),
)
@on_ranks(3)
def test_calibration_gives_the_same_codes_at_any_world_size(mesh, family, options):
    expected = quantize_(odd(family), "int4", calibration=BATCHES).state_dict()
    sharded = quantize_(parallelize(odd(family), mesh, **options), "int4", calibration=iter(BATCHES))
    assert_same_state(full_state_dict(sharded), expected)
    for name, plain in quantize_(odd(family), "int4").state_dict().items():
        assert not hasattr(plain, "qdata") or not torch.equal(plain, expected[name]), name


@on_ranks(2)
def test_calibration_under_fsdp(mesh):
    expected = quantize_(odd("llama"), "int4", calibration=BATCHES)
    sharded = quantize_(fully_shard(odd("llama"), mesh=mesh), "int4", calibration=BATCHES)
    assert_same_state(full_state_dict(sharded), expected.state_dict())
    assert_equal(sharded(TOKENS).logits, expected(TOKENS).logits)


def test_calibration_lowers_the_error_and_leaves_only_a_mark():
    layer, sizes = nn.Linear(256, 64, bias=False).train(), 10 ** (2 * torch.rand(256))
    seen, unseen = torch.randn(2, 100, 256) * sizes
    plain, calibrated = (quantize_(copy.deepcopy(layer), "int4", calibration=batches) for batches in (None, [seen]))
    assert (calibrated(unseen) - layer(unseen)).norm() < 0.9 * (plain(unseen) - layer(unseen)).norm()
    assert vars(calibrated).keys() == {*vars(plain), ATTRIBUTE} and calibrated.training
    assert state_of(calibrated) == ModuleState(is_calibrated=True)  # which an adapter's record needs


@pytest.mark.parametrize(
    ("config", "batches", "error", "message"),
    [
        ("int8", [varied(2, 8)], ValueError, "only the int4 presets"),
        ("int4", varied(2, 8), TypeError, "list of batches"),
        ("int4", ["some text"], TypeError, "such as token ids; got str"),
        ("int4", [], ValueError, "no batch"),
        ("int4", [varied(2, 8) / 0], ValueError, "the input of up.weight holds NaN"),
        ("int4", [varied(2, 9)], RuntimeError, "last dim must be 8"),
    ],
)
def test_bad_calibration_changes_nothing(config, batches, error, message):
    model = MLP(8, 8)
    with pytest.raises(error, match=message):
        quantize_(model, config, calibration=batches)
    assert_equal(model(varied(2, 8)), MLP(8, 8)(varied(2, 8)))


@on_ranks(2)
def test_a_weight_too_large_for_exact_sums_is_refused_on_every_rank(mesh):
    model = MLP(64, 64)
    model.down.weight.data[0, -1] = 300
    parallelize(model, mesh, MLP_PLAN)
    with pytest.raises(ValueError, match=r"largest weight of down.weight is 300.*int8-exact"):
        quantize_(model, INT4_IN_UNITS)
    assert not hasattr(model.up.weight.to_local(), "qdata")
    assert quantize_for_training_(model, INT4_IN_UNITS)(varied(2, 64)).isnan().all()


@pytest.mark.parametrize("size", [1e9, 1e-9])
def test_grouped_int8_of_any_size_keeps_working(size, tmp_path):
    layer, x = nn.Linear(64, 8, bias=False), varied(3, 64)
    layer.weight.data *= size
    expected = layer(x).detach() / size
    with pytest.warns(UserWarning, match="will depend on the world size"):
        tpquant.save(quantize_(layer, Int8Config(32, torch.int16)), tmp_path)
        loaded = tpquant.load(tmp_path, model=nn.Linear(64, 8, bias=False))
    assert_close(layer(x) / size, expected, 0.03)
    assert_equal(loaded(x), layer(x))


@on_ranks(2)
def test_exact_groups_refuse_compress(mesh):
    config = Int8Config(32, torch.int16)
    with pytest.raises(ValueError, match="an exact format forbids"):
        parallelize(quantize_(MLP(64, 100), config), mesh, MLP_PLAN, compress=True)
    with pytest.raises(ValueError, match="an exact format forbids"):
        quantize_(parallelize(MLP(64, 100), mesh, MLP_PLAN, compress=True), config)(varied(3, 64))


@pytest.mark.parametrize("preset", ["int4", "mxfp4", "nvfp4"])
def test_qdata_is_the_packed_bytes(preset):
    weight = quantized(6, 64, config=preset)
    assert (weight.qdata.dtype, weight.qdata.shape) == (torch.uint8, (6, 32))
    assert_close(weight.dequantize(), oracle.weight(varied(6, 64), preset))
