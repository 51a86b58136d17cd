"""`tpquant generate`"""

import contextlib
import functools
import json
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import MofNCompleteColumn, Progress
from torch.distributed.device_mesh import DeviceMesh

from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.load import load
from tpquant.cli import common, models_loop, prompts
from tpquant.cli.sharding import ExpertParallel, PlanOption, Sharding, sharding_of
from tpquant.comm.group import exchange, group_of
from tpquant.engine import limits
from tpquant.engine.agreement import Call
from tpquant.engine.generator import Generator, OnStep
from tpquant.engine.requests import Request
from tpquant.engine.routes import Refused
from tpquant.engine.sampling import Sampling
from tpquant.launch import launcher
from tpquant.launch.devices import Device
from tpquant.tensor.queries import stored_bytes

_QUESTION = "Why is the sky blue?"


@dataclass(frozen=True)
class Job:
    repository: Repository
    quant: str | None
    exact: bool
    dtype: common.Dtype | None
    kv_dtype: common.KVDtype | None
    compress: bool
    sharding: Sharding
    max_batch: int
    call: Call  # whose prompts are still text
    is_from_file: bool
    as_json: bool


def generate(
    model: common.Model,
    quant: common.Quant = None,
    tp: Annotated[int | None, typer.Option(min=1, help="Ranks to start.", show_default="1, or torchrun's")] = None,
    prompt: Annotated[
        str | None,
        typer.Option(help="Sent as a chat message if the model has a chat template.", show_default=_QUESTION),
    ] = None,
    prompts_file: Annotated[
        Path | None, typer.Option("--prompts", metavar="FILE", help="Answer each line of a text or .jsonl file.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 64,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy.", show_default="0, or 1 with --top-k or --top-p")
    ] = None,
    top_k: Annotated[int, typer.Option(min=0, help="Sample among this many of the likeliest tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Then among the fewest that have this share of the probability.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The first prompt's seed. Each later one adds 1.")] = 0,
    max_batch: Annotated[int, typer.Option(min=1, help="How many prompts run at a time.")] = 32,
    dtype: common.DtypeByDevice = None,
    device: common.DeviceOption = Device.auto,
    threads: common.Threads = None,
    compress: Annotated[bool, typer.Option("--compress", help="Send sums as int8, for slow links.")] = False,
    as_json: common.Json = False,
    revision: common.Revision = None,
    plan: PlanOption = None,
    expert_parallel: ExpertParallel = False,
    exact: common.Exact = False,
    subfolder: common.Subfolder = "",
    kv_dtype: common.KVDtypeOption = None,
) -> None:
    """Answer a prompt or a file of them, and report the speed and the memory of each rank."""
    common.check_preset(quant, exact)
    if temperature is None:
        temperature = 1.0 if top_k or top_p != 1 else 0.0
    Sampling(max_new_tokens, temperature, top_k, top_p, ())  # raises before anything is downloaded
    if prompt is not None and prompts_file is not None:
        raise ValueError("pass --prompt or --prompts, not both")
    typed = prompts.Prompt(common.as_typed(_QUESTION if prompt is None else prompt))
    texts = prompts.read(prompts_file) if prompts_file else [typed]
    call = Call(texts, max_new_tokens, temperature, top_k, top_p, range(seed, seed + len(texts)), None)
    sharding, repository = sharding_of(plan, expert_parallel), common.fetch(model, revision, subfolder)
    preset = common.preset_for(repository, quant, exact)
    job = Job(
        repository, preset, exact, dtype, kv_dtype, compress, sharding, max_batch, call, bool(prompts_file), as_json
    )
    report = launcher.run(functools.partial(_answer, job), tp, threads, device)
    if report is None:
        return
    if as_json:
        print(json.dumps(report))
        return
    for answer in report.get("completions", []):
        print(f"> {answer['prompt']}\n{answer['text']}\n")
    speeds = {name: speed for name, speed in report.items() if name.endswith("tokens_per_s") and speed}
    lines = (f"{name.removesuffix('_tokens_per_s')} {speed:.1f} tokens/s" for name, speed in speeds.items())
    print("\n" * (not job.is_from_file) + ", ".join(lines))
    for rank, held in enumerate(report["bytes_per_rank"]):
        print(f"rank {rank} holds {held:,} bytes of weights ({common.megabytes(held)})")


def _answer(job: Job, mesh: DeviceMesh) -> dict[str, Any]:
    tokenizer = common.load_tokenizer(job.repository)
    sharding, dtype = job.sharding._asdict(), common.dtype_on(mesh.device_type, job.dtype)
    model = load(job.repository, mesh, job.quant, dtype.torch, exact=job.exact, compress=job.compress, **sharding)
    encoded = [prompts.encode(tokenizer, text, limits.context_length(model)) for text in job.call.prompts]
    call = job.call._replace(prompts=encoded, max_new_tokens=_new_tokens(job, model, encoded))
    kv_dtype = common.kv_dtype_for(model, dtype, job.kv_dtype)
    with (
        _completer(model, call, job.max_batch, kv_dtype, needs_kv_dtype=job.kv_dtype is not None) as complete,
        _display(job, tokenizer, mesh.get_local_rank() == 0) as show,
    ):
        held = exchange(sum(map(stored_bytes, model.parameters())), group_of(mesh))  # also lines the ranks up
        times = [time.perf_counter()]

        def on_step(requests: list[Request]) -> None:
            times.append(time.perf_counter())
            show(requests)

        requests = complete(call, on_step)
    answers = [
        {
            "text": tokenizer.decode(request.new_tokens, skip_special_tokens=True),
            "token_ids": request.new_tokens,
            "logprobs": request.logprobs,
            "finish_reason": request.finish_reason,
        }
        for request in requests
    ]
    count = sum(len(request.logprobs) for request in requests)
    if job.is_from_file:
        completions = [{"prompt": text, **answer} for text, answer in zip(job.call.prompts, answers)]
        speed = count / (times[-1] - times[0])
        return {"completions": completions, "generated_tokens_per_s": speed, "bytes_per_rank": held}
    return {
        **answers[0],
        "prefill_tokens_per_s": len(encoded[0]) / (times[1] - times[0]),
        "decode_tokens_per_s": (count - 1) / (times[-1] - times[1]) if count > 1 else None,
        "bytes_per_rank": held,
    }


def _new_tokens(job: Job, model: Any, encoded: list[list[int]]) -> int:
    """Returns the most tokens that an answer may have.

    One prompt's answer ends with the context. In a file, that would cut the others' short too.
    """
    wanted, context, lengths = job.call.max_new_tokens, limits.context_length(model), [*map(len, encoded)]
    room = context - max(lengths) if context else wanted
    if room < (wanted if job.is_from_file else 1):
        which = job.call.prompts[lengths.index(max(lengths))].where
        answer = f" and its answer may have {wanted}" * job.is_from_file
        raise ValueError(f"{which} has {max(lengths)} tokens{answer}, but this model's context is {context}")
    return min(wanted, room)


@contextlib.contextmanager
def _completer(
    model: Any, call: Call, max_batch: int, kv_dtype: torch.dtype | None, needs_kv_dtype: bool = False
) -> Iterator[Callable[[Call, OnStep], list[Request]]]:
    """Yields a `Generator`'s way to run the call, once that has checked the model, or else transformers' own loop."""
    longest = max(map(len, call.prompts)) + call.max_new_tokens
    if limits.language_model(model) and longest <= (limits.invariant_length(model) or longest):
        with contextlib.closing(Generator(model, max_batch, kv_dtype=kv_dtype)) as generator:
            try:
                generator._check()
            except Refused as reason:
                warnings.warn(f"using transformers' own loop, whose last bits may vary: {reason}", stacklevel=1)
            else:
                yield generator._complete
                return
    if kv_dtype and needs_kv_dtype:
        raise ValueError("--kv-dtype needs a Generator, but this runs in transformers' own loop. Leave it out")
    yield functools.partial(models_loop.complete, model)


@contextlib.contextmanager
def _display(job: Job, tokenizer: Any, is_first_rank: bool) -> Iterator[OnStep]:
    """Shows a progress bar for a file, and streams the text for one prompt."""
    if job.is_from_file and is_first_rank:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=common.console(stderr=True)) as progress:
            task = progress.add_task("Generating", total=len(job.call.prompts))
            yield lambda requests: progress.advance(task, sum(bool(request.finish_reason) for request in requests))
    elif is_first_rank and not job.as_json:
        streamer = common.quiet_transformers().TextStreamer(tokenizer, skip_special_tokens=True)
        yield lambda requests: streamer.put(torch.tensor(requests[0].tokens[-1:]))
        streamer.end()
    else:
        yield lambda requests: None
