"""Runs a model's code on one rank's shares, to see whether it computes that rank's part of the whole."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tpquant._support import modules, torch_private
from tpquant.parallel.flow.dry_run import DryRun, isolated
from tpquant.parallel.flow.graph import Graph
from tpquant.parallel.flow.pairs import Pair
from tpquant.parallel.flow.tape import sample_of
from tpquant.parallel.heads import HeadSplitter, take_own_heads
from tpquant.parallel.styles.padded import padded
from tpquant.sharding.layout import Layout, Range, length, take


class Way(enum.IntEnum):
    """How a pair is split, the best first."""

    LOCAL = 0  # the block's code runs on this rank's heads
    PADDED = 1  # it runs on the whole width, of which this rank's heads are right
    GATHERED = 2  # it runs on the whole width, all of which is right


@dataclass
class Cut:
    """Where a pair is split."""

    pair: Pair
    shares: Sequence[Range]  # of the consumers' inputs: what each rank computes
    heads: HeadSplitter | None
    layers: dict[str, Layout]  # of each layer's split width
    parameters: dict[str, Layout] = field(default_factory=dict)  # those that have a part for each head
    arguments: dict[str, Layout] = field(default_factory=dict)  # such of the block
    way: Way = Way.LOCAL


def first_misfits(graph: Graph, cuts: Sequence[Cut], rank: int) -> list[Cut]:
    """Those that go wrong on this rank. An exception ends the run, so there may be more."""
    run = _LocalRun(graph, cuts, rank)
    try:
        for name, call in graph.tape.calls_made:
            run.run(name, call)
    except Exception:
        innermost = (cut for name in reversed(run.running) for cut in run.begun if name == cut.pair.block)
        return run.misfits or [next(innermost, None) or next(iter(run.begun), None) or cuts[0]]
    return run.misfits


class _LocalRun(DryRun):
    def __init__(self, graph: Graph, cuts: Sequence[Cut], rank: int) -> None:
        super().__init__(graph.model)
        self.misfits: list[Cut] = []
        self.begun: list[Cut] = []  # the latest first
        self._tape, self._rank = graph.tape, rank
        self._cuts = {name: cut for cut in cuts for name in cut.layers}
        local = [cut for cut in cuts if cut.way is Way.LOCAL]
        with isolated():
            for name, layout in {name: own for cut in local for name, own in cut.parameters.items()}.items():
                slot = modules.slot_named(self.model, name)
                part = nn.Parameter(take(slot.get(), layout.dim, layout.ranges[rank]), requires_grad=False)
                torch_private.own_parameters(slot.module)[slot.attribute] = part
        for cut in local:
            take_own_heads(self.model.get_submodule(cut.pair.block), cut.arguments, rank)
            for name in cut.pair.modules_between if cut.heads else ():
                cut.heads.localize(self.model.get_submodule(name), rank)  # type: ignore[union-attr]

    def input_width(self, name: str, whole: int) -> int:
        cut = self._cuts.get(name)
        is_local = cut is not None and cut.way is Way.LOCAL and name in cut.pair.consumers
        return length((cut.shares[self._rank],)) if cut and is_local else whole

    def layer(self, name: str, x: Tensor, outputs: int) -> Tensor:
        out = super().layer(name, x, outputs)
        if (cut := self._cuts.get(name)) is None:
            return out
        if name in cut.pair.producers:
            self.begun.insert(0, cut)
            ranges = cut.layers[name].ranges[self._rank]
            own = take(out, out.ndim - 1, ranges)
            return own if cut.way is Way.LOCAL else padded(own, ranges, outputs)
        share = slice(*cut.shares[self._rank])
        expected = self._tape.layer_calls[name][self.calls[name] - 1].sample[:, share]
        actual = sample_of(x) if cut.way is Way.LOCAL else sample_of(x)[:, share]
        if expected.numel() and not _are_close(actual, expected):
            self.misfits.append(cut)
        return out


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 * float(expected.nan_to_num(0, 0, 0).abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance, equal_nan=True)
