"""Runs a model's code on one rank's shares, to see whether it computes that rank's part of the whole."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.nn import modules
from tpquant.parallel.plan.trace import branches
from tpquant.parallel.plan.trace.dry_run import DryRun, isolated
from tpquant.parallel.plan.trace.graph import Graph
from tpquant.parallel.plan.trace.line_tracer import Visits
from tpquant.parallel.plan.trace.pairs import Pair
from tpquant.parallel.plan.trace.snapshots import are_alike, snapshot
from tpquant.parallel.plan.trace.tape import sample_of
from tpquant.parallel.styles.convolutions import Counts, set_counts
from tpquant.parallel.styles.heads import HeadSplitter, take_local_heads
from tpquant.parallel.styles.padded import padded
from tpquant.sharding.layout import Layout, Range, length, take


class Way(enum.IntEnum):
    """How a pair is split, the best first."""

    LOCAL = 0  # the block's code runs on this rank's heads
    PADDED = 1  # it runs on the whole width, of which this rank's heads are right
    GATHERED = 2  # it runs on the whole width, all of which is right


@dataclass
class Candidate:
    """A way to split a pair, which is still being tried out."""

    pair: Pair
    shares: Sequence[Range]  # of the consumers' inputs: what each rank computes
    heads: HeadSplitter | None
    layers: dict[str, Layout]  # of each layer's split width
    parameters: dict[str, Layout] = field(default_factory=dict)  # those that have a part for each head
    arguments: dict[str, Layout] = field(default_factory=dict)  # the same for the block's arguments
    buffers: dict[str, Layout] = field(default_factory=dict)  # and for its buffers
    counts: dict[str, Counts] = field(default_factory=dict)  # by module, where `heads` does not say them
    borrowed: list[str] = field(default_factory=list)  # modules whose parameters the block reads, and which never run
    way: Way = Way.LOCAL
    obstacle: str = ""  # to the last way that was tried


def first_misfits(graph: Graph, cuts: Sequence[Candidate], rank: int) -> list[Candidate]:
    """Returns the cuts that go wrong on this rank. An exception ends the run, so there may be more."""
    run = _LocalRun(graph, cuts, rank)
    try:
        for name, call in graph.tape.calls_made:
            run.run(name, call)
    except Exception:
        if not run.misfits:
            run.blame(run.running[-1] if run.running else None, "its code fails on one rank's share")
    if not run.misfits:
        run.read_untaken_code()
    return run.misfits


class _LocalRun(DryRun):
    def __init__(self, graph: Graph, cuts: Sequence[Candidate], rank: int) -> None:
        super().__init__(graph.model, graph.repeats)
        self.misfits: list[Candidate] = []
        self.begun: list[Candidate] = []  # the latest first
        self._tape, self._rank = graph.tape, rank
        self._cuts = {name: cut for cut in cuts for name in cut.layers}
        self._gatherers = {cut.pair.gatherer: cut for cut in cuts if cut.pair.gatherer}
        self._rewritten: dict[str, set[str]] = defaultdict(set)  # attributes, by module
        self._scopes: dict[str, branches.Scope] = {}
        # With those of the repeats, which untaken code may name.
        moved = (self.repeats.moved(name, layer) for name in self._cuts for layer in self.repeats.layers_like(name))
        self._split_layers = {
            name: modules.plain_name(name).removesuffix(".base_layer") for name in (*self._cuts, *moved)
        }
        local = [cut for cut in cuts if cut.way is Way.LOCAL]
        with isolated():
            for name, layout in dict(item for cut in local for item in cut.parameters.items()).items():
                slot = modules.slot_named(self.model, name)
                part = nn.Parameter(take(slot.get(), layout.dim, layout.ranges[rank]), requires_grad=False)
                torch_private.own_parameters(slot.module)[slot.attribute] = part
                self._rewritten[modules.parent_of(name)].add(slot.attribute)
        for cut in local:
            self._take_local_channels(cut)
            take_local_heads(self.model.get_submodule(cut.pair.block), cut.arguments, rank)
            for name in cut.pair.modules_between if cut.heads else ():
                self._rewritten[name] |= cut.heads.localize(self.model.get_submodule(name), rank)  # type: ignore[union-attr]
        self.replayer.copy_attributes(self.model)

    def _take_local_channels(self, cut: Candidate) -> None:
        for name, counts in cut.counts.items():
            set_counts(self.model.get_submodule(name), counts, self._rank)
            self._rewritten[name] |= counts.keys()
        buffers = torch_private.own_buffers(self.model.get_submodule(cut.pair.block))
        for name, layout in cut.buffers.items():
            buffers[name] = take(buffers[name], layout.dim, layout.ranges[self._rank])
            self._rewritten[cut.pair.block].add(name)

    def entered(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        super().entered(name, module, args, kwargs)
        if (cut := self._gatherers.get(name)) is None:
            return None
        self.calls[name] += 1
        share, width = cut.shares[self._rank], cut.pair.shape.width
        for x, whole in zip(
            torch_private.tensors_in((args, kwargs)), self._tape.leaf_calls[name][self.calls[name] - 1]
        ):
            self._compare(sample_of(x), whole.sample[:, slice(*share)], cut)
        return torch_private.map_tensors(Tensor, lambda x: padded(x, (share,), width), (args, kwargs))

    def blame(self, module: str | None, obstacle: str, cut: Candidate | None = None) -> None:
        """Notes a misfit: by default the cut around this module that began last, or attention inside it, or any."""
        cuts = [*self.begun, *self._cuts.values()]
        if cut is None and module is not None:
            around = [other for other in cuts if modules.is_within(module, other.pair.block)]
            inside = [other for other in cuts if modules.is_within(other.pair.block, module)]
            cut = max(around, key=lambda other: len(other.pair.block), default=None)
            cut = cut or min(inside, key=lambda other: other.heads is None, default=None)
        cut = cut or cuts[0]
        cut.obstacle = obstacle
        self.misfits.append(cut)

    def observe(self, key: tuple[Any, ...], value: Any) -> None:
        """Checks that all but the split width is as in the whole run, up to the first difference."""
        name, detail, *_ = key
        is_split = name in self._cuts and name in self._cuts[name].pair.consumers and isinstance(detail, int)
        is_exempt = self.misfits or is_split or detail in self._rewritten.get(name, ())
        if not is_exempt and not are_alike(self._tape.observed.get(key, []), snapshot(value)):
            self.blame(name if isinstance(detail, str) else None, "a value outside the pair depends on the split width")

    def read_untaken_code(self) -> None:
        ran = {code for _, code in self.lines.visits}
        for (name, code), visits in self.lines.visits.items():
            whole, scope = self._tape.lines.visits[name, code], self._scope(name)
            self._blame_line(name, code, branches.first_risk(code, whole, visits, scope))
            if function := visits.autograd_function:
                self._blame_line(name, code, branches.first_risk_in_backward(function, whole, visits, scope))
        for name in sorted(self.user_modules):
            scope = self._scope(name)
            for code in branches.methods_of(scope.module) if scope.layers else ():
                if code.co_name == "forward" and name not in self._tape.arguments:
                    self._blame_line(name, code, branches.first_risk(code, Visits(), Visits(), scope))
                elif code not in ran:
                    self._blame_line(name, code, branches.first_call_of_a_layer(code, scope))

    def _scope(self, name: str) -> branches.Scope:
        if name not in self._scopes:
            rewritten = (names for module, names in self._rewritten.items() if modules.is_within(module, name))
            layers = [plain for layer, plain in self._split_layers.items() if modules.is_within(layer, name)]
            self._scopes[name] = branches.Scope(self.model.get_submodule(name), layers, set().union(*rewritten))
        return self._scopes[name]

    def _blame_line(self, module: str, code: CodeType, line: int | None) -> None:
        if line is not None:
            self.blame(module, f"the trace did not take the code at {Path(code.co_filename).name}:{line}")

    def input_width(self, name: str, whole: int) -> int:
        cut = self._cuts.get(name)
        if cut is None or cut.way is not Way.LOCAL or cut.pair.gatherer or name not in cut.pair.consumers:
            return whole
        return length((cut.shares[self._rank],))

    def layer(self, name: str, x: Tensor, outputs: int) -> Tensor:
        out = super().layer(name, x, outputs)
        if (cut := self._cuts.get(name)) is None:
            return out
        if name in cut.pair.producers:
            self.begun.insert(0, cut)
            ranges = cut.layers[name].ranges[self._rank]
            local = take(out, out.ndim - 1, ranges)
            return local if cut.way is Way.LOCAL else padded(local, ranges, outputs)
        if cut.pair.gatherer:
            return out  # `entered` has checked what that module was given
        share = slice(*cut.shares[self._rank])
        expected = self._tape.layer_calls[name][self.calls[name] - 1].sample[:, share]
        self._compare(sample_of(x) if cut.way is Way.LOCAL else sample_of(x)[:, share], expected, cut)
        return out

    def _compare(self, actual: Tensor, expected: Tensor, cut: Candidate) -> None:
        if expected.numel() and not _are_close(actual, expected):
            self.blame(None, "its code gives other values on one rank's share", cut)


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 * float(expected.nan_to_num(0, 0, 0).abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance, equal_nan=True)
