"""Works out what matched styles would do to a model, and refuses bad ones. It changes nothing and needs no ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from torch import nn
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.nn import modules
from tpquant.nn.modules import parent_of
from tpquant.nn.shards import mark_of
from tpquant.parallel.plan.fit import Fit
from tpquant.parallel.plan.match import Matched, blaming
from tpquant.parallel.plan.trace.local_run import Cut, Way
from tpquant.parallel.state import adapters
from tpquant.parallel.styles.attention import MultiheadAttention, heads_of, is_stock_attention
from tpquant.parallel.styles.base import Style, site_of
from tpquant.parallel.styles.heads import HeadSplitter, head_splitter
from tpquant.parallel.styles.layers import ColwiseSharded, LayerStyle
from tpquant.parallel.styles.padded import PaddedColwise, PaddedRowwise
from tpquant.parallel.styles.splitter import GivenSplitter, Splitter
from tpquant.sharding.layout import Layout
from tpquant.tensor.from_torchao import adopted

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class Resolved:
    """All names are full names in the model."""

    styles: dict[str, Style] = field(default_factory=dict)  # by module
    layouts: dict[str, Layout] = field(default_factory=dict)  # by parameter
    plain: set[str] = field(default_factory=set)  # parameters that stay outside a DTensor
    presharded: set[str] = field(default_factory=set)
    summed: set[str] = field(default_factory=set)  # whole parameters that get a part of their gradient on each rank
    attention: dict[str, HeadSplitter] = field(default_factory=dict)  # by module
    arguments: dict[str, dict[str, Layout]] = field(default_factory=dict)  # by module: those with a part for each head
    compress: bool = False

    def layouts_of(self, name: str, module: nn.Module) -> dict[str, Layout]:
        """For one module's own parameters, by attribute."""
        own = {
            key: modules.join(name, key) for key, _ in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        return {key: self.layouts[fqn] for key, fqn in own.items() if fqn in self.layouts}

    def within(self, block: str) -> "Resolved":
        """Only what concerns this module and those inside it."""
        part = Resolved(compress=self.compress)
        for name in (own.name for own in fields(self) if own.name != "compress"):
            everything = getattr(self, name)
            keys = [key for key in everything if modules.is_within(key, block)]
            getattr(part, name).update({key: everything[key] for key in keys} if isinstance(everything, dict) else keys)
        return part


def resolve(
    model: nn.Module, matched: Matched, splitter: Splitter, shapes: Sequence[Shapes] = (), fit: Fit | None = None
) -> Resolved:
    """`shapes` has each rank's parameter shapes, for modules that are sharded already.

    Layers that `fit` has no cut for are cut by their widths, and by the head counts that their block states.
    """
    resolved, cuts = Resolved(styles=dict(matched.modules)), fit.cuts if fit else []
    fitted = {name: layout for cut in cuts for name, layout in cut.layers.items()}
    unfitted = {name: style for name, style in matched.modules.items() if name not in fitted}
    splitters = _block_splitters(model, unfitted, splitter, shapes)
    resolved.attention = {name: s for name, s in splitters.items() if isinstance(s, HeadSplitter)}
    for name, style in matched.modules.items():
        if isinstance(style, MultiheadAttention) and is_stock_attention(module := model.get_submodule(name)):
            splitters[name] = heads_of(module, splitter.world_size)
    for name, style in matched.modules.items():
        module, own = model.get_submodule(name), splitters.get(_block(name), splitter)
        with blaming(name, style):
            if site_of(module) is not None:
                raise ValueError("it is already sharded; a plan can be applied only once")
            if isinstance(style, ColwiseSharded):
                own = _given(model, name, style, shapes, splitter)
            elif isinstance(style, LayerStyle) and not style.meets_others and not _is_out_proj(model, name):
                own = splitter
            if name in fitted and isinstance(style, LayerStyle):
                layouts = style.layouts_for(module, fitted[name])
            else:
                layouts = style.layouts(module, own)
        found = {modules.join(name, key): layout for key, layout in layouts.items()}
        if adapters.is_wrapper(wrapper := model.get_submodule(parent_of(name))) and name:
            adapters.check(parent_of(name), wrapper, style, found.get(modules.join(name, "weight")))
        resolved.layouts.update(found)
        resolved.presharded.update(found if isinstance(style, ColwiseSharded) else ())
        resolved.plain.update(found if getattr(style, "local", False) else ())
    for name, style in matched.parameters.items():
        with blaming(name, style):
            resolved.layouts[name] = style.parameter_layout(
                model.get_parameter(name), splitters.get(parent_of(name), splitter)
            )
        resolved.plain.update([name] if style.local else ())
        resolved.styles.setdefault(parent_of(name), Style())
    for cut in cuts:
        _add_what_is_between(cut, resolved)
    _check_layouts(model, resolved)
    return resolved


def _add_what_is_between(cut: Cut, resolved: Resolved) -> None:
    pair = cut.pair
    if cut.way is Way.LOCAL:
        resolved.layouts |= cut.parameters
        resolved.arguments |= {pair.block: cut.arguments} if cut.arguments else {}
        resolved.attention |= dict.fromkeys(pair.modules_between, cut.heads) if cut.heads else {}
    for name in cut.layers if cut.way is Way.PADDED else ():
        style = resolved.styles[name]
        assert isinstance(style, LayerStyle)
        padded = PaddedColwise if style.splits_outputs else PaddedRowwise
        resolved.styles[name] = padded(input_layouts=style.input_layouts, output_layouts=style.output_layouts)
    for name in pair.others:
        if name in pair.tape.parameters:
            resolved.summed |= {name} - resolved.layouts.keys()
            resolved.styles.setdefault(parent_of(name), Style())


def _is_out_proj(model: nn.Module, name: str) -> bool:
    return bool(name) and is_stock_attention(model.get_submodule(parent_of(name)))


def _block_splitters(
    model: nn.Module, by_module: dict[str, Style], splitter: Splitter, shapes: Sequence[Shapes]
) -> dict[str, Splitter]:
    """For each module whose layers pass split activations to one another: a splitter, if it needs its own."""
    blocks: dict[str, list[tuple[str, LayerStyle]]] = defaultdict(list)
    for name, style in by_module.items():
        if (
            name
            and isinstance(style, LayerStyle)
            and style.meets_others
            and modules.is_linear(model.get_submodule(name))
        ):
            blocks[_block(name)].append((name, style))
    splitters: dict[str, Splitter] = {}
    for block, layers in blocks.items():
        widths: dict[bool, list[int]] = {True: [], False: []}
        for name, style in layers:
            layer = model.get_submodule(name)
            widths[style.splits_outputs].append(layer.get_parameter("weight").shape[style.weight_dim(layer)])
            if isinstance(style, ColwiseSharded):
                splitters[block] = _given(model, name, style, shapes, splitter)
        if block not in splitters and widths[True] and widths[False] and type(splitter) is Splitter:
            with blaming(block, None):
                heads = head_splitter(model.get_submodule(block), splitter.world_size, widths[True], widths[False][0])
            splitters.update({block: heads} if heads else {})
    return splitters


def _given(model: nn.Module, name: str, style: LayerStyle, shapes: Sequence[Shapes], splitter: Splitter) -> Splitter:
    weight, dim = modules.join(name, "weight"), style.weight_dim(model.get_submodule(name))
    if weight not in dict(model.named_parameters(remove_duplicate=False)):
        return splitter  # not a layer, which the style itself reports
    sizes = [own[weight][dim] for own in shapes] or [model.get_parameter(weight).shape[dim]] * splitter.world_size
    return GivenSplitter(sizes)


def _check_layouts(model: nn.Module, resolved: Resolved) -> None:
    for slots in modules.slots_by_parameter(model):
        first, *others = sorted(slots, key=lambda slot: slot.fqn not in resolved.layouts)
        layout, parameter = resolved.layouts.get(first.fqn), first.get()
        if layout is None:
            continue
        if isinstance(parameter, DTensor) or mark_of(first):
            raise ValueError(f"{first.fqn} is already sharded; apply one plan, and apply it before fully_shard")
        if first.fqn not in resolved.presharded and parameter.shape[layout.dim] != layout.size:
            raise ValueError(f"{first.fqn} has shape {list(parameter.shape)}, which does not fit {layout}")
        adopted(parameter, first.fqn)  # raises for a tensor of torchao's that has no equivalent
        layout.sources()  # raises if some element is on no rank
        for other in others:
            if resolved.layouts.get(other.fqn) != layout:
                raise ValueError(
                    f"{first.fqn} and {other.fqn} are one tied tensor, but the plan splits them differently"
                )


def _block(name: str) -> str:
    """The module that a layer belongs to, past any wrappers around the layer itself."""
    parent, _, last = name.rpartition(".")
    return _block(parent) if last in (adapters.BASE, *torch_private.WRAPPED_MODULE_NAMES) else parent
