"""`tpquant generate`"""

import contextlib
import functools
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from torch.distributed.device_mesh import DeviceMesh

from tpquant.checkpoint.load import load
from tpquant.cli import common
from tpquant.comm.group import exchange, group_of
from tpquant.launch import launcher
from tpquant.launch.devices import Device
from tpquant.tensor.quantized import stored_bytes


@dataclass(frozen=True)
class Request:
    folder: Path
    quant: str | None
    dtype: common.Dtype
    prompt: str
    max_new_tokens: int
    compile: bool
    compress: bool
    stream: bool


def generate(
    model: common.Model,
    quant: common.Quant = None,
    tp: Annotated[int | None, typer.Option(min=1, help="Ranks to start.", show_default="1, or torchrun's")] = None,
    prompt: Annotated[str, typer.Option(help="Sent as a chat message if the model has a chat template.")] = (
        "Why is the sky blue?"
    ),
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 64,
    dtype: common.DtypeOption = common.Dtype.float32,
    device: common.DeviceOption = Device.auto,
    threads: common.Threads = None,
    compile: Annotated[
        bool, typer.Option("--compile", help="Compile the decode step: slow to start, then fast.")
    ] = False,
    compress: Annotated[bool, typer.Option("--compress", help="Send sums as int8, for slow links.")] = False,
    as_json: common.Json = False,
    revision: common.Revision = None,
) -> None:
    """Answer a prompt with greedy decoding, and report the speed and the memory of each rank."""
    common.check_preset(quant)
    folder = common.fetch(model, revision)
    request = Request(
        folder, common.preset_for(folder, quant), dtype, prompt, max_new_tokens, compile, compress, not as_json
    )
    report = launcher.run(functools.partial(_answer, request), tp, threads, device)
    if report is None:
        return
    if as_json:
        print(json.dumps(report))
        return
    speeds = [(stage, report[f"{stage}_tokens_per_s"]) for stage in ("prefill", "decode")]
    print("\n" + ", ".join(f"{stage} {speed:.1f} tokens/s" for stage, speed in speeds if speed))
    for rank, held in enumerate(report["bytes_per_rank"]):
        print(f"rank {rank} holds {held:,} bytes of weights ({common.megabytes(held)})")


def _answer(request: Request, mesh: DeviceMesh) -> dict[str, Any]:
    tokenizer = common.load_tokenizer(request.folder)
    from tpquant.engine.decoder import Decoder

    prompt = _encode(tokenizer, common.as_typed(request.prompt))
    model = load(request.folder, mesh, request.quant, request.dtype.torch, compress=request.compress)
    limit = getattr(model.config, "max_position_embeddings", None) or float("inf")
    if len(prompt) >= limit:
        raise ValueError(f"the prompt has {len(prompt)} tokens, but this model's context is {limit}")
    with contextlib.closing(Decoder(model, int(min(limit, len(prompt) + request.max_new_tokens)))) as decoder:
        return _decode(request, mesh, decoder, tokenizer, prompt)


def _decode(request: Request, mesh: DeviceMesh, decoder: Any, tokenizer: Any, prompt: list[int]) -> dict[str, Any]:
    transformers, model, first_rank = common.quiet_transformers(), decoder.model, mesh.get_local_rank() == 0
    if request.compile:
        with common.console(stderr=True).status("Compiling") if first_rank else contextlib.nullcontext():
            decoder.compile()
    held = exchange(sum(map(stored_bytes, model.parameters())), group_of(mesh))  # also lines the ranks up
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True) if request.stream and first_rank else None

    tokens: list[int] = []
    times = [time.perf_counter()]
    while not tokens or (tokens[-1] not in stops and len(prompt) + len(tokens) < decoder.capacity):
        logits = decoder.step(tokens[-1]) if tokens else decoder.prefill(prompt)
        best = logits.argmax()
        common.check_logits(logits[best], request.dtype)  # argmax picks a NaN if there is one
        tokens.append(int(best))
        times.append(time.perf_counter())
        if streamer:
            streamer.put(best[None])
    if streamer:
        streamer.end()
    return {
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "token_ids": tokens,
        "prefill_tokens_per_s": len(prompt) / (times[1] - times[0]),
        "decode_tokens_per_s": (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
        "bytes_per_rank": held,
    }


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    if not (tokens := tokenizer(prompt)["input_ids"]):
        raise ValueError("the prompt is empty")
    return tokens
