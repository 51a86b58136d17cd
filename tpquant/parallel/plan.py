"""Works out what a plan would do to a model, and refuses a bad one. It changes nothing and needs no ranks."""

import contextlib
import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ParallelStyle

from tpquant._support import modules, torch_private
from tpquant.parallel import adapters, styles
from tpquant.parallel.heads import HeadSplitter, head_splitter
from tpquant.parallel.own_plan import own_plan
from tpquant.parallel.splitter import GivenSplitter, Splitter
from tpquant.parallel.styles.base import Style, site_of
from tpquant.parallel.styles.layers import Colwise, ColwiseSharded, LayerStyle, Rowwise
from tpquant.sharding.layout import Layout
from tpquant.sharding.marks import mark_of
from tpquant.tensor.from_torchao import adopted

Plan = Mapping[str, str | Style | ParallelStyle] | ParallelStyle
Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class Resolved:
    """All names are full names in the model."""

    styles: dict[str, Style] = field(default_factory=dict)  # by module
    layouts: dict[str, Layout] = field(default_factory=dict)  # by parameter
    plain: set[str] = field(default_factory=set)  # parameters that stay outside a DTensor
    presharded: set[str] = field(default_factory=set)
    attention: dict[str, HeadSplitter] = field(default_factory=dict)  # by module
    compress: bool = False

    def layouts_of(self, name: str, module: nn.Module) -> dict[str, Layout]:
        """For one module's own parameters, by attribute."""
        own = {
            key: modules.join(name, key) for key, _ in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        return {key: self.layouts[fqn] for key, fqn in own.items() if fqn in self.layouts}


def resolve(model: nn.Module, plan: Plan | None, splitter: Splitter, shapes: Sequence[Shapes] = ()) -> Resolved:
    """`shapes` has each rank's parameter shapes, for modules that are sharded already."""
    if plan is None and (added := list(adapters.pending(model))):
        for name, wrapper, site in added:
            adapters.check(name, wrapper, site.style, site.layouts["weight"])
        return Resolved()
    by_module, by_parameter = _match(model, plan)
    _style_tied_layers(model, by_module)
    resolved = Resolved(styles=by_module)
    splitters = _block_splitters(model, by_module, splitter, shapes)
    resolved.attention = {name: s for name, s in splitters.items() if isinstance(s, HeadSplitter)}
    for name, style in by_module.items():
        module, own = model.get_submodule(name), splitters.get(_block(name), splitter)
        with _blaming(name, style):
            if site_of(module) is not None:
                raise ValueError("it is already sharded; a plan can be applied only once")
            if isinstance(style, ColwiseSharded):
                own = _given(model, name, style, shapes, splitter)
            elif not _is_split_between(style):
                own = splitter
            found = {modules.join(name, key): layout for key, layout in style.layouts(module, own).items()}
        if adapters.is_wrapper(wrapper := model.get_submodule(_parent(name))) and name:
            adapters.check(_parent(name), wrapper, style, found.get(modules.join(name, "weight")))
        resolved.layouts.update(found)
        resolved.presharded.update(found if isinstance(style, ColwiseSharded) else ())
        resolved.plain.update(found if getattr(style, "local", False) else ())
    for name, style in by_parameter.items():
        with _blaming(name, style):
            resolved.layouts[name] = style.parameter_layout(
                model.get_parameter(name), splitters.get(_parent(name), splitter)
            )
        resolved.plain.update([name] if style.local else ())
        resolved.styles.setdefault(_parent(name), Style())
    _check_layouts(model, resolved)
    return resolved


def _match(model: nn.Module, plan: Plan | None) -> tuple[dict[str, Style], dict[str, LayerStyle]]:
    if isinstance(plan, ParallelStyle):  # as `parallelize_module` takes one for the module itself
        plan = {"": plan}
    if plan is not None and not isinstance(plan, Mapping):
        raise TypeError(f"a plan is a dict from names to styles; got {type(plan).__name__}")
    entries = own_plan(model) if plan is None else plan
    module_names = dict(model.named_modules(remove_duplicate=False))
    inner = [name for name, module in module_names.items() if modules.unwrapped(module) is module]
    names = {name: modules.plain_name(name) for name in [*inner, *dict(model.named_parameters(remove_duplicate=False))]}
    matched: dict[str, Style] = {}
    for key, value in entries.items():
        pattern = re.compile(re.escape(modules.plain_name(key)).replace(r"\*", "[^.]+"))
        hits = [name for name, plain in names.items() if pattern.fullmatch(plain)]
        if not hits and plan is not None:  # a model's own plan also covers modules that only some sizes have
            close = difflib.get_close_matches(key, {re.sub(r"\b\d+\b", "*", name) for name in names.values()}, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"plan key {key!r} matches no module or parameter of {type(model).__name__}{hint}")
        for name in hits:
            with _blaming(key, None):
                style = styles.lookup(value)
            parent = module_names.get(_parent(name))
            if name not in module_names and isinstance(style, LayerStyle) and _is_layer(parent):
                name = _parent(name)  # a layer's weight and bias are split with the layer
            if isinstance(style, LayerStyle) and adapters.is_wrapper(module_names.get(name)):
                name = modules.join(name, adapters.BASE)
            if matched.setdefault(name, style) != style and plan is not None:
                raise ValueError(f"plan key {key!r} gives {name} a second style")
    if not matched:
        raise ValueError(
            f"{'the plan is empty' if plan is not None else type(model).__name__ + ' has no plan of its own'}; "
            "pass one such as {'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"
        )
    by_module: dict[str, Style] = {}
    by_parameter: dict[str, LayerStyle] = {}
    first_names = {id(module): name for name, module in model.named_modules()}
    for name, style in matched.items():
        if name in module_names:
            if by_module.setdefault(first_names[id(module_names[name])], style) != style:
                raise ValueError(f"{name} is a module that the plan gives another style under another name")
        elif isinstance(style, LayerStyle):
            by_parameter[name] = style
        elif type(style) is not Style:
            raise ValueError(f"{name} is a parameter, but {type(style).__name__} is a style for modules")
    return by_module, by_parameter


def _style_tied_layers(model: nn.Module, by_module: dict[str, Style]) -> None:
    """A layer that shares its weight with a split one is split the same way, and keeps its whole output."""
    for slots in modules.slots_by_parameter(model):
        layers = {_parent(slot.fqn): slot.module for slot in slots if slot.attribute == "weight"}
        styled = [(style, layers[name]) for name in layers if isinstance(style := by_module.get(name), LayerStyle)]
        for name, module in layers.items():
            if styled and name not in by_module and _is_layer(module):
                dim = styled[0][0].weight_dim(styled[0][1])
                whole = (Colwise(output_layouts=Replicate()), Rowwise(input_layouts=Replicate()))
                by_module[name] = next(style for style in whole if style.weight_dim(module) == dim)


def _block_splitters(
    model: nn.Module, by_module: dict[str, Style], splitter: Splitter, shapes: Sequence[Shapes]
) -> dict[str, Splitter]:
    """For each module whose layers pass split activations to one another: a splitter, if it needs its own."""
    blocks: dict[str, list[tuple[str, LayerStyle]]] = defaultdict(list)
    for name, style in by_module.items():
        if (
            name
            and isinstance(style, LayerStyle)
            and _is_split_between(style)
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
            with _blaming(block, None):
                heads = head_splitter(model.get_submodule(block), splitter.world_size, widths[True], widths[False][0])
            splitters.update({block: heads} if heads else {})
    return splitters


def _is_split_between(style: Style) -> bool:
    """Whether the split side of this layer meets its siblings, and is not gathered at once."""
    if not isinstance(style, LayerStyle):
        return True
    return (style.output_dim if style.splits_outputs else style.input_dim) is not None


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


def _is_layer(module: nn.Module | None) -> bool:
    return module is not None and (modules.is_linear(module) or isinstance(module, nn.Embedding))


def _block(name: str) -> str:
    """The module that a layer belongs to, past any wrappers around the layer itself."""
    parent, _, last = name.rpartition(".")
    return _block(parent) if last in (adapters.BASE, *torch_private.WRAPPED_MODULE_NAMES) else parent


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


@contextlib.contextmanager
def _blaming(name: str, style: Style | None) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        what = f"cannot apply {type(style).__name__} to" if style else "plan entry for"
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what} {name or 'the model'}: {error}") from None
