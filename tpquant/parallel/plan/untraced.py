"""Deals with what a written plan splits although no trace can confirm it."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from tpquant.nn import modules
from tpquant.parallel.plan.fit import gather_between, is_plain_layer_style, warn_of_gather
from tpquant.parallel.plan.lay_out import Resolved
from tpquant.parallel.plan.match import Matched
from tpquant.parallel.plan.trace import branches
from tpquant.parallel.plan.trace.coverage import is_user_code
from tpquant.parallel.plan.trace.graph import Graph, has_computed_weights
from tpquant.parallel.plan.trace.pairs import caller_of
from tpquant.parallel.styles.attention import MultiheadAttention
from tpquant.parallel.styles.base import site_of
from tpquant.parallel.styles.blocks import SummedGradients
from tpquant.parallel.styles.layers import Colwise, LayerStyle

_COLLECTIVES = ("all_reduce", "all_gather", "all_sum", "all_max", "all_to_all", "reduce_scatter")


def gather_untraced_blocks(model: nn.Module, matched: Matched, graph: Graph | None) -> None:
    """Gathering is right whatever runs between the layers, unless that code talks to the other ranks itself."""
    for block, colwise, rowwise in _untraced_blocks(matched, graph):
        inner = dict(model.get_submodule(block).named_modules(prefix=block))
        styles = {name: matched.modules[name] for name in inner if name in matched.modules}
        summed = [name for name, style in styles.items() if type(style) is SummedGradients]
        is_plain = all(name in summed or is_plain_layer_style(style) for name, style in styles.items())
        is_plain = is_plain and not any(modules.is_within(name, block) for name in matched.parameters)
        is_user_block = any(is_user_code(type(own)) for own in inner.values())
        if is_plain and is_user_block and not any(map(_knows_of_ranks, inner.values())):
            warn_of_gather(f"{block or 'the model'} cannot be traced without example_inputs")
            gather_between(matched, colwise, rowwise)
            for name in summed:
                del matched.modules[name]


def refuse_computed_weights(model: nn.Module, matched: Matched) -> None:
    for name, style in matched.modules.items():
        if isinstance(style, LayerStyle | MultiheadAttention) and has_computed_weights(model.get_submodule(name)):
            raise ValueError(
                f"{name or 'the model'} computes its weight or bias from other parameters, as under weight_norm, "
                "spectral_norm, prune or parametrize, so it cannot be split. "
                "Leave it out of the plan, or remove that first"
            )


def refuse_uses_of_shards(graph: Graph, resolved: Resolved) -> None:
    """A layer's own code sees its shard. So does all other code, where a DTensor cannot describe that."""
    for name, layout in resolved.layouts.items():
        layer = modules.parent_of(name)
        if layer not in graph.feeds or not is_plain_layer_style(resolved.styles.get(layer)):
            continue
        users = graph.tape.measurers.get(name, set())
        if name.endswith("weight") and not layout.is_chunked:
            users = users | ({module for module, _ in graph.tape.readers.get(name, ())} - {layer})
        if user := next((own or "the model" for own in sorted(users) if own == layer or not layout.is_chunked), None):
            raise ValueError(
                f"the code of {user} reads {name} or its shape, and would see only this rank's shard. "
                f"Leave {layer} out of the plan, or use in_features and out_features"
            )


def _untraced_blocks(matched: Matched, graph: Graph | None) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each colwise layer that never ran goes with the nearest rowwise ones."""
    split = {name: style for name, style in matched.modules.items() if isinstance(style, LayerStyle)}
    names = [name for name, style in split.items() if style.meets_others and not (graph and graph.has_seen(name))]
    rowwise = [name for name in names if not split[name].splits_outputs]
    by_block = defaultdict(list)
    for name in (own for own in names if isinstance(split[own], Colwise) and rowwise):
        block = caller_of(name)
        while not any(modules.is_within(own, block) for own in rowwise):
            block = modules.parent_of(block)
        by_block[block].append(name)
    for block, colwise in by_block.items():
        # One beside whole blocks, such as a head, is meant to keep its outputs split.
        if not any(other != block and modules.is_within(other, block) for other in by_block):
            yield block, colwise, [name for name in rowwise if modules.is_within(name, block)]


def _knows_of_ranks(module: nn.Module) -> bool:
    names = (name for code in branches.methods_of(module) for name in code.co_names)
    return site_of(module) is not None or any(word in name for name in names for word in _COLLECTIVES)
