"""The step that keeps the float layers of an otherwise exact model from adding floats across the ranks."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.invariant.apply import has_exact_preset
from tpquant.linear import linear
from tpquant.nn import modules
from tpquant.nn.dispatch import linear_fn_of
from tpquant.parallel.plan.common import GATHERED_COLWISE
from tpquant.parallel.plan.values import Plan
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.experts import SplitExperts, WholeExperts
from tpquant.parallel.styles.gathering import GatheringRowwise, gathering
from tpquant.parallel.styles.layers import LayerStyle, Rowwise
from tpquant.parallel.styles.padded import PaddedRowwise
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import Layout


def avoid_float_sums(plan: Plan) -> Plan:
    """Splits float rowwise layers by their outputs, and gives each rank whole float experts.

    A model with no exact layer may be quantized later, and one with an inexact layer has nothing to gain.
    """
    model, resolved, splitter = plan.request.model, plan.resolved, Splitter(plan.request.world_size)
    if splitter.world_size == 1 or not has_exact_preset(model):
        return plan
    styles, layouts, changed = dict(resolved.styles), dict(resolved.layouts), set[str]()
    for name, style in resolved.styles.items():
        module = model.get_submodule(name)
        if not _is_float_layer(module):
            continue
        if isinstance(style, Rowwise) and type(style) in (Rowwise, PaddedRowwise) and not style.local:
            styles[name] = gathering(style, layouts[modules.join(name, "weight")])
            by_attribute = GATHERED_COLWISE.layouts(module, splitter)
        elif type(style) in (SplitExperts, WholeExperts):
            styles[name] = WholeExperts(keeps_order=True)
            by_attribute = styles[name].layouts(module, splitter)
        else:
            continue
        layouts |= {modules.join(name, key): layout for key, layout in by_attribute.items()}
        changed.add(name)
    while holders := next(_split_differently(plan, layouts), None):
        _keep_whole(holders, min(changed.intersection(holders), default=holders[0]), styles, layouts)
    return dataclasses.replace(plan, resolved=dataclasses.replace(resolved, styles=styles, layouts=layouts))


def _is_float_layer(module: nn.Module) -> bool:
    """Whether it is a linear layer or a stack of experts, with neither a quantized weight nor a training recipe."""
    if not (modules.is_linear(module) or modules.is_experts(module)):
        return False
    kinds = {type(torch_private.stored_local(x)) for x in module.parameters(recurse=False)}
    return kinds <= {Tensor, nn.Parameter} and linear_fn_of(module) is linear


def _split_differently(plan: Plan, layouts: dict[str, Layout]) -> Iterator[list[str]]:
    """Yields the modules that share a parameter, where they no longer agree on its layout."""
    for slots in plan.slots:
        if len(slots) > 1 and len({layouts.get(slot.fqn) for slot in slots}) > 1:
            yield [modules.parent_of(slot.fqn) for slot in slots]


def _keep_whole(holders: list[str], layer: str, styles: dict[str, Style], layouts: dict[str, Layout]) -> None:
    for name in holders:
        style = styles.get(name)
        if isinstance(style, LayerStyle) and style.output_dim is None and style.input_dim is None:
            del styles[name]
        elif style is not None and not isinstance(style, GatheringRowwise):
            raise ValueError(
                f"{layer} is a float layer among exact ones, so it cannot be split by its inputs, but it shares a "
                f"parameter with {name}. Leave both out of the plan"
            )
        for attribute in ("weight", "bias"):
            layouts.pop(modules.join(name, attribute), None)
