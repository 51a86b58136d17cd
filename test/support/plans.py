"""Makes plans without ranks."""

from tpquant.parallel.plan.pipeline import make_plan
from tpquant.parallel.plan.values import Request


def plan_of(model, spec=None, world_size=2, **options):
    return make_plan(Request(model, spec, world_size, **options))


def costs_of(model, world_size, token_counts=(1,), expert_parallel=False):
    return plan_of(model, None, world_size, token_counts=token_counts, expert_parallel=expert_parallel).costs


def described(plan):
    """Returns all that decides how a model is split, as values that can be compared."""
    resolved = plan.resolved
    heads = {name: vars(splitter) for name, splitter in resolved.attention.items()}
    styles = {name: (type(style), vars(style)) for name, style in resolved.styles.items()}
    ways = {tuple(sorted(cut.layers)): (cut.block, cut.way) for cut in plan.cuts}
    return styles, dict(resolved.layouts), resolved.summed, heads, dict(resolved.arguments), ways, dict(plan.doubts)
