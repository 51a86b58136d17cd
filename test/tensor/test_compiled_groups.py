"""Compiled code on rows that end inside a group, against eager code."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_equal
from support.selection import quick_and_slow

from tpquant import Int8Config, QuantizedTensor


@pytest.mark.parametrize("config", quick_and_slow(["mxfp8"], ["int4-exact", "mxfp4", Int8Config(32)]))
def test_inductor_writes_the_last_group(config):
    def run(ragged, whole, floats):
        rounded = QuantizedTensor.from_float(floats, config)
        return (
            ragged.dequantize(),
            whole.dequantize()[:, :141] * 2,
            F.embedding(torch.tensor([4, 1]), ragged),
            rounded.qdata,
        )

    floats = torch.randn(6, 138)
    ragged, whole = (QuantizedTensor.from_float(x, config) for x in (floats, torch.randn(5, 256)))
    with torch._inductor.config.patch(force_disable_caches=True):
        compiled = torch.compile(run, fullgraph=True, dynamic=False)(ragged, whole, floats)
    for actual, expected in zip(compiled, run(ragged, whole, floats), strict=True):
        assert_equal(actual, expected)
