"""The step that traces the model, where the plan needs that."""

import dataclasses

from tpquant.nn import modules
from tpquant.parallel.plan.trace.graph import Graph
from tpquant.parallel.plan.trace.line_tracer import is_user_code
from tpquant.parallel.plan.trace.repeats import Repeats, find_repeats
from tpquant.parallel.plan.trace.tape import Untraceable
from tpquant.parallel.plan.values import Plan


def trace(plan: Plan) -> Plan:
    """Adds the graph, or the reason why there is none."""
    request, model = plan.request, plan.request.model
    if not (request.finds or plan.names_pairs or _has_custom_linear(plan)):
        return plan
    styles = {**plan.styles, **plan.parameter_styles}
    repeats = Repeats() if request.traces_every_layer else find_repeats(model, styles)
    try:
        graph = Graph(model, request.example, repeats, covers_all=not request.finds)
    except Untraceable as error:
        return dataclasses.replace(plan, obstacle=str(error))
    return dataclasses.replace(plan, graph=graph, repeats=repeats.templates)


def _has_custom_linear(plan: Plan) -> bool:
    return any(modules.is_linear(module) and is_user_code(type(module)) for module in plan.modules.values())
