"""PyTorch's own distributed tools, with their default arguments."""

import itertools

import pytest
import torch
from support.helpers import (
    ALL_PRESETS,
    CONFIGS,
    GRAD_MODES,
    MLP,
    assert_close,
    assert_equal,
    assert_same_state,
    assert_same_weight,
    quantized,
    varied,
    with_reference,
)
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from tpquant import Int4Config, Int8Config, QuantizedTensor, full_state_dict, parallelize, shard

PLACEMENTS = [Shard(0), Shard(1), Replicate()]
ODD_GRIDS = [Int8Config("tensor"), Int8Config((5, 7)), Int4Config(5)]
GRIDS = ["int8", "mxfp8", "nvfp4", *ODD_GRIDS]
HARD_TO_CUT = ["fp8-block", "nvfp4", "int4-exact", Int8Config("tensor"), Int4Config(5)]


def stock_tp(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


@on_ranks(3, slow=[2, 4])
def test_distribute_redistribute_and_gather(mesh):
    even, uneven, too_few_rows = (24, 72), (13, 67), (2, 3)
    cases = [(even, torch.enable_grad), (uneven, torch.inference_mode), (too_few_rows, torch.no_grad)]
    for config, (shape, mode) in itertools.product(GRIDS, cases):
        whole = quantized(*shape, config=config)
        per_rank = quantized(*shape, config=config, seed=mesh.get_local_rank())  # only rank 0's values count
        for source, target in itertools.product(PLACEMENTS, repeat=2):
            with mode():
                moved = distribute_tensor(per_rank.clone(), mesh, [source]).redistribute(placements=[target])
                assert_equal(moved.to_local().dequantize(), shard(whole.dequantize(), mesh, [target]).to_local())
                assert_same_weight(moved.full_tensor(), whole)


@on_ranks(3)
def test_nested_weights_keep_their_values_under_any_placements(mesh):
    """Their blocks may become finer, since DTensor pads uneven shards and a nested group has no code for zero."""
    for shape, source, target in itertools.product([(24, 72), (13, 67), (2, 3)], PLACEMENTS, PLACEMENTS):
        whole = quantized(*shape, config="int4-exact")
        moved = distribute_tensor(whole.clone(), mesh, [source]).redistribute(placements=[target])
        assert_equal(moved.to_local().dequantize(), shard(whole.dequantize(), mesh, [target]).to_local())
        assert_equal(moved.full_tensor().dequantize(), whole.dequantize())


@on_ranks(2, slow=[4])
def test_from_local(mesh):
    for config, dim in itertools.product(CONFIGS, (0, 1)):
        whole = quantized(12, 200, config=config)
        local = whole.chunk(mesh.size(), dim)[mesh.get_local_rank()]
        assert_same_weight(DTensor.from_local(local, mesh, [Shard(dim)]).full_tensor(), whole)
    separate = [quantized(3, 8, config=Int8Config("tensor"), seed=rank) for rank in range(mesh.size())]
    joined = DTensor.from_local(separate[mesh.get_local_rank()], mesh, [Shard(1)]).full_tensor()
    assert_equal(joined.dequantize(), torch.cat([part.dequantize() for part in separate], 1))


@on_ranks(2)
def test_weights_cross_the_wire_as_bytes(mesh):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if types:
                return NotImplemented
            if "c10d" in func.namespace:
                sent.extend(x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor))
            return func(*args, **(kwargs or {}))

    sent, weight = [], quantized(384, 384, config="fp8-block")
    with Watch():
        distribute_tensor(weight, mesh, [Shard(1)]).full_tensor()
    assert {x.dtype for x in sent if x.numel() > 100} == {torch.uint8}
    assert max(x.numel() for x in sent) <= 384 * 384


@on_ranks(3, slow=[2, 4])
def test_parallelize_module(mesh):
    for config, mode in itertools.product(["int8", "fp8", Int8Config((5, 7))], GRAD_MODES):
        model, reference = with_reference(MLP(10, 36), config)
        stock_tp(model, mesh)
        for x in (varied(3, 10), varied(2, 3, 10), varied(3, 2, 10).transpose(0, 1)):
            with mode():
                assert_close(model(x).clone(), reference(x))
        assert_same_state(full_state_dict(model), reference.state_dict())


@on_ranks(3, slow=[2, 4])
def test_parallelize_module_on_uneven_widths(mesh):
    for preset in ALL_PRESETS:
        model, reference = with_reference(MLP(10, 131), preset)
        parallelize_module(model, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})
        # Stock RowwiseParallel takes activation scales from the local shard.
        assert_close(
            model(varied(3, 10)).clone(),
            reference(varied(3, 10)),
            1e-5 if preset in ("int8", "fp8") else 0.08,
        )


@on_ranks(2)
@pytest.mark.parametrize("configs", quick_and_slow([["int8", "fp8-dynamic"]], [[None, "int8", "int4"]]), ids=str)
def test_stock_styles_compile_and_the_cache_tells_formats_apart(mesh, configs):
    for config in configs:
        torch.compiler.reset()
        model = stock_tp(with_reference(MLP(8, 16), config)[0], mesh)
        with torch.no_grad():
            assert_close(torch.compile(model, fullgraph=True)(varied(3, 8)).clone(), model(varied(3, 8)).clone())


@pytest.mark.slow
@on_ranks(2)
def test_full_tensor_compiles(mesh):
    whole = quantized(7, 9)
    gather = torch.compile(lambda x: x.full_tensor(), fullgraph=True)
    assert_equal(gather(shard(whole, mesh, [Shard(1)])).dequantize(), whole.dequantize())


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("config", quick_and_slow(HARD_TO_CUT, [*ALL_PRESETS, *ODD_GRIDS]), ids=str)
@pytest.mark.parametrize(("width", "hidden"), [(64, 6), (8, 300)])
def test_fully_shard(mesh, config, width, hidden):
    model, reference = with_reference(MLP(width, hidden), config)
    fully_shard(model.up, mesh=mesh), fully_shard(model, mesh=mesh)
    assert isinstance(model.up.weight.to_local(), QuantizedTensor)
    inputs = [varied(3, width).requires_grad_() for _ in range(2)]
    with torch.no_grad():
        assert_equal(model(inputs[0]), reference(inputs[0]))
    for module, x in zip((model, reference), inputs):
        module(x).sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)
    assert_same_state(full_state_dict(model), reference.state_dict())


@on_ranks(2)
def test_fully_shard_options(mesh):
    model, reference = with_reference(MLP(12, 20, bias=False), Int8Config((3, 4)))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(model, mesh=mesh, mp_policy=policy, shard_placement_fn=lambda parameter: Shard(1))
    with torch.no_grad():
        assert_equal(model(varied(3, 12)), reference.bfloat16()(varied(3, 12).bfloat16()))


@on_ranks((2, 2))
@pytest.mark.parametrize("ours", quick_and_slow([True], [True, False]))
def test_fsdp_with_tensor_parallelism(mesh, ours):
    for config, hidden in itertools.product(
        ["fp8", "nvfp4", *ODD_GRIDS, *["fp8-block", "int4-exact"] * ours], [384, 10]
    ):
        model, reference = with_reference(MLP(7, hidden), config)
        parallelize(model, mesh["tp"], {"up": "colwise", "down": "rowwise"}) if ours else stock_tp(model, mesh["tp"])
        fully_shard(model, mesh=mesh["dp"], reshard_after_forward=True)
        for seed in range(2):
            assert_close(model(varied(3, 7, seed=seed)).clone(), reference(varied(3, 7, seed=seed)))
        assert_same_state(full_state_dict(model), reference.state_dict())
