"""`tpquant verify`"""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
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
from tpquant.cli.variations import DECODED, VARIATIONS
from tpquant.engine import limits
from tpquant.formats.configs import PRESETS, Int4Config, Int8Config
from tpquant.invariant.apply import has_exact_preset, install, mode_for
from tpquant.invariant.kv_dtype import set_kv_dtype
from tpquant.launch import launcher, torchrun
from tpquant.launch.devices import Device, choose
from tpquant.nn import modules
from tpquant.parallel.hooks.generation import gather_logits_
from tpquant.parallel.state.state_dict import full_state_dict
from tpquant.parallel.styles import Colwise, activations
from tpquant.parallel.styles.base import site_of
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.training.convert import quantize_for_training_

_TEXT = (
    "The river left the mountains as a narrow, noisy stream. By the time it reached the plain it had gathered "
    "a dozen others, and it moved so slowly that the farmers could not always tell which way it ran. Every "
    "spring it rose over the low fields, and every summer it left them richer than before."
)
Comparison = dict[str, Any]
_AGAINST = ("unsharded", "float", *VARIATIONS, "trainer")


class Run(NamedTuple):
    """The results at one world size.

    They are arrays, since the launcher must not start torch's threads before it forks again.
    """

    logits: np.ndarray
    outputs: dict[str, np.ndarray]  # of each layer, in the order they ran
    weights: dict[str, str]  # a digest of each
    is_exact: bool
    variations: Mapping[str, Comparison] = {}  # the same tokens in another batch or phase, against `logits`
    trainer_logits: np.ndarray | None = None  # of the float model, once it has the preset's recipe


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
    kv_dtype: common.KVDtypeOption = None,
) -> None:
    """Check a model's bits across ranks, batch, phase, Generator and trainer. Exits 1 on a broken promise."""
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
    observe = functools.partial(_observe, repository, prompt, dtype, kv_dtype, preset, exact, sharding)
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
    variations = dict(run.variations)
    if floats.trainer_logits is not None:
        variations["trainer"] = _compare(run.logits, floats.trainer_logits)
    varying = [name for name, result in variations.items() if not result["equal_bits"]]
    broken = None
    if changed:
        broken = f"sharding changed {changed[0]}"
    elif unsharded.is_exact and not same["equal_bits"]:
        broken = "an exact preset gave different logits"
    elif unsharded.is_exact and varying:
        broken = f"an invariant model's logits depend on the {_spelled(varying[0])}"
    # Float sums in another order may cost about as much as rounding does, and no more.
    elif not same["kl"] <= max(2 * _compare(unsharded.logits, floats.logits)["kl"], 0.01):
        broken = "sharding changed the answer more than quantizing did"
    compared = dict.fromkeys(_AGAINST) | {"unsharded": same, "float": against_floats, **variations}
    return {**compared, "first_divergence": diverged, "broken": broken}


def _compare(logits: np.ndarray, expected: np.ndarray) -> Comparison:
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
        for against in filter(row.get, _AGAINST):
            equal, error, kl, agreement = row[against].values()
            table.add_row(
                str(row["tp"]),
                _spelled(against),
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
    wanted_kv_dtype: common.KVDtype | None,
    quant: str | None,
    exact: bool,
    sharding: Sharding,
    variant: str,
    mesh: DeviceMesh,
) -> Run:
    tokens = common.load_tokenizer(repository)(common.as_typed(text), return_tensors="pt").input_ids
    if tokens.shape[1] <= DECODED:
        raise ValueError(f"the prompt needs more than {DECODED} tokens")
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
    kv_dtype = common.kv_dtype_for(model, dtype, wanted_kv_dtype)
    if variant != "float":
        install(model, mode_for(model))
        set_kv_dtype(model, kv_dtype)
    outputs: dict[str, np.ndarray] = {}
    hooks = [
        module.register_forward_hook(functools.partial(_keep_output, outputs, name))
        for name, module in model.named_modules()
        if not any(module.children())
    ]
    logits = model(tokens).logits[0]
    for hook in hooks:
        hook.remove()
    common.check_logits(logits, dtype)
    digests = {name: _digest(value) for name, value in full_state_dict(model).items()}
    run = Run(_array(logits), outputs, digests, has_exact_preset(model))
    if variant == "sharded" and limits.language_model(model):
        return run._replace(variations=_variations(model, tokens, run.logits))
    if variant == "float" and quant is not None and isinstance(PRESETS.get(quant), Int8Config | Int4Config):
        return run._replace(trainer_logits=_as_a_trainer(model, tokens, quant, kv_dtype))
    return run


def _float_model(repository: Repository, dtype: torch.dtype) -> Any:
    """Returns the model in floats. All that is left of a quantized checkpoint's is what its codes stand for."""
    match = matching.build_model(without_activations(open_checkpoint(repository)), dtype)
    model = WeightLoader(matching.add_adapter(match)).fill(torch.device("cpu"))
    for slots in modules.slots_by_parameter(model):
        if isinstance(weight := slots[0].get(), QuantizedTensor):
            modules.replace(slots, nn.Parameter(weight.dequantize()))
    return model


def _variations(model: Any, tokens: Tensor, plain: np.ndarray) -> dict[str, Comparison]:
    results = {name: run(model, tokens) for name, run in VARIATIONS.items()}
    return {name: _compare(_array(result[1]), plain[result[0]]) for name, result in results.items() if result}


@torch.enable_grad()
def _as_a_trainer(model: Any, tokens: Tensor, preset: str, kv_dtype: torch.dtype | None) -> np.ndarray:
    quantize_for_training_(model.requires_grad_(), preset)
    install(model, mode_for(model))
    set_kv_dtype(model, kv_dtype)
    return _array(model(tokens).logits[0])


def _array(logits: Tensor) -> np.ndarray:
    return logits.float().numpy(force=True)


def _keep_output(outputs: dict[str, np.ndarray], name: str, module: nn.Module, inputs: Any, out: Any) -> None:
    site = site_of(module)
    if site and isinstance(site.style, Colwise) and site.style.output_dim == -1:
        out = activations.all_features(site, out, site.layouts["weight"])
    if isinstance(out, Tensor):
        outputs[name] = out.to("cpu", torch.float32, copy=True).numpy()


def _digest(weight: Tensor) -> str:
    values = weight.float().dequantize() if isinstance(weight, QuantizedTensor) else weight.float()
    return hashlib.sha256(values.contiguous().numpy(force=True).data).hexdigest()


def _spelled(name: str) -> str:
    return name.replace("_", " ")
