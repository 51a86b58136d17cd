"""Stands in for a GPU: tensors with no values, so that any wait for the device raises, and a record of launches."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch

from tpquant import QuantizedTensor
from tpquant.kernels import cpu, scaled_mm
from tpquant.kernels.cuda import routes
from tpquant.kernels.cuda.launch import Launcher

# torch holds meta tensors to CUDA's limits on shapes and strides.
DEVICE = "meta"


class Launch(NamedTuple):
    launcher: Launcher
    arguments: tuple[Any, ...]

    @property
    def name(self):
        return self.launcher.kernel.__name__


@contextlib.contextmanager
def fake_gpu(capability):
    launches = []

    def record(launcher, grid, *arguments):
        assert min(grid) > 0 and max(grid[1:]) < 1 << 16, grid
        launches.append(Launch(launcher, arguments))

    routes.route_for.cache_clear()
    with (
        mock.patch.object(Launcher, "__call__", record),
        mock.patch.object(scaled_mm, "capability", lambda device: capability),
        mock.patch.object(cpu, "supports", lambda *operands: False),
    ):
        yield launches
    routes.route_for.cache_clear()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def fake_weight(config, *shape):
    return QuantizedTensor.from_float(empty(*shape), config)
