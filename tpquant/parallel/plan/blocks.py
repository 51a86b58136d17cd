"""Finds a plan's blocks: modules whose inputs and outputs are whole on every rank, and can be checked alone."""

from collections import defaultdict
from typing import Any

from torch import nn

from tpquant.nn import modules
from tpquant.parallel.plan.pipeline import Planned
from tpquant.parallel.styles.attention import MultiheadAttention
from tpquant.parallel.styles.base import Style, site_of
from tpquant.parallel.styles.blocks import Gather, SequenceParallel
from tpquant.parallel.styles.experts import WholeExperts
from tpquant.parallel.styles.layers import LayerStyle, Rowwise


def distinct(model: nn.Module, planned: Planned) -> list[list[str]]:
    """The names of the blocks of each kind. If the plan does not fall into blocks, the model is the only one."""
    styles = planned.resolved.styles
    blocks: dict[str, Any] = {name: None for name, style in styles.items() if is_closed(style)}
    # An embedding's ids have no features to be split along.
    tables = (name for name in styles if isinstance(model.get_submodule(name), nn.Embedding))
    blocks |= {name: None for name in tables if styles[name] == Rowwise()}
    for cut in planned.fit.cuts:
        blocks[cut.pair.block] = id(cut.pair.shape), blocks.get(cut.pair.block)
    fitted = {name for cut in planned.fit.cuts for name in (*cut.layers, *map(modules.parent_of, cut.pair.others))}
    is_loose = any(name not in fitted and _outermost(name, blocks) is None for name in styles)
    if is_loose or split_token_dim(planned) is not None:
        return [[""]]
    kinds = defaultdict(list)
    for name, flow in blocks.items():
        if _outermost(name, blocks) in (None, name):
            kinds[flow, _described(model, name, planned)].append(name)
    return list(kinds.values())


def is_closed(style: Style | None) -> bool:
    if isinstance(style, LayerStyle):
        return style.input_dim is None and style.output_dim is None and not style.local
    return isinstance(style, Gather | WholeExperts | MultiheadAttention)


def split_token_dim(planned: Planned) -> int | None:
    styles = planned.resolved.styles.values()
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
    return next((own for count in range(len(parts) + 1) if (own := ".".join(parts[:count])) in blocks), None)


def _described(model: nn.Module, name: str, planned: Planned) -> str:
    block, styles = model.get_submodule(name), planned.resolved.styles
    parts = [(inner, type(own), styles.get(modules.join(name, inner))) for inner, own in block.named_modules()]
    return repr([parts, [(type(own), own.shape, own.dtype, own.requires_grad) for own in block.parameters()]])
