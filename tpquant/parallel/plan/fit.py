"""The step that fits a plan's colwise and rowwise layers to the code that runs between them.

The data flow says where each pair can be cut. A dry run on one rank's shares then shows whether the code copes with
those shapes. If not, the pair is split in the next best way.
"""

import dataclasses
from collections.abc import Iterator

import torch

from tpquant.nn import modules
from tpquant.nn.modules import parent_of
from tpquant.parallel.plan.common import GATHERED_COLWISE, gather_warning, gathered, is_plain_layer_style
from tpquant.parallel.plan.trace.graph import Graph
from tpquant.parallel.plan.trace.local_run import Candidate, Way, first_misfits
from tpquant.parallel.plan.trace.needs import mixes_last_dim
from tpquant.parallel.plan.trace.pairs import Pair, Shape
from tpquant.parallel.plan.trace.tape import Op
from tpquant.parallel.plan.values import Cut, Plan
from tpquant.parallel.styles.blocks import LatentKeys, SummedGradients
from tpquant.parallel.styles.convolutions import channel_counts, head_counts
from tpquant.parallel.styles.heads import HeadSplitter, stated_heads
from tpquant.parallel.styles.layers import Colwise, LayerStyle, Rowwise
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import length


def fit(plan: Plan) -> Plan:
    """Adds a cut for each pair that can stay split, and restyles the others so that they gather."""
    if plan.graph is None:
        return plan
    with torch.device("cpu"):
        return _Fitter(plan.graph, plan).fitted()


class _Fitter:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph, self._tape, self._plan = graph, graph.tape, plan
        self._world_size = plan.request.world_size
        self._repairs = not plan.request.is_written  # silently, since the user did not choose these styles
        self._refuses = plan.request.example is not None  # the user wants the plan checked
        self._styles, self._parameter_styles = dict(plan.styles), dict(plan.parameter_styles)
        self._cuts: list[Cut] = []
        self._kinds: dict[Shape, int] = {}
        self._doubts: dict[str, str] = {}
        self._warnings: list[str] = []

    def fitted(self) -> Plan:
        pairs = list(self._pairs())
        for pair in pairs:
            self._graph.check_alone(pair)
        cuts = [cut for pair in pairs if (cut := self._judged(pair))]
        self._settle(cuts)
        for cut in cuts:
            if cut.way is Way.GATHERED:
                self._gather(
                    cut.pair, f"{_named(cut.pair.block)} may not treat each rank's share apart: {cut.obstacle}"
                )
            else:
                self._accept(cut)
        return dataclasses.replace(
            self._plan,
            styles=self._styles,
            parameter_styles=self._parameter_styles,
            cuts=tuple(self._cuts),
            doubts=self._doubts,
            warnings=(*self._plan.warnings, *self._warnings),
        )

    def _pairs(self) -> Iterator[Pair]:
        """Yields the plan's pairs. Two layers belong together if the split outputs of one feed the other."""
        split = {name: style for name, style in self._styles.items() if name in self._graph.feeds}
        split = {name: style for name, style in split.items() if isinstance(style, LayerStyle) and style.stays_split}
        colwise = self._tape.mask_of(name for name, style in split.items() if isinstance(style, Colwise))
        groups: list[tuple[int, list[str]]] = []
        for name, sources in self._graph.feeds.items():
            if isinstance(split.get(name), Rowwise) and sources & colwise:
                joined = [group for group in groups if group[0] & sources]
                producers = sum(mask for mask, _ in joined) | sources & colwise
                groups = [group for group in groups if group not in joined]
                groups.append((producers, [*(layer for _, consumers in joined for layer in consumers), name]))
        for producers, consumers in groups:
            yield self._graph.pair(self._tape.names_in(producers), consumers, self._world_size)
        for name in self._tape.names_in(colwise & ~sum(mask for mask, _ in groups)):
            yield self._graph.pair([name], [])

    def _judged(self, pair: Pair) -> Candidate | None:
        """Returns the best cut for the pair, or else deals with it and returns None."""
        if not self._is_ours_to_fit(pair):
            return None
        if reason := self._why_open(pair):
            is_whole_model = self._repairs and modules.is_transformers_model(self._graph.model)
            if pair.consumers or is_whole_model or (self._repairs and not self._escapes(pair)):
                self._gather(pair, reason)
            elif mixer := self._mixer_after(pair.producers[0]):
                self._gather(
                    pair, f"{_named(mixer.module)} ({mixer.func}) mixes the features that {pair.producers[0]} splits"
                )
            else:
                self._doubts |= dict.fromkeys(pair.producers, reason)
            return None
        cut = self._cut(pair)
        if cut is None:
            self._mixed(pair)
        elif not self._repairs:
            self._refuse_unpacked(cut)
        return cut

    def _is_ours_to_fit(self, pair: Pair) -> bool:
        """Whether the plan leaves the pair to us, and has not taken care of it with other styles."""
        for name in (*pair.producers, *pair.consumers):
            style = self._styles[name]
            assert isinstance(style, LayerStyle)
            if not is_plain_layer_style(style) or (style.output_dim if style.splits_outputs else style.input_dim) != -1:
                return False
            if isinstance(style, Rowwise) and style.parts != 1:
                return False
        styles = (style for name, style in self._styles.items() if modules.is_within(name, pair.block))
        return all(type(style).__module__.startswith("tpquant.") for style in styles)

    def _escapes(self, pair: Pair) -> bool:
        return bool(self._tape.mask_of(pair.producers) & self._tape.escaped)

    def _mixer_after(self, producer: str) -> Op | None:
        """Returns the first op that mixes the outputs of a layer, which stay split."""
        bit, width = self._tape.bit_of(producer), self._tape.layer_calls[producer][0].output.shape[-1]
        ops = (op for op in self._tape.ops if op.inputs and self._tape.sources[op.inputs[0].storage] & bit)
        return next((op for op in ops if op.inputs[0].shape[-1:] == (width,) and mixes_last_dim(op)), None)

    def _why_open(self, pair: Pair) -> str | None:
        """Returns what else than the pair's layers sees its split width, if anything does."""
        if leaking := self._tape.names_in(self._tape.mask_of(pair.producers) & self._graph.used_beyond(pair.consumers)):
            bit = self._tape.bit_of(leaking[0])
            takers = (name for name, fed in self._graph.feeds.items() if fed & bit and name not in pair.consumers)
            if pair.consumers:
                return (
                    f"the split outputs of {leaking[0]} reach {next(takers, 'an output, an attribute or Python code')}"
                )
            taker = next(takers, "the output")
            return f"the split outputs of {leaking[0]} reach {taker}. End with a rowwise layer, or use colwise_rep"
        if not pair.consumers:
            return f"nothing uses the outputs of {pair.producers[0]}"
        for name in pair.others:
            if name in self._graph.feeds and not isinstance(self._styles.get(name), LatentKeys):
                return f"{name} is not split as {pair.producers[0]} is, but both feed {pair.consumers[0]}"
        widths = {self._tape.layer_calls[name][0].input.shape[-1] for name in pair.consumers}
        return f"{pair.producers[0]} feeds rowwise layers of different widths" if len(widths) > 1 else None

    def _cut(self, pair: Pair) -> Candidate | None:
        """Returns where to cut, or None if the code between the layers mixes the width."""
        shape, heads = pair.shape, None
        if shape.head == shape.width > 1 and stated_heads(self._graph.model.get_submodule(pair.block)) != 1:
            return None
        if shape.head == 1:
            summed = Splitter(self._world_size).layout(-1, shape.width)
            shares = [share for (share,) in summed.ranges]
        else:
            heads = HeadSplitter(self._world_size, shape.width // shape.head, shape.width // shape.group, shape.head)
            heads.is_fused = len(pair.producers) == 1
            summed = heads.layout(-1, shape.width, summed=True)
            shares = [(start * shape.head, stop * shape.head) for start, stop in heads.queries]
        produced = {name: layout for name in pair.producers if (layout := pair.producer_layout(name, shares))}
        if len(produced) < len(pair.producers):
            return None
        cut = Candidate(pair, shares, heads, produced | dict.fromkeys(pair.consumers, summed))
        for name in pair.others:
            if name in self._tape.parameters and (layout := pair.term_layout(self._tape.parameters[name], shares)):
                cut.parameters[name] = layout
        for given in self._tape.arguments[pair.block]:
            terms = {name: pair.term_layout(view, shares, repeats=True) for name, view in given.items()}
            cut.arguments |= {name: layout for name, layout in terms.items() if layout and heads}
        if pair.convolves:
            self._fit_convolution(cut)
        return cut

    def _fit_convolution(self, cut: Candidate) -> None:
        """Adds what the code around a convolution needs, and that of the recurrence which may follow it."""
        pair, tape, module_at = cut.pair, self._tape, self._graph.model.get_submodule
        cut.parameters = {name: layout for name, layout in cut.parameters.items() if min(layout.sizes) < layout.size}
        owners = dict.fromkeys(parent_of(name) for name in pair.others if name in tape.parameters)
        cut.borrowed = [
            name for name in owners if modules.is_within(name, pair.block) and not self._graph.has_seen(name)
        ]
        for name, buffer in tape.model.get_submodule(pair.block).named_buffers(recurse=False):
            if buffer.layout == torch.strided and (layout := pair.term_layout(tape.view_of(buffer), cut.shares)):
                cut.buffers[name] = layout
        if not pair.attends:
            cut.heads = None
            for name in pair.modules_between:
                cut.counts[name] = head_counts(module_at(name), cut.shares, pair.shape.width, pair.shape.group)
        for weight, channels in cut.parameters.items():
            if weight.endswith(".weight") and hasattr(module_at(parent_of(weight)), "kernel_size"):
                for name in (parent_of(weight), *pair.modules_between):
                    cut.counts[name] = {**cut.counts.get(name, {}), **channel_counts(module_at(name), channels)}

    def _mixed(self, pair: Pair) -> None:
        needs, (producer, *_), (consumer, *_) = pair.shape.needs, pair.producers, pair.consumers
        # The op is that of the first pair with this shape.
        found = (op for op in reversed(pair.ops) if needs.mixer and op.func is needs.mixer.func)
        mixer = next((f"{_named(op.module)} ({op.func})" for op in found), _named(pair.block))
        reason = f"{mixer} mixes the features that {producer} splits and {consumer} takes"
        if self._refuses and needs.is_certain and not self._repairs:
            raise ValueError(f"the plan is wrong: {reason}. Give them colwise_rep and rowwise_rep")
        self._gather(pair, reason if needs.is_certain else reason.replace(" mixes ", " may mix "))

    def _refuse_unpacked(self, cut: Candidate) -> None:
        """Refuses plain colwise on a fused layer, whose rows may or may not be in each rank's order already."""
        for name in cut.pair.producers:
            style = self._styles[name]
            if getattr(style, "parts", 1) == 1 and (parts := max(map(len, cut.layers[name].ranges))) > 1:
                raise ValueError(
                    f"{name} is {parts} projections in one, which colwise would mix up; use packed_colwise"
                )

    def _settle(self, cuts: list[Candidate]) -> None:
        """Moves pairs to the next best way, until all work."""
        while live := [cut for cut in cuts if cut.way is not Way.GATHERED]:
            misfits = [(cut, Way.GATHERED) for cut in live if not self._can_sum_gradients(cut, live)]
            for cut, _ in misfits:
                cut.obstacle = "what joins the split width there is also used whole"
            for rank in _telling_ranks(live, self._world_size):
                misfits = misfits or [(cut, Way(cut.way + 1)) for cut in first_misfits(self._graph, live, rank)]
            if not misfits:
                return
            for cut, way in misfits:
                self._demote(cut, way, live)

    def _can_sum_gradients(self, cut: Candidate, live: list[Candidate]) -> bool:
        """Whether a sum over the ranks gives the gradient of what joins the split width, where each sees a part."""
        others = [name for name in cut.pair.others if name not in self._graph.feeds]
        if not others:
            return True
        elsewhere = self._graph.used_beyond({name for other in live for name in other.pair.consumers})
        readers = ((reader, parent_of(name)) for name in others for reader, _ in self._tape.readers.get(name, ()))
        # A style stands in for a parameter only while its own module runs, or the block that borrows it.
        scopes = ((at, cut.pair.block if owner in cut.borrowed else owner) for at, owner in readers)
        are_read_within = all(self._graph.has_seen(scope) and modules.is_within(at, scope) for at, scope in scopes)
        return are_read_within and not self._tape.mask_of(others) & elsewhere

    def _demote(self, cut: Candidate, way: Way, live: list[Candidate]) -> None:
        """Moves a pair to a worse way, with the pairs that are like it or share a parameter with it."""
        if cut.way < way:
            way = Way.GATHERED if cut.pair.convolves else way  # padded, it would still keep every head's state
            cut.way, shared = way, set(cut.pair.others) & self._tape.parameters.keys()
            for other in live:
                if other.pair.shape is cut.pair.shape or not shared.isdisjoint(other.pair.others):
                    other.obstacle = cut.obstacle
                    self._demote(other, way, live)

    def _gather(self, pair: Pair, reason: str) -> None:
        styles = self._styles
        if not self._repairs:
            self._warnings.append(gather_warning(reason))
        styles |= gathered(styles, pair.producers, pair.consumers)
        if self._repairs and pair.convolves:
            styles |= dict.fromkeys(pair.consumers, GATHERED_COLWISE)  # a gather is less to send than a sum
        # Nothing between the layers sees a mere share any more.
        within = [name for name in pair.others if modules.is_within(name, pair.block)]
        self._forget_styles_of(within)
        for name in within:
            if isinstance(styles.get(name), LatentKeys):
                del styles[name]

    def _accept(self, cut: Candidate) -> None:
        pair = cut.pair
        self._cuts.append(
            Cut(
                block=pair.block,
                kind=self._kinds.setdefault(pair.shape, len(self._kinds)),
                way=cut.way,
                heads=cut.heads,
                layers=cut.layers,
                parameters=cut.parameters,
                arguments=cut.arguments,
                modules_between=tuple(pair.modules_between),
                parameters_between=tuple(name for name in pair.others if name in self._tape.parameters),
                other_sources=tuple(pair.others),
                counts={name: counts for name, counts in cut.counts.items() if counts},
                borrowed=tuple(cut.borrowed),
                buffers=cut.buffers,
                gatherer=pair.gatherer,
            )
        )
        self._forget_styles_of(cut.pair.others)
        if pair.gatherer:
            self._forget_styles_of([name for name in self._tape.parameters if parent_of(name) == pair.gatherer])
        for name in cut.pair.producers:
            is_fused = max(map(len, cut.layers[name].ranges)) > 1
            if self._repairs and is_fused and self._styles[name] == Colwise():
                self._styles[name] = Colwise(parts=2)

    def _forget_styles_of(self, names: list[str]) -> None:
        """Drops the styles of these parameters, since the data flow says what they need."""
        for name in names:
            style = self._styles.get(parent_of(name))
            self._parameter_styles.pop(name, None)
            if name in self._tape.parameters and type(style) in (SummedGradients, Colwise):
                del self._styles[parent_of(name)]


def _telling_ranks(cuts: list[Candidate], world_size: int) -> list[int]:
    """Returns the last rank of each size. On the first, a count from zero would happen to be right."""
    shapes = {id(cut.pair.shape): cut for cut in cuts}.values()
    sizes = {
        tuple(length(layout.ranges[rank]) for cut in shapes for layout in cut.layers.values()): rank
        for rank in range(world_size)
    }
    return list(sizes.values()) if world_size > 1 else []


def _named(module: str) -> str:
    return module or "the model's forward"
