"""The steps that deal with what a written plan splits although no trace can confirm it."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from tpquant.nn import modules
from tpquant.parallel.plan.common import gather_warning, gathered, is_plain_layer_style
from tpquant.parallel.plan.trace import branches
from tpquant.parallel.plan.trace.line_tracer import is_user_code
from tpquant.parallel.plan.trace.pairs import caller_of
from tpquant.parallel.plan.values import Plan
from tpquant.parallel.styles.base import site_of
from tpquant.parallel.styles.blocks import SummedGradients
from tpquant.parallel.styles.layers import Colwise, LayerStyle

_COLLECTIVES = ("all_reduce", "all_gather", "all_sum", "all_max", "all_to_all", "reduce_scatter")


def gather_untraced_blocks(plan: Plan) -> Plan:
    """Has the blocks that never ran gather. That is right for any code that does not talk to other ranks itself."""
    request, model = plan.request, plan.request.model
    # With no trace of the example, the check on real weights has the last word.
    is_left_to_check = plan.graph is None and request.example is not None
    if request.world_size == 1 or (is_left_to_check and not any(x.is_meta for x in model.parameters())):
        return plan
    styles, warnings = dict(plan.styles), list(plan.warnings)
    for block, colwise, rowwise in _untraced_blocks(plan):
        inner = dict(model.get_submodule(block).named_modules(prefix=block))
        summed = [name for name in inner if type(styles.get(name)) is SummedGradients]
        is_plain = all(name in summed or is_plain_layer_style(styles[name]) for name in inner if name in styles)
        is_plain = is_plain and not any(modules.is_within(name, block) for name in plan.parameter_styles)
        is_user_block = any(is_user_code(type(module)) for module in inner.values())
        if is_plain and is_user_block and not any(map(_knows_of_ranks, inner.values())):
            warnings.append(gather_warning(f"{block or 'the model'} cannot be traced without example_inputs"))
            styles |= gathered(styles, colwise, rowwise)
            for name in summed:
                del styles[name]
    return dataclasses.replace(plan, styles=styles, warnings=tuple(warnings))


def refuse_uses_of_shards(plan: Plan) -> Plan:
    """Raises if code would see a shard in place of a weight: a layer's own, or any where it is no DTensor."""
    graph, resolved = plan.graph, plan.resolved
    if graph is None or plan.request.finds or plan.request.world_size == 1:
        return plan
    for name, layout in resolved.layouts.items():
        layer = modules.parent_of(name)
        if layer not in graph.feeds or not is_plain_layer_style(resolved.styles.get(layer)):
            continue
        users = graph.tape.measurers.get(name, set())
        if name.endswith("weight") and not layout.is_chunked:
            users = users | ({module for module, _ in graph.tape.readers.get(name, ())} - {layer})
        seeing = (module or "the model" for module in sorted(users) if module == layer or not layout.is_chunked)
        if user := next(seeing, None):
            raise ValueError(
                f"the code of {user} reads {name} or its shape, and would see only this rank's shard. "
                f"Leave {layer} out of the plan, or use in_features and out_features"
            )
    return plan


def _untraced_blocks(plan: Plan) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields each block with the colwise layers in it that never ran, and the nearest rowwise ones."""
    graph = plan.graph
    split = {name: style for name, style in plan.styles.items() if isinstance(style, LayerStyle)}
    names = [name for name, style in split.items() if style.stays_split and not (graph and graph.has_seen(name))]
    rowwise = [name for name in names if not split[name].splits_outputs]
    by_block = defaultdict(list)
    for name in (layer for layer in names if isinstance(split[layer], Colwise) and rowwise):
        block = caller_of(name)
        while not any(modules.is_within(layer, block) for layer in rowwise):
            block = modules.parent_of(block)
        by_block[block].append(name)
    for block, colwise in by_block.items():
        # One beside whole blocks, such as a head, is meant to keep its outputs split.
        if not any(other != block and modules.is_within(other, block) for other in by_block):
            yield block, colwise, [name for name in rowwise if modules.is_within(name, block)]


def _knows_of_ranks(module: nn.Module) -> bool:
    names = (name for code in branches.methods_of(module) for name in code.co_names)
    return site_of(module) is not None or any(word in name for name in names for word in _COLLECTIVES)
