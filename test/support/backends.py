"""Runs the invariant kernels on a backend of one's choice, on CPU tensors."""

import contextlib
import os
import sys
from unittest import mock

from support.selection import Needs
from tpquant.kernels.cpu import native

BACKENDS = ["native", "reference", "triton"]


def using(backend):
    if backend == "reference":
        return mock.patch.object(native, "library", lambda: None)
    if backend == "avx2":
        with mock.patch.dict(os.environ, TPQUANT_NATIVE="avx2"):
            return mock.patch.object(native, "library", mock.Mock(return_value=native._load()))
    if backend == "triton":
        if sys.platform != "linux":
            Needs.TRITON.skip()
        if not os.environ.get("TRITON_INTERPRET"):
            Needs.NO_GPU.skip()
        from support.interpreter import interpreted_gpu

        return interpreted_gpu((9, 0))
    return contextlib.nullcontext()
