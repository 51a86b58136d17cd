"""The values that planning passes from step to step. All names in them are full names in the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from tpquant.comm.transport import Transfer
from tpquant.nn.arguments import Arguments
from tpquant.nn.modules import Slot, is_transformers_model, is_within, join
from tpquant.parallel.plan.trace.graph import Graph
from tpquant.parallel.plan.trace.local_run import Way
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.convolutions import Borrowed, Counts
from tpquant.parallel.styles.heads import HeadSplitter
from tpquant.parallel.styles.layers import LayerStyle
from tpquant.sharding.layout import Layout

AUTO = "auto"
PlanSpec = Mapping[str, str | Style | ParallelStyle] | ParallelStyle | str  # what a user passes as `plan`
Shapes = Mapping[str, tuple[int, ...]]  # of one rank's parameters


class Request(NamedTuple):
    """What a plan is made for."""

    model: nn.Module
    spec: PlanSpec | None
    world_size: int
    example: Arguments | None = None
    shapes: Sequence[Shapes] = ()  # by rank, for modules that are sharded already
    expert_parallel: bool = False
    compress: bool = False
    chunks: bool = False  # cut every width as `torch.chunk` does
    token_counts: Sequence[int] = ()  # of the forward passes whose costs are wanted
    traces_every_layer: bool = False

    @property
    def is_written(self) -> bool:
        """Whether the user chose the styles, as opposed to the model or "auto"."""
        return self.spec is not None and not isinstance(self.spec, str)

    @property
    def finds(self) -> bool:
        """Whether missing styles are searched for. What transformers declares is often incomplete."""
        return self.spec == AUTO or (self.spec is None and is_transformers_model(self.model))


class Cut(NamedTuple):
    """Where and how a pair of colwise and rowwise layers is split."""

    block: str  # the innermost module whose call holds all of the pair
    kind: int  # equal for pairs that run the same ops
    way: Way
    heads: HeadSplitter | None
    layers: Mapping[str, Layout]  # of each layer's split width
    parameters: Mapping[str, Layout]  # those in between that have a part for each head
    arguments: Mapping[str, Layout]  # the same for the block's arguments
    modules_between: tuple[str, ...]  # those whose code sees the split width
    parameters_between: tuple[str, ...]
    other_sources: tuple[str, ...]  # all parameters, inputs and other layers that join the split width
    # Only for a pair with a convolution in between.
    counts: Mapping[str, Counts]  # by module
    borrowed: tuple[str, ...]  # modules whose parameters the block reads, and which never run
    buffers: Mapping[str, Layout]  # those of the block that have a part for each head
    gatherer: str | None  # the module before the rowwise layer, if it needs the whole width


class Costs(NamedTuple):
    bytes_per_rank: list[int]
    transfers: dict[int, list[Transfer]]  # of a forward pass, by its number of tokens; the most that a rank puts in


class _ReadOnly:
    """Gives a frozen dataclass read-only copies of the dicts that it is made with."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, dict):
                object.__setattr__(self, name, MappingProxyType(dict(value)))


@dataclass(frozen=True)
class Resolved(_ReadOnly):
    """All that it takes to install a plan."""

    styles: Mapping[str, Style] = field(default_factory=dict)  # by module
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # by parameter
    plain: frozenset[str] = frozenset()  # parameters that stay outside a DTensor
    presharded: frozenset[str] = frozenset()
    summed: frozenset[str] = frozenset()  # whole parameters that get a part of their gradient on each rank
    attention: Mapping[str, HeadSplitter] = field(default_factory=dict)  # by module
    arguments: Mapping[str, Mapping[str, Layout]] = field(default_factory=dict)  # by module: the per-head ones
    counts: Mapping[str, Counts] = field(default_factory=dict)  # by module
    borrowed: Mapping[str, Borrowed] = field(default_factory=dict)  # by block
    compress: bool = False

    def layouts_of(self, name: str, module: nn.Module) -> dict[str, Layout]:
        """Returns the layouts of one module's direct parameters, by attribute."""
        attributes = (key for key, _ in module.named_parameters(recurse=False, remove_duplicate=False))
        return {key: self.layouts[fqn] for key in attributes if (fqn := join(name, key)) in self.layouts}

    def within(self, block: str) -> "Resolved":
        """Returns the part that concerns this module and those inside it."""
        parts: dict[str, Any] = {}
        for name in (entry.name for entry in fields(self) if entry.name != "compress"):
            everything = getattr(self, name)
            keys = [key for key in everything if is_within(key, block)]
            parts[name] = {key: everything[key] for key in keys} if isinstance(everything, Mapping) else frozenset(keys)
        return Resolved(**parts, compress=self.compress)


@dataclass(frozen=True)
class Plan(_ReadOnly):
    """A plan, finished or not. Each step returns a new one with more filled in."""

    request: Request
    # From `match`: an index of the model, so that no later step has to walk it, and the styles as a user writes them.
    modules: Mapping[str, nn.Module] = field(default_factory=dict)  # each under its first name
    slots: tuple[list[Slot], ...] = ()  # for each parameter, the places that hold it
    styles: Mapping[str, Style] = field(default_factory=dict)  # by module
    parameter_styles: Mapping[str, LayerStyle] = field(default_factory=dict)
    names_pairs: bool = False  # whether the spec itself has a colwise layer whose outputs stay split
    # From `trace`. A finished plan has no graph.
    graph: Graph | None = None
    obstacle: str = "none of its layers ran"  # why there may be nothing to find
    repeats: Mapping[str, str] = field(default_factory=dict)  # each layer that was not traced, and its template
    # From `fit`.
    cuts: tuple[Cut, ...] = ()  # none is gathered, since the styles say that
    doubts: Mapping[str, str] = field(default_factory=dict)  # by layer: why a pair left as written may be wrong
    warnings: tuple[str, ...] = ()
    # From `lay_out` and `cost`.
    resolved: Resolved = Resolved()
    costs: Costs | None = None
