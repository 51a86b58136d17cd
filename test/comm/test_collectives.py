import datetime
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.helpers import assert_close, assert_equal, varied
from support.ranks import POOL_SIZE, on_ranks
from support.selection import quick_and_slow
from torch.distributed.device_mesh import DeviceMesh

from tpquant import comm, shard
from tpquant.comm import shared_memory, transport
from tpquant.comm.group import exchange, group_of
from tpquant.comm.process_group import ProcessGroupTransport
from tpquant.comm.shared_memory import SharedMemoryTransport


def uses_shared_memory(mesh):
    return isinstance(transport.transport_for(torch.ones(1), group_of(mesh).name), SharedMemoryTransport)


def fresh_mesh(seconds=60):
    group = dist.new_group(timeout=datetime.timedelta(seconds=seconds))
    return DeviceMesh.from_group(group, "cpu")


def check_all(mesh, shapes, dtypes):
    rank, size = mesh.get_local_rank(), mesh.size()
    for shape in shapes:
        for dtype in dtypes:
            # Small integers, whose sums are exact in every dtype.
            parts = [
                torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(r)).to(dtype) for r in range(size)
            ]
            local, total = parts[rank].clone(), sum(parts)
            assert_equal(comm.all_reduce(local, mesh), total)
            assert_equal(comm.all_reduce(local.t(), mesh, "max"), torch.stack(parts).amax(0).t())
            for dim in (0, -1):
                expected = shard(total, mesh, [torch.distributed.tensor.Shard(dim)]).to_local()
                scattered = comm.reduce_scatter(local, mesh, dim)
                assert_equal(scattered, expected)
                assert_equal(comm.all_gather(scattered, mesh, dim), total)
            assert_equal(local, parts[rank])


@on_ranks(1, 2, 3, 4)
def test_shared_memory(mesh):
    assert uses_shared_memory(mesh) == (mesh.size() > 1)
    dtypes = [
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.int32,
        torch.int64,
        torch.int8,
    ]
    check_all(mesh, [(0, 3), (1, 1), (5, 7), (301, 1001)], dtypes)


@on_ranks(3)
def test_every_rank_gets_the_same_bits(mesh):
    for dtype in (torch.float32, torch.bfloat16):
        total = comm.all_reduce(varied(999, seed=mesh.get_local_rank(), dtype=dtype), mesh)
        assert_close(total, sum(varied(999, seed=rank, dtype=dtype).double() for rank in range(3)))
        assert len({tuple(values) for values in exchange(total.tolist(), group_of(mesh))}) == 1


@on_ranks((2, 2))
def test_two_groups_do_not_mix(mesh):
    local = torch.tensor([10.0 ** dist.get_rank()])
    for _ in range(50):
        assert comm.all_reduce(local, mesh["tp"]).item() == [11, 1100][mesh["dp"].get_local_rank()]
        assert comm.all_reduce(local, mesh["dp"]).item() == [101, 1010][mesh["tp"].get_local_rank()]


@on_ranks(POOL_SIZE)
@pytest.mark.parametrize("cause", ["another filesystem", "no room", "switched off"])
def test_all_ranks_fall_back_together(mesh, cause):
    patch, rank = {
        "another filesystem": (mock.patch.object(shared_memory, "DIRECTORY", "/proc"), 2),
        "no room": (mock.patch("os.posix_fallocate", side_effect=OSError(28, "No space left on device")), 0),
        "switched off": (mock.patch.dict(os.environ, TPQUANT_SHARED_MEMORY="0"), 1),
    }[cause]
    mesh = fresh_mesh()
    with patch if mesh.get_local_rank() == rank else torch.no_grad():
        assert not uses_shared_memory(mesh)
    check_all(mesh, [(5, 7), (1, 1)], [torch.float32, torch.bfloat16, torch.int64])


@on_ranks(3, (2, 2))
def test_large_messages_without_shared_memory(mesh):
    mesh = mesh["tp"] if mesh.ndim > 1 else mesh
    rank, size = mesh.get_local_rank(), mesh.size()
    over_gloo = ProcessGroupTransport(group_of(mesh).name)
    parts = torch.randint(-99, 99, (size, size, 40_001), generator=torch.Generator().manual_seed(0), dtype=torch.int16)
    assert_equal(over_gloo.all_gather(parts[rank]), parts)
    assert_equal(over_gloo.all_to_all(parts[rank]), parts[:, rank])
    assert_equal(over_gloo.reduce_scatter(parts[rank]), parts[:, rank].sum(0, dtype=torch.int16))


@on_ranks(POOL_SIZE)
def test_a_large_message_honours_the_timeout(mesh):
    group = group_of(fresh_mesh(seconds=2))
    if mesh.get_local_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            ProcessGroupTransport(group.name).all_gather(torch.ones(1 << 20))
    dist.barrier()


@on_ranks(POOL_SIZE)
def test_the_segment_is_private_and_has_no_name(mesh):
    before, mesh = set(os.listdir("/proc/self/fd")), fresh_mesh()
    assert uses_shared_memory(mesh)
    paths = [f"/proc/self/fd/{fd}" for fd in set(os.listdir("/proc/self/fd")) - before]
    segments = [os.stat(path) for path in paths if os.path.exists(path) and os.readlink(path).startswith("/dev/shm")]
    assert {(status.st_mode & 0o777, status.st_nlink) for status in segments} == {(0o600, 0)}


@on_ranks(POOL_SIZE)
@pytest.mark.parametrize("shared", ["1", "0"])
def test_a_mismatch_raises_on_every_rank_and_the_group_survives(mesh, shared):
    with mock.patch.dict(os.environ, TPQUANT_SHARED_MEMORY=shared):
        mesh = fresh_mesh()
        assert uses_shared_memory(mesh) == (shared == "1")
    odd, ones = mesh.get_local_rank() == 1, torch.ones
    compiled = torch.compile(lambda x: comm.all_gather(x, mesh), backend="aot_eager", fullgraph=True)
    for call in (
        lambda: comm.all_reduce(ones(100_000 if odd else 4), mesh),
        lambda: comm.all_reduce(ones((2, 3) if odd else (3, 2)), mesh),
        lambda: comm.all_reduce(ones(4, dtype=torch.int32 if odd else None), mesh),
        lambda: comm.all_reduce(ones(4, dtype=torch.int8 if odd else None), mesh),
        lambda: comm.all_reduce(ones(4), mesh, "max" if odd else "sum"),
        lambda: comm.all_reduce(ones(4), mesh, compress=odd),
        lambda: comm.all_reduce(ones(5 if odd else 4), mesh, compress=True),
        lambda: comm.all_gather(ones(4, dtype=torch.uint8 if odd else torch.bool), mesh),
        lambda: comm.all_gather(ones(2, 2), mesh, int(odd)),
        lambda: comm.reduce_scatter(ones(3 if odd else 4), mesh),
        lambda: comm.reduce_scatter(ones(4, 4), mesh, int(odd)),
        lambda: compiled(ones(4, dtype=torch.uint8 if odd else torch.bool)),
    ):
        with pytest.raises(RuntimeError, match="ranks disagree"):
            call()
    assert comm.all_reduce(ones(1), mesh).item() == POOL_SIZE
    assert comm.all_gather(ones(2, int(odd)), mesh, -1 if odd else 1).shape == (2, 1)


@on_ranks(POOL_SIZE)
def test_waiting_sleeps_and_honours_the_timeout(mesh):
    impatient = fresh_mesh(seconds=2)
    assert uses_shared_memory(impatient)
    if mesh.get_local_rank() != 0:
        cpu_before = time.process_time()
        with pytest.raises(RuntimeError, match="timed out"):
            comm.all_reduce(torch.ones(1), impatient)
        assert time.process_time() - cpu_before < 0.5
        with pytest.raises(RuntimeError, match="earlier failure"):
            comm.all_reduce(torch.ones(1), impatient)


@on_ranks(2)
@pytest.mark.parametrize("backend", quick_and_slow(["aot_eager"], ["inductor"]))
def test_compiled_with_gradients(mesh, backend):
    def function(x):
        scattered = comm.reduce_scatter(x * 2, mesh)
        return comm.all_reduce(x, mesh) + comm.all_gather(scattered, mesh) + comm.all_reduce(x, mesh, "max")

    parts = [varied(5, 3, seed=rank) for rank in range(2)]
    for run in (function, torch.compile(function, fullgraph=True, backend=backend)):
        x = parts[mesh.get_local_rank()].clone().requires_grad_()
        out = run(x)
        assert_close(out, 3 * sum(parts) + torch.maximum(*parts))
        out.sum().backward()
        assert_equal(x.grad, torch.full((5, 3), 3.0))
