"""The step that gives each split parameter its layout, and refuses a plan that cannot be installed."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import nn
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant._support.origin import package_of
from tpquant.nn import modules
from tpquant.nn.modules import parent_of
from tpquant.nn.shards import mark_of
from tpquant.parallel.plan.common import GATHERED_COLWISE, blaming
from tpquant.parallel.plan.trace.local_run import Way
from tpquant.parallel.plan.values import Cut, Plan, Resolved, Shapes
from tpquant.parallel.state import adapters
from tpquant.parallel.styles.attention import MultiheadAttention, heads_of, is_stock_attention
from tpquant.parallel.styles.base import Style, site_of
from tpquant.parallel.styles.convolutions import Borrowed, Counts, has_fused_kernel
from tpquant.parallel.styles.gathering import GatheredInputs
from tpquant.parallel.styles.heads import HeadSplitter, head_splitter
from tpquant.parallel.styles.layers import ColwiseSharded, LayerStyle
from tpquant.parallel.styles.padded import PaddedColwise, PaddedRowwise
from tpquant.parallel.styles.splitter import ChunkSplitter, GivenSplitter, Splitter
from tpquant.sharding.layout import Layout
from tpquant.tensor.from_torchao import adopted

_EXAMPLE = "{'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"


def lay_out(plan: Plan) -> Plan:
    """Adds `resolved`. Layers with no cut are split by their widths, and by the head counts that their block states."""
    if not plan.styles and not plan.parameter_styles:
        raise ValueError(_why_nothing(plan))
    model, shapes = plan.request.model, plan.request.shapes
    splitter = (ChunkSplitter if plan.request.chunks else Splitter)(plan.request.world_size)
    fitted = {name: layout for cut in plan.cuts for name, layout in cut.layers.items()}
    unfitted = {name: style for name, style in plan.styles.items() if name not in fitted}
    splitters = _block_splitters(model, unfitted, splitter, shapes)
    attention = {name: heads for name, heads in splitters.items() if isinstance(heads, HeadSplitter)}
    for name, style in plan.styles.items():
        if isinstance(style, MultiheadAttention) and is_stock_attention(module := plan.modules[name]):
            splitters[name] = heads_of(module, splitter.world_size)
    parameter_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    styles, layouts, plain, presharded = dict(plan.styles), dict[str, Layout](), set[str](), set[str]()
    for name, style in plan.styles.items():
        module = plan.modules[name] if name in plan.modules else model.get_submodule(name)  # under a second name
        chosen = splitters.get(_block(name), splitter)
        with blaming(name, style):
            if site_of(module) is not None:
                raise ValueError("it is already sharded; a plan can be applied only once")
            if isinstance(style, ColwiseSharded):
                chosen = _given(model, name, style, shapes, splitter)
            elif isinstance(style, LayerStyle) and not style.stays_split and not _is_out_proj(model, name):
                chosen = splitter
            if name in fitted and isinstance(style, LayerStyle):
                by_attribute = style.layouts_for(module, fitted[name])
            else:
                by_attribute = style.layouts(module, chosen)
            if unknown := [key for key in by_attribute if modules.join(name, key) not in parameter_names]:
                raise ValueError(f"layouts names {min(unknown)!r}, which is not a parameter of {type(module).__name__}")
        found = {modules.join(name, key): layout for key, layout in by_attribute.items()}
        if adapters.is_wrapper(wrapper := plan.modules[parent_of(name)]) and name:
            adapters.check(parent_of(name), wrapper, style, found.get(modules.join(name, "weight")))
        layouts |= found
        presharded.update(found if isinstance(style, ColwiseSharded) else ())
        plain.update(found if getattr(style, "local", False) else ())
    for name, style in plan.parameter_styles.items():
        with blaming(name, style):
            layouts[name] = style.parameter_layout(model.get_parameter(name), splitters.get(parent_of(name), splitter))
        plain.update([name] if style.local else ())
        styles.setdefault(parent_of(name), Style())
    resolved = Resolved(
        styles, layouts, frozenset(plain), frozenset(presharded), attention=attention, compress=plan.request.compress
    )
    resolved = _with_what_is_between(resolved, plan.cuts)
    resolved = _with_convolutions(resolved, plan, splitter)
    _check_layouts(plan, resolved)
    if plan.request.world_size > 1:
        split = {model.get_submodule(parent_of(name)) for name in resolved.layouts}
        adapters.check_adapted_parameters(model, split.__contains__)
    return dataclasses.replace(plan, resolved=resolved)


def _why_nothing(plan: Plan) -> str:
    model = type(plan.request.model).__name__
    if plan.request.finds:
        return (
            f"found nothing to split in this {model} ({plan.obstacle}); "
            f"pass example_inputs, or a plan such as {_EXAMPLE}"
        )
    what = f"{model} has no plan of its own" if plan.request.spec is None else "the plan is empty"
    return f'{what}; pass "auto", or one such as {_EXAMPLE}'


def _with_what_is_between(resolved: Resolved, cuts: Sequence[Cut]) -> Resolved:
    """Adds what the code between each pair's layers needs."""
    styles, layouts, summed = dict(resolved.styles), dict(resolved.layouts), set[str]()
    attention, arguments = dict(resolved.attention), dict(resolved.arguments)
    for cut in cuts:
        if cut.way is Way.LOCAL:
            layouts |= cut.parameters
            arguments |= {cut.block: cut.arguments} if cut.arguments else {}
            attention |= dict.fromkeys(cut.modules_between, cut.heads) if cut.heads else {}
        for name in cut.layers if cut.way is Way.PADDED else ():
            style = styles[name]
            assert isinstance(style, LayerStyle)
            padded = PaddedColwise if style.splits_outputs else PaddedRowwise
            styles[name] = padded(input_layouts=style.input_layouts, output_layouts=style.output_layouts)
        for name in cut.parameters_between:
            summed.update([] if name in layouts else [name])
            styles.setdefault(parent_of(name), Style())
    return dataclasses.replace(
        resolved, styles=styles, layouts=layouts, summed=frozenset(summed), attention=attention, arguments=arguments
    )


def _with_convolutions(resolved: Resolved, plan: Plan, splitter: Splitter) -> Resolved:
    """Adds what else a pair needs that has a convolution between its layers."""
    styles, layouts = dict(resolved.styles), dict(resolved.layouts)
    counts, borrowed = dict[str, Counts](), dict[str, Borrowed]()
    for cut in plan.cuts:
        counts |= {name: {**counts.get(name, {}), **values} for name, values in cut.counts.items()}
        if cut.borrowed or cut.buffers:
            children = (name.removeprefix(cut.block).lstrip(".") for name in cut.borrowed)
            known = borrowed.get(cut.block, Borrowed((), {}, has_fused_kernel(plan.modules[cut.block])))
            everyone = tuple(dict.fromkeys([*known.children, *children]))
            borrowed[cut.block] = known._replace(children=everyone, buffers={**known.buffers, **cut.buffers})
            styles.setdefault(cut.block, Style())
        if cut.gatherer:
            *_, (last, inputs) = cut.layers.items()
            styles[cut.gatherer] = GatheredInputs(inputs)
            style = styles[last]
            assert isinstance(style, LayerStyle)
            if style.output_dim is None:  # its input is whole by now, and a gather is less to send than a sum
                styles[last] = dataclasses.replace(GATHERED_COLWISE, use_local_output=style.use_local_output)
                by_attribute = styles[last].layouts(plan.modules[last], splitter)
                layouts |= {modules.join(last, key): layout for key, layout in by_attribute.items()}
    return dataclasses.replace(resolved, styles=styles, layouts=layouts, counts=counts, borrowed=borrowed)


def _is_out_proj(model: nn.Module, name: str) -> bool:
    return bool(name) and is_stock_attention(model.get_submodule(parent_of(name)))


def _block_splitters(
    model: nn.Module, by_module: Mapping[str, Style], splitter: Splitter, shapes: Sequence[Shapes]
) -> dict[str, Splitter]:
    """Returns a splitter for each module that needs a special one, since its layers pass split activations on."""
    blocks: dict[str, list[tuple[str, LayerStyle]]] = defaultdict(list)
    for name, style in by_module.items():
        if (
            name
            and isinstance(style, LayerStyle)
            and style.stays_split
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
    sizes = [held[weight][dim] for held in shapes] or [model.get_parameter(weight).shape[dim]] * splitter.world_size
    return GivenSplitter(sizes)


def _check_layouts(plan: Plan, resolved: Resolved) -> None:
    complete = set[Layout]()  # most layers are alike
    for slots in plan.slots:
        first, *others = sorted(slots, key=lambda slot: slot.fqn not in resolved.layouts)
        if (layout := resolved.layouts.get(first.fqn)) is None:
            continue
        parameter = first.get()
        if isinstance(parameter, DTensor) or mark_of(first):
            raise ValueError(f"{first.fqn} is already sharded; apply one plan, and apply it before fully_shard")
        if first.fqn not in resolved.presharded and parameter.shape[layout.dim] != layout.size:
            raise ValueError(f"{first.fqn} has shape {list(parameter.shape)}, which does not fit {layout}")
        _refuse_gradient_hooks(first)
        adopted(parameter, first.fqn)  # raises for a tensor of torchao's that has no equivalent
        if layout not in complete:
            layout.sources()  # raises if some element is on no rank
            complete.add(layout)
        for other in others:
            if resolved.layouts.get(other.fqn) != layout:
                raise ValueError(
                    f"{first.fqn} and {other.fqn} are one tied tensor, but the plan splits them differently"
                )


def _refuse_gradient_hooks(split: modules.Slot) -> None:
    """Raises for a hook on a split module's parameters. Sharding replaces them, and the hook expects a whole tensor."""
    for attribute, parameter in torch_private.own_parameters(split.module).items():
        if parameter is not None and {*map(package_of, torch_private.gradient_hooks(parameter))} - {"tpquant"}:
            name = modules.join(parent_of(split.fqn), attribute)
            raise ValueError(f"{name} has a gradient hook, which sharding would drop; register it after sharding")


def _block(name: str) -> str:
    """Returns the module that a layer belongs to, past any wrappers around the layer itself."""
    parent, _, last = name.rpartition(".")
    return _block(parent) if last in (adapters.BASE, *torch_private.WRAPPED_MODULE_NAMES) else parent
