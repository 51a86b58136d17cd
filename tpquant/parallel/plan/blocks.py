"""Finds a plan's blocks: modules whose inputs and outputs are whole on every rank, and can be checked alone."""

from collections import defaultdict
from typing import Any

from torch import nn

from tpquant.nn import modules
from tpquant.parallel.plan.values import Plan
from tpquant.parallel.styles.attention import MultiheadAttention
from tpquant.parallel.styles.base import Style, site_of
from tpquant.parallel.styles.blocks import Gather, SequenceParallel
from tpquant.parallel.styles.experts import WholeExperts
from tpquant.parallel.styles.layers import LayerStyle, Rowwise


def distinct(model: nn.Module, plan: Plan) -> list[list[str]]:
    """Returns the names of the blocks of each kind. A plan that does not fall into blocks has one: the model."""
    styles = plan.resolved.styles
    blocks: dict[str, Any] = {name: None for name, style in styles.items() if is_closed(style)}
    # An embedding's ids have no features to be split along.
    tables = (name for name in styles if isinstance(model.get_submodule(name), nn.Embedding))
    blocks |= {name: None for name in tables if styles[name] == Rowwise()}
    for cut in plan.cuts:
        blocks[cut.block] = cut.kind, blocks.get(cut.block)
    fitted = {name for cut in plan.cuts for name in (*cut.layers, *map(modules.parent_of, cut.other_sources))}
    is_loose = any(name not in fitted and _outermost(name, blocks) is None for name in styles)
    if is_loose or split_token_dim(plan) is not None:
        return [[""]]
    kinds = defaultdict(list)
    for name, flow in blocks.items():
        if _outermost(name, blocks) in (None, name):
            kinds[flow, _described(model, name, plan)].append(name)
    order = {name: place for place, (name, _) in enumerate(model.named_modules(remove_duplicate=False))}
    return [sorted(names, key=order.__getitem__) for names in kinds.values()]


def is_closed(style: Style | None) -> bool:
    if isinstance(style, LayerStyle):
        return style.input_dim is None and style.output_dim is None and not style.local
    return isinstance(style, Gather | WholeExperts | MultiheadAttention)


def split_token_dim(plan: Plan) -> int | None:
    styles = plan.resolved.styles.values()
    dims = [style.sequence_dim for style in styles if isinstance(style, SequenceParallel)]
    dims += [dim for style in styles for dim in _outer_dims(style) if dim not in (None, -1)]
    return next(iter(dims), None)


def scatters(layer: nn.Module) -> bool:
    site = site_of(layer)
    return site is not None and getattr(site.style, "output_dim", None) not in (None, -1)


def _outer_dims(style: Any) -> list[int | None]:
    return [getattr(style, "input_dim", None), getattr(style, "output_dim", None), *getattr(style, "input_dims", ())]


def _outermost(name: str, blocks: dict[str, Any]) -> str | None:
    parts = name.split(".")
    return next((outer for count in range(len(parts) + 1) if (outer := ".".join(parts[:count])) in blocks), None)


def _described(model: nn.Module, name: str, plan: Plan) -> str:
    block, styles = model.get_submodule(name), plan.resolved.styles
    parts = [(inner, type(module), styles.get(modules.join(name, inner))) for inner, module in block.named_modules()]
    return repr([parts, [(type(x), x.shape, x.dtype, x.requires_grad) for x in block.parameters()]])
