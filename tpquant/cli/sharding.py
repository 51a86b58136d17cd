"""The options that say how a command shards its model."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tpquant.checkpoint.io.json_files import read_json
from tpquant.parallel.plan.values import AUTO

PlanOption = Annotated[
    str | None,
    typer.Option(
        "--plan", metavar="FILE", help="A plan in JSON, or auto to find one.", show_default="the model's, completed"
    ),
]
ExpertParallel = Annotated[bool, typer.Option("--expert-parallel", help="Give each rank whole experts.")]


class Sharding(NamedTuple):
    """The sharding options, named as `load` names them."""

    plan: dict[str, str] | str | None = None
    expert_parallel: bool = False


def sharding_of(plan: str | None, expert_parallel: bool) -> Sharding:
    return Sharding(plan if plan in (None, AUTO) else _read_plan(Path(str(plan)).expanduser()), expert_parallel)


def _read_plan(path: Path) -> dict[str, str]:
    plan = read_json(path, _without_repeats)
    if isinstance(plan.get("plan"), dict):  # all that `tpquant plan --json` prints
        plan = plan["plan"]
    for name, style in plan.items():
        if not isinstance(style, str):
            raise ValueError(f"{path} must map names to styles, but has {style!r:.60} for {name!r:.80}")
    return plan


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise ValueError(f"it has two different values for {name!r:.80}")
    return fields
