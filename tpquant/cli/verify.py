"""`tpquant verify`"""

import functools
import hashlib
import json
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import typer
from rich import box
from rich.table import Table
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tpquant.checkpoint.exact import without_activations
from tpquant.checkpoint.hf import matching
from tpquant.checkpoint.hf.checkpoint import open_checkpoint
from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.load import WeightLoader, load
from tpquant.cli import common
from tpquant.cli.sharding import ExpertParallel, PlanOption, Sharding, sharding_of
from tpquant.engine import limits
from tpquant.invariant import recognition
from tpquant.invariant.apply import install
from tpquant.launch import launcher, torchrun
from tpquant.launch.devices import Device, choose
from tpquant.nn import modules
from tpquant.parallel.hooks.generation import gather_logits_
from tpquant.parallel.state.state_dict import full_state_dict
from tpquant.parallel.styles import Colwise, activations
from tpquant.parallel.styles.base import site_of
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.tensor.queries import is_exact

_TEXT = (
    "The river left the mountains as a narrow, noisy stream. By the time it reached the plain it had gathered "
    "a dozen others, and it moved so slowly that the farmers could not always tell which way it ran. Every "
    "spring it rose over the low fields, and every summer it left them richer than before."
)
_DECODED = 4  # the last tokens go through the cache one at a time
_PADDING = 3


class Invariance(NamedTuple):
    """A run's logits after `invariant_`."""

    alone: np.ndarray  # in one pass, with no padding
    batch: np.ndarray  # padded, beside another sequence
    phase: np.ndarray  # a prefill, and then a token at a time
    is_promised: bool


class Run(NamedTuple):
    """The results at one world size.

    They are arrays, since the launcher must not start torch's threads before it forks again.
    """

    logits: np.ndarray
    outputs: dict[str, np.ndarray]  # of each layer at prefill, in the order they ran
    weights: dict[str, str]  # a digest of each
    is_exact: bool
    invariance: Invariance | None = None


def verify(
    model: common.Model,
    quant: Annotated[
        str | None,
        typer.Option(metavar="PRESET", help=common.PRESET_NAMES, show_default="the checkpoint's, or int8-exact"),
    ] = None,
    tp: Annotated[str, typer.Option(metavar="N,N,...", help="The world sizes to try.")] = "1,2,3",
    prompt: Annotated[str, typer.Option(help="The text to compare on.", show_default="a short paragraph")] = _TEXT,
    dtype: common.DtypeByDevice = None,
    device: common.DeviceOption = Device.auto,
    threads: common.Threads = None,
    as_json: common.Json = False,
    revision: common.Revision = None,
    plan: PlanOption = None,
    expert_parallel: ExpertParallel = False,
    exact: common.Exact = False,
    subfolder: common.Subfolder = "",
) -> None:
    """Check sharded runs against the unsharded model, in another batch and phase. Exits 1 on a broken promise."""
    common.check_preset(quant, exact)
    if not all(size.strip().isdigit() and int(size) for size in tp.split(",")):
        raise ValueError(f"--tp takes world sizes such as 1,2,3; got {tp!r}")
    given = torchrun.world_size()
    sizes = [given] if given else [int(size) for size in tp.split(",")]
    # Equal bits are promised on one kind of device, so every run gets the kind that the largest can have.
    device = Device(choose(device, torchrun.ranks_here(max(sizes))))
    dtype = common.dtype_on(device.value, dtype)
    sharding, repository = sharding_of(plan, expert_parallel), common.fetch(model, revision, subfolder)
    preset = common.preset_for(repository, quant, exact=True)
    observe = functools.partial(_observe, repository, prompt, dtype, preset, exact, sharding)
    if torchrun.gets_results():
        unsharded, floats = (
            launcher.launch(functools.partial(observe, variant), 1, threads, device) for variant in ("whole", "float")
        )
    rows = []
    for size in sizes:
        if (run := launcher.run(functools.partial(observe, "sharded"), size, threads, device)) is None:
            return
        rows.append({"tp": size, **judge(run, unsharded, floats)})
    if as_json:
        print(json.dumps({"runs": rows}))
    else:
        _show(rows)
    if any(row["broken"] for row in rows):
        raise typer.Exit(1)


def judge(run: Run, unsharded: Run, floats: Run) -> dict[str, Any]:
    same, against_floats = _compare(run.logits, unsharded.logits), _compare(run.logits, floats.logits)
    comparable = (
        name for name, out in run.outputs.items() if out.shape == unsharded.outputs.get(name, np.empty(0)).shape
    )
    diverged = next(
        (name for name in comparable if not np.array_equal(run.outputs[name], unsharded.outputs[name])), None
    )
    changed = [name for name, digest in unsharded.weights.items() if run.weights.get(name) != digest]
    checks = ("batch", "phase")
    invariance = {
        name: run.invariance and _compare(getattr(run.invariance, name), run.invariance.alone) for name in checks
    }
    varying = [name for name, result in invariance.items() if result and not result["equal_bits"]]
    broken = None
    if changed:
        broken = f"sharding changed {changed[0]}"
    elif unsharded.is_exact and not same["equal_bits"]:
        broken = "an exact preset gave different logits"
    elif run.invariance and run.invariance.is_promised and varying:
        broken = f"an invariant model's logits depend on the {varying[0]}"
    # Float sums in another order may cost about as much as rounding does, and no more.
    elif not same["kl"] <= max(2 * _compare(unsharded.logits, floats.logits)["kl"], 0.01):
        broken = "sharding changed the answer more than quantizing did"
    return {"unsharded": same, "float": against_floats, **invariance, "first_divergence": diverged, "broken": broken}


def _compare(logits: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    ours, theirs = (
        x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (logits.astype(float), expected.astype(float))
    )
    return {
        "equal_bits": np.array_equal(logits, expected),
        "largest_error": float(np.abs(logits - expected).max()),
        "kl": float((np.exp(theirs) * (theirs - ours)).sum(-1).mean()),
        "top1_agreement": float((logits.argmax(-1) == expected.argmax(-1)).mean()),
    }


def _show(rows: list[dict[str, Any]]) -> None:
    table = Table("Ranks", "Against", "Equal bits", "Largest error", "KL", "Top-1", box=box.SIMPLE_HEAD)
    for row in rows:
        for against in filter(row.get, ("unsharded", "float", "batch", "phase")):
            equal, error, kl, agreement = row[against].values()
            table.add_row(
                str(row["tp"]),
                against,
                "yes" if equal else "no",
                f"{error:.3g}",
                f"{kl:.3g}",
                f"{agreement:.1%}",
            )
    common.console().print(table)
    for row in rows:
        where = f"; outputs first differ at {row['first_divergence']}" if row["first_divergence"] else ""
        print(f"tp={row['tp']}: {'BROKEN: ' + row['broken'] if row['broken'] else 'promises hold'}{where}")


def _observe(
    repository: Repository,
    text: str,
    dtype: common.Dtype,
    quant: str | None,
    exact: bool,
    sharding: Sharding,
    variant: str,
    mesh: DeviceMesh,
) -> Run:
    tokens = common.load_tokenizer(repository)(common.as_typed(text), return_tensors="pt").input_ids
    if tokens.shape[1] <= _DECODED:
        raise ValueError(f"the prompt needs more than {_DECODED} tokens")
    if variant == "sharded":
        model = load(repository, mesh, quant, dtype.torch, exact=exact, **sharding._asdict())
    elif variant == "whole":
        model = load(repository, None, quant, dtype.torch, exact=exact).to(mesh.device_type)
    else:
        model = _float_model(repository, dtype.torch).to(mesh.device_type)
    if (context := limits.context_length(model)) and tokens.shape[1] > context:
        raise ValueError(f"the prompt has {tokens.shape[1]} tokens, but this model's context is {context}")
    tokens = tokens.to(mesh.device_type)
    gather_logits_(model)
    outputs: dict[str, np.ndarray] = {}
    hooks = [
        module.register_forward_hook(functools.partial(_keep_output, outputs, name))
        for name, module in model.named_modules()
        if not any(module.children())
    ]
    prefill = model(tokens[:, :-_DECODED], use_cache=True)
    for hook in hooks:
        hook.remove()
    logits = _decoded(model, prefill, tokens)
    common.check_logits(logits, dtype)
    state = full_state_dict(model)
    return Run(
        logits.float().numpy(force=True),
        outputs,
        {name: _digest(value) for name, value in state.items()},
        any(map(is_exact, state.values())),
        _invariance(model, tokens) if variant == "sharded" and limits.language_model(model) else None,
    )


def _float_model(repository: Repository, dtype: torch.dtype) -> Any:
    """Returns the model in floats. All that is left of a quantized checkpoint's is what its codes stand for."""
    match = matching.build_model(without_activations(open_checkpoint(repository)), dtype)
    model = WeightLoader(matching.add_adapter(match)).fill(torch.device("cpu"))
    for slots in modules.slots_by_parameter(model):
        if isinstance(weight := slots[0].get(), QuantizedTensor):
            modules.replace(slots, nn.Parameter(weight.dequantize()))
    return model


def _decoded(model: Any, prefill: Any, tokens: Tensor) -> Tensor:
    steps = [prefill]
    for token in tokens[0, -_DECODED:]:
        steps.append(model(token.view(1, 1), cache=steps[-1].cache, use_cache=True))
    return torch.cat([step.logits[0] for step in steps])


def _invariance(model: Any, tokens: Tensor) -> Invariance:
    padded = F.pad(torch.cat([tokens.flip(1), tokens]), (_PADDING, 0))
    mask = F.pad(torch.ones_like(tokens), (_PADDING, 0))
    mask = torch.cat([mask.flip(1), mask])
    install(model)
    alone, batch = model(tokens).logits[0], model(padded, attention_mask=mask).logits[1, _PADDING:]
    phase = _decoded(model, model(tokens[:, :-_DECODED], use_cache=True), tokens)
    is_promised = recognition.is_invariant(model)
    return Invariance._make([*(logits.float().numpy(force=True) for logits in (alone, batch, phase)), is_promised])


def _keep_output(outputs: dict[str, np.ndarray], name: str, module: nn.Module, inputs: Any, out: Any) -> None:
    site = site_of(module)
    if site and isinstance(site.style, Colwise) and site.style.output_dim == -1:
        out = activations.all_features(site, out, site.layouts["weight"])
    if isinstance(out, Tensor):
        outputs[name] = out.to("cpu", torch.float32, copy=True).numpy()


def _digest(weight: Tensor) -> str:
    values = weight.float().dequantize() if isinstance(weight, QuantizedTensor) else weight.float()
    return hashlib.sha256(values.contiguous().numpy(force=True).data).hexdigest()
