import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import MLP, assert_close, assert_equal, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow

from tpquant import comm, load, parallelize, quantize_, save
from tpquant.comm.transport import recording

PLAN = {"up": "colwise", "down": "rowwise"}


@on_ranks(2, 3, 4)
def test_each_block_keeps_its_bound_and_ranks_agree(mesh):
    for length in (0, 1, 64, 1000):
        parts = torch.stack([varied(length, seed=rank) for rank in range(mesh.size())])
        parts[:, :32] *= 2e5
        parts[:, 32:64] *= 1e-4
        parts[:, 64:96] = 0
        total = comm.all_reduce(parts[mesh.get_local_rank()], mesh, compress=True)
        peaks = F.pad(parts.abs(), (0, -length % 32)).view(mesh.size(), -(-length // 32), 32).amax(2).sum(0)
        assert ((total - parts.double().sum(0)).abs() <= peaks.repeat_interleave(32)[:length] / 125).all()
        assert_equal(comm.all_gather(total[None], mesh), total.expand(mesh.size(), length))


@on_ranks(3, slow=[2])
def test_bytes_dtype_gradient_and_values_that_are_not_finite(mesh):
    x = varied(6, 64, dtype=torch.bfloat16).requires_grad_()
    with recording() as sent:
        total = torch.compile(comm.all_reduce, fullgraph=True, backend="aot_eager")(x, mesh, compress=True)
    assert sum(transfer.numel * transfer.dtype.itemsize for transfer in sent) <= 0.55 * x.nbytes
    assert_close(total.detach(), x.detach() * mesh.size())
    total.sum().backward()
    assert total.dtype == x.dtype and (x.grad == 1).all()
    for bad in (torch.nan, torch.inf):
        values = torch.ones(64)
        values[3] = bad if mesh.get_local_rank() == 1 else 1
        total = comm.all_reduce(values, mesh, compress=True)
        assert not total[3].isfinite() and total[32:].isfinite().all()
    with pytest.raises(ValueError, match="only a sum of floats"):
        comm.all_reduce(torch.ones(3, dtype=torch.int32), mesh, compress=True)


@on_ranks(3)
@pytest.mark.parametrize(
    ("family", "preset"),
    quick_and_slow([("mixtral", "int8")], [("llama", None), ("llama", "int8"), ("mixtral", "int8")]),
)
def test_a_model_sends_only_compressed_sums(mesh, family, preset):
    reference = tiny(family, num_experts_per_tok=4)  # all of them, so that no rounding changes a choice
    reference = quantize_(reference, preset) if preset else reference
    model = parallelize(copy.deepcopy(reference), mesh, compress=True)
    with torch.no_grad(), recording() as sent:
        logits = model(TOKENS).logits
    assert {transfer.kind for transfer in sent} == {"compressed_sum", "all_gather"}
    assert_close(logits, reference(TOKENS).logits.detach(), 0.05)


@on_ranks(2)
def test_exact_formats_refuse_it_in_any_order(mesh, tmp_path):
    save(exact := parallelize(quantize_(MLP(8, 16), "int8-exact"), mesh, PLAN), tmp_path)
    for attempt in (
        lambda: parallelize(quantize_(MLP(8, 16), "int8-dynamic"), mesh, PLAN, compress=True),
        lambda: quantize_(parallelize(MLP(8, 16), mesh, PLAN, compress=True), "int8-exact")(varied(8)),
        lambda: load(tmp_path, mesh, model=MLP(8, 16), plan=PLAN, compress=True),
    ):
        with pytest.raises(ValueError, match="an exact format forbids"):
            attempt()
    assert_equal(exact(varied(8)), quantize_(MLP(8, 16), "int8-exact")(varied(8)))  # the ranks are still in step
