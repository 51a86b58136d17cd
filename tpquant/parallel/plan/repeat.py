"""The step that gives each layer that was not traced the styles and cuts of its template."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TypeVar

from tpquant.parallel.plan.trace.repeats import Repeats
from tpquant.parallel.plan.values import Cut, Plan

T = TypeVar("T")


def repeat(plan: Plan) -> Plan:
    """Copies what `find_pairs` and `fit` made of each template to its repeats."""
    if plan.graph is None or not plan.repeats:
        return plan
    repeats = plan.graph.repeats
    cuts, doubts = list(plan.cuts), dict(plan.doubts)
    for cut in plan.cuts:
        cuts += [_moved(cut, repeats, layer) for layer in repeats.layers_like(cut.block)]
    for name, reason in plan.doubts.items():
        for layer in repeats.layers_like(name):
            template = rf"(?<![\w.]){re.escape(plan.repeats[layer])}(?=\.)"
            doubts[repeats.moved(name, layer)] = re.sub(template, layer, reason)
    styles, parameter_styles = _repeated(plan.styles, repeats), _repeated(plan.parameter_styles, repeats)
    return dataclasses.replace(plan, styles=styles, parameter_styles=parameter_styles, cuts=tuple(cuts), doubts=doubts)


def _repeated(styles: Mapping[str, T], repeats: Repeats) -> dict[str, T]:
    """Returns the styles with those in each repeat replaced by its template's, which may have lost some."""
    kept = {name: style for name, style in styles.items() if repeats.traced_name(name) in styles}
    return kept | {
        repeats.moved(name, layer): style for name, style in styles.items() for layer in repeats.layers_like(name)
    }


def _moved(cut: Cut, repeats: Repeats, layer: str) -> Cut:
    def moved(name: str) -> str:
        return repeats.moved(name, layer)

    return cut._replace(
        block=moved(cut.block),
        layers={moved(name): layout for name, layout in cut.layers.items()},
        parameters={moved(name): layout for name, layout in cut.parameters.items()},
        modules_between=tuple(map(moved, cut.modules_between)),
        parameters_between=tuple(map(moved, cut.parameters_between)),
        other_sources=tuple(map(moved, cut.other_sources)),
        counts={moved(name): counts for name, counts in cut.counts.items()},
        borrowed=tuple(map(moved, cut.borrowed)),
        gatherer=cut.gatherer and moved(cut.gatherer),
    )
