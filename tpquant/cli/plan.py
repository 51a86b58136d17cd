"""`tpquant plan`"""

import itertools
import json
from functools import partial
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

from tpquant.checkpoint import adapter_base
from tpquant.checkpoint.exact import floats_error
from tpquant.checkpoint.hf import file_choice, skeleton
from tpquant.checkpoint.hf.checkpoint import Checkpoint, open_checkpoint
from tpquant.checkpoint.hf.matching import build_model, match_shapes
from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.load import WeightLoader, match_with_adapter
from tpquant.cli import common
from tpquant.cli.sharding import ExpertParallel, PlanOption, sharding_of
from tpquant.comm.transport import Transfer
from tpquant.nn.modules import kind_of
from tpquant.parallel.plan.cost import refuse_absurd_sizes
from tpquant.parallel.plan.match import as_spec
from tpquant.parallel.plan.pipeline import make_plan
from tpquant.parallel.plan.values import Request


def plan(
    model: common.Model,
    quant: common.Quant = None,
    tp: Annotated[int, typer.Option(min=1, help="The number of ranks.")] = 2,
    dtype: common.DtypeOption = common.Dtype.float32,
    as_json: common.Json = False,
    tokens: Annotated[int, typer.Option(min=1, help="Also show the traffic of a pass over this many tokens.")] = 1024,
    revision: common.Revision = None,
    plan: PlanOption = None,
    expert_parallel: ExpertParallel = False,
    exact: common.Exact = False,
    subfolder: common.Subfolder = "",
) -> None:
    """Show the plan, and what each rank would hold and send. Only the config and any adapter are downloaded.

    A quantized checkpoint's formats are in its weights' files. So give their folder, or --exact, which downloads them.
    Without them, --quant must name a format to plan for.
    """
    common.check_preset(quant, exact)
    sharding = sharding_of(plan, expert_parallel)
    empty = _empty_model(common.find(model, revision, subfolder), quant, dtype.torch, exact)
    made = make_plan(Request(empty, sharding.plan, tp, expert_parallel=expert_parallel, token_counts=(1, tokens)))
    spec, costs = as_spec(made), made.costs
    assert costs is not None
    # Layers that differ only in their index are listed once.
    layouts = {(kind_of(name), layout): None for name, layout in made.resolved.layouts.items()}
    report: dict[str, Any] = {
        "plan": spec,
        "bytes_per_rank": costs.bytes_per_rank,
        "imbalance": max(costs.bytes_per_rank) * tp / sum(costs.bytes_per_rank) - 1,
        "collectives_per_token": len(costs.transfers[1]),
        "bytes_sent_per_token": sum(sent.nbytes for sent in costs.transfers[1]),
        "passes": [_traffic(count, transfers, tp) for count, transfers in costs.transfers.items()],
        "parameters": [{"name": name, **layout._asdict()} for name, layout in layouts],
    }
    if as_json:
        print(json.dumps(report))
        return
    print(f"The plan, which --plan takes in a file and `parallelize` as a dict:\n{json.dumps(spec, indent=2)}")
    weights = Table("Parameter", "Split", "Ranks hold", box=box.SIMPLE_HEAD)
    for name, layout in layouts:
        weights.add_row(name, f"{layout.size} on dim {layout.dim}", _holdings(layout.ranges))
    ranks = Table("Ranks", "Weights", "Bytes", box=box.SIMPLE_HEAD)
    for held, first, last in _runs(costs.bytes_per_rank):
        ranks.add_row(_span(first, last), common.megabytes(held), f"{held:,}")
    common.console().print(weights, ranks)
    print(f"Imbalance: the fullest rank holds {report['imbalance']:.1%} more than the mean.")
    for traffic in report["passes"]:
        what = "per token" if traffic["tokens"] == 1 else f"for {traffic['tokens']:,} tokens at once"
        print(f"Traffic {what}: {traffic['collectives']} collectives, {traffic['wire_bytes']:,} bytes from a rank.")


def _empty_model(repository: Repository, quant: str | None, dtype: torch.dtype, exact: bool) -> Any:
    """Returns the model on the meta device, with each weight in the format that it would be loaded in."""
    base, is_quantized = file_choice.base_of(repository), common.is_quantized(repository)
    record = common.adapter_record(repository) if quant is None else {}
    if is_quantized and (exact or (not base.hub_id and any(base.folder.glob("*.safetensors")))):
        match = match_with_adapter(open_checkpoint(repository), partial(build_model, dtype=dtype), record, exact)
    elif is_quantized and quant is None:
        raise ValueError(
            f"{base} is quantized, and its config does not tell each weight's format. Give a folder that has its "
            "weights, or pass --quant to see what it would take in a preset"
        )
    elif exact and quant == "none":
        raise floats_error(repository)
    else:
        config, model_class = common.parse_config(base)
        empty = skeleton.build(model_class, config, {}, dtype).model
        refuse_absurd_sizes(empty)
        no_weights = Checkpoint(base, {}, {}, {}, file_choice.adapter_files(repository), None)
        match = adapter_base.add_adapter(match_shapes(no_weights, empty), record)
    loader = WeightLoader(match)
    loader.quantize_as_trained(record, exact)
    loader.quantize_as_read(common.preset_for(repository, quant, exact))
    loader.mark_stored_weights()
    return match.model


def _traffic(tokens: int, transfers: list[Transfer], ranks: int) -> dict[str, int]:
    wire_bytes = round(sum(sent.wire_bytes(ranks) for sent in transfers))
    return {"tokens": tokens, "collectives": len(transfers), "wire_bytes": wire_bytes}


def _holdings(ranges: Any) -> str:
    if len(ranges) <= 4:
        return "  ".join(f"{rank}: " + "+".join(f"{a}..{b}" for a, b in held) for rank, held in enumerate(ranges))
    sizes = ["+".join(str(stop - start) for start, stop in held) for held in ranges]
    return ", ".join(f"{_span(first, last)}: {size} wide" for size, first, last in _runs(sizes))


def _runs(values: list[Any]) -> list[tuple[Any, int, int]]:
    """Returns each run of equal values, with its first and last index."""
    runs = [(value, list(run)) for value, run in itertools.groupby(range(len(values)), values.__getitem__)]
    return [(value, run[0], run[-1]) for value, run in runs]


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
