"""From what a user asks for to what will be done: reads a plan or finds one, and fits it to the model's code."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from tpquant.nn import modules
from tpquant.nn.arguments import Arguments
from tpquant.parallel.plan import match, untraced
from tpquant.parallel.plan.find import Finder
from tpquant.parallel.plan.fit import Fit, Fitter
from tpquant.parallel.plan.lay_out import Resolved, Shapes, resolve
from tpquant.parallel.plan.match import Matched, Plan
from tpquant.parallel.plan.model_plan import own_plan
from tpquant.parallel.plan.trace.coverage import is_user_code
from tpquant.parallel.plan.trace.graph import Graph
from tpquant.parallel.plan.trace.tape import Untraceable
from tpquant.parallel.state import adapters
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.blocks import PrepareInput, SequenceParallel
from tpquant.parallel.styles.experts import DispatchedExperts, SplitExperts, WholeExperts
from tpquant.parallel.styles.layers import Colwise
from tpquant.parallel.styles.splitter import Splitter
from tpquant.parallel.styles.stock import PrepareAny

AUTO = "auto"
_EXAMPLE = "{'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"


class Planned(NamedTuple):
    matched: Matched  # as a plan would say it
    fit: Fit
    resolved: Resolved


def work_out(
    model: nn.Module,
    plan: Plan | None,
    world_size: int,
    shapes: Sequence[Shapes] = (),
    example: Arguments | None = None,
    expert_parallel: bool = False,
) -> Planned:
    """It changes nothing and needs no ranks."""
    if plan is None and (added := list(adapters.pending(model))):
        for name, wrapper, site in added:
            adapters.check(name, wrapper, site.style, site.layouts["weight"])
        return Planned(Matched(), Fit(), Resolved())
    is_written = plan is not None and not isinstance(plan, str)
    matched = match.match(model, _entries(model, plan), is_own=not is_written)
    # What transformers declares is often incomplete, and nobody chose to leave the rest whole.
    finds = plan == AUTO or (plan is None and modules.is_transformers_model(model))
    is_from_scratch = not any(isinstance(style, Colwise) and style.meets_others for style in matched.modules.values())
    _style_experts(model, matched, expert_parallel, splits_all=not is_written)
    if not finds:
        untraced.refuse_computed_weights(model, matched)
    needs_trace = not is_from_scratch or any(
        modules.is_linear(own) and is_user_code(type(own)) for own in model.modules()
    )
    graph, obstacle = None, "none of its layers ran"
    try:
        graph = Graph(model, example, covers_all=not finds) if finds or needs_trace else None
    except Untraceable as error:
        obstacle = str(error)

    fit = Fit()
    if graph is not None:
        finder = Finder(graph, matched)
        if finds:
            finder.drop_what_cannot_be_split()
        fit = _fitted(graph, finder if finds else None, matched, world_size, is_written, example is not None)
        if finds and is_from_scratch:
            finder.add_embeddings()
    # With no trace of the example, the check on real weights has the last word.
    if world_size > 1 and (graph is not None or example is None or any(own.is_meta for own in model.parameters())):
        untraced.gather_untraced_blocks(model, matched, graph)
    if not matched.modules and not matched.parameters:
        raise ValueError(_why_nothing(model, plan, finds, obstacle))
    match.style_attention_outputs(model, matched)
    match.style_tied_layers(model, matched)
    resolved = resolve(model, matched, Splitter(world_size), shapes, fit)
    if graph is not None and not finds and world_size > 1:
        untraced.refuse_uses_of_shards(graph, resolved)
    return Planned(matched, fit, resolved)


def _fitted(
    graph: Graph, finder: Finder | None, matched: Matched, world_size: int, is_written: bool, is_checked: bool
) -> Fit:
    with torch.device("cpu"):
        if finder:
            finder.add_pairs()
        fit = Fitter(graph, matched, world_size, repairs=not is_written, refuses=is_checked).fit()
        if finder:
            finder.add_single_layers()
    return fit


def _entries(model: nn.Module, plan: Plan | None) -> Mapping[str, object]:
    if plan is None:
        return own_plan(model)
    if isinstance(plan, ParallelStyle):  # as `parallelize_module` takes one for the module itself
        return {"": plan}
    if isinstance(plan, Mapping) or plan == AUTO:
        return plan if isinstance(plan, Mapping) else {}
    given = repr(plan) if isinstance(plan, str) else type(plan).__name__
    raise TypeError(f'a plan is a dict from names to styles, or "auto"; got {given}')


def _style_experts(model: nn.Module, matched: Matched, expert_parallel: bool, splits_all: bool) -> None:
    stacks = [name for name, module in model.named_modules() if modules.is_experts(module)]
    if expert_parallel and not stacks:
        raise ValueError(
            f"expert_parallel needs transformers' stacked experts, and this {type(model).__name__} has none"
        )
    # With nothing else split, the ranks have no reason to hold the same tokens.
    is_alone = not splits_all and all(
        any(modules.is_within(name, stack) for stack in stacks) for name in (*matched.modules, *matched.parameters)
    )
    for name in stacks if expert_parallel or splits_all else ():
        style: Style = SplitExperts()
        if expert_parallel and isinstance(matched.modules.get(name), WholeExperts):
            continue
        if expert_parallel:
            style = DispatchedExperts() if is_alone or _sees_own_tokens(name, matched) else WholeExperts()
        for inner, _ in model.get_submodule(name).named_modules(prefix=name):
            matched.forget(inner)
        matched.modules[name] = style


def _sees_own_tokens(name: str, matched: Matched) -> bool:
    """Under sequence parallelism, unless a block around this module gathers them."""
    around = (style for own, style in matched.modules.items() if modules.is_within(name, own))
    is_gathered = any(isinstance(style, PrepareInput | PrepareAny) for style in around)
    return not is_gathered and any(isinstance(style, SequenceParallel) for style in matched.modules.values())


def _why_nothing(model: nn.Module, plan: Plan | None, was_searched: bool, obstacle: str) -> str:
    if was_searched:
        return (
            f"found nothing to split in this {type(model).__name__} ({obstacle}); "
            f"pass example_inputs, or a plan such as {_EXAMPLE}"
        )
    what = f"{type(model).__name__} has no plan of its own" if plan is None else "the plan is empty"
    return f'{what}; pass "auto", or one such as {_EXAMPLE}'
