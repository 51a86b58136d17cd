"""Lists the steps of planning. Each takes a `Plan` and returns a new one."""

import dataclasses
import logging
import warnings

from tpquant._support import heap
from tpquant._support.log import logger
from tpquant.parallel.plan import cost, find, fit, floats, lay_out, match, repeat, tracing, untraced
from tpquant.parallel.plan.trace.local_run import Way
from tpquant.parallel.plan.trace.repeats import LayersDiffer
from tpquant.parallel.plan.values import Plan, Request
from tpquant.parallel.state import adapters


@heap.collector_paused()  # the finalizers that it runs would be traced as the model's code
def _run_steps(request: Request) -> Plan:
    plan = match.match(Plan(request))  # give the modules that the spec names their styles
    plan = tracing.trace(plan)  # follow the data through one layer of each kind
    plan = find.find_pairs(plan)  # add colwise and rowwise layers that feed each other
    plan = fit.fit(plan)  # work out where each pair can be cut, or else gather it
    plan = repeat.repeat(plan)  # give the layers that were not traced their template's styles and cuts
    plan = find.find_single_layers(plan)  # add large layers that have no partner
    plan = untraced.gather_untraced_blocks(plan)
    plan = match.style_dependent_layers(plan)  # such as tied ones
    plan = lay_out.lay_out(plan)  # give each parameter its layout, or refuse the plan
    plan = floats.avoid_float_sums(plan)  # if all other layers are exact
    plan = untraced.refuse_uses_of_shards(plan)
    plan = cost.cost(plan)  # count what each rank would hold and send
    return dataclasses.replace(plan, graph=None)  # which frees the trace


def make_plan(request: Request) -> Plan:
    """Returns the finished plan, and warns of any gather that a written one turned out to need."""
    if request.spec is None and (added := list(adapters.pending(request.model))):
        for name, wrapper, site in added:  # the model is sharded, and only its new adapters are left to do
            adapters.check(name, wrapper, site.style, adapters.split_width(site.style, site.layouts))
        return Plan(request)
    try:
        plan = _run_steps(request)
    except LayersDiffer as difference:
        logger.debug("tracing every layer, because %s", str(difference))
        plan = None
    # Outside the `except`, whose traceback holds the first trace.
    plan = plan or _run_steps(request._replace(traces_every_layer=True))
    for message in dict.fromkeys(plan.warnings):
        warnings.warn(message, stacklevel=1)
    _log(plan)
    return plan


def make_untraced_plan(request: Request) -> Plan:
    """Returns a plan that splits the layers just as the spec says, whatever runs between them."""
    return lay_out.lay_out(match.style_dependent_layers(match.match(Plan(request))))


def _log(plan: Plan) -> None:
    request, ways = plan.request, [cut.way for cut in plan.cuts]
    logger.info(
        "planned %s for %d ranks: %d parameters split, %d pairs on local shares, %d padded",
        type(request.model).__name__,
        request.world_size,
        len(plan.resolved.layouts),
        ways.count(Way.LOCAL),
        ways.count(Way.PADDED),
    )
    for name, style in match.as_spec(plan).items() if logger.isEnabledFor(logging.DEBUG) else ():
        logger.debug("%s: %s", name or "the model", style)
