"""Puts a server together on a loaded model, and runs it on every rank."""

import contextlib
import copy
import gc
import hashlib
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import uvicorn
from transformers.cli.serving.utils import get_response_template

from tpquant.checkpoint.io.hub import Repository
from tpquant.comm.group import Group, exchange
from tpquant.engine import limits
from tpquant.engine.generator import Generator
from tpquant.formats.elements import dtype_name
from tpquant.invariant.apply import has_exact_preset
from tpquant.kernels.cpu import native
from tpquant.server import address, app
from tpquant.server.driver import Driver
from tpquant.server.endpoint import Served
from tpquant.server.guard import Guard
from tpquant.server.metrics import Metrics
from tpquant.server.prompts import Encoder
from tpquant.server.text import Vocabulary
from tpquant.server.weights import Weights

_LONGEST_CONTEXT = 1 << 20  # for a model that states none
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that none is closed as it is being reused


class Options(NamedTuple):
    name: str
    api_key: str | None
    max_batch: int
    max_queue: int
    cache_tokens: int | None
    weights_dir: Path | None


def serve(
    model: Any,
    tokenizer: Any,
    source: Repository,
    draft: Any,
    kv_dtype: torch.dtype | None,
    group: Group,
    listener: socket.socket | None,
    options: Options,
    on_ready: Callable[[Served, str], None],
) -> None:
    """Serves until SIGTERM. The first rank has the listener, and calls `on_ready` with the fingerprint."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"serving needs a tokenizer of the tokenizers library, and {source} has {type(tokenizer)}")
    size = limits.vocabulary(model)
    ends = sorted({*limits.stop_tokens(model), tokenizer.eos_token_id} & {*range(size)})
    template, metrics = get_response_template(tokenizer, model.config), Metrics()
    with contextlib.closing(Generator(model, options.max_batch, options.cache_tokens, draft, kv_dtype)) as generator:
        context = generator._start_serving(_LONGEST_CONTEXT)
        words = hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest()
        settings: list[Any] = [words, tokenizer.special_tokens_map, tokenizer.chat_template, template, ends, kv_dtype]
        if not (is_exact := has_exact_preset(model)):
            threads = exchange((torch.get_num_threads(), native.instruction_set()), group)
            settings += [threads, options.max_batch, options.cache_tokens, type(draft)]
        driver = Driver(generator, Weights(model, group, source, options.weights_dir, settings), group, metrics)
        signal.signal(signal.SIGTERM, lambda *_: driver.drain())
        if listener is None:
            return driver.run(on_drain=lambda: None)
        details = {"exact": is_exact, "dtype": dtype_name(model.dtype), "kv_dtype": dtype_name(kv_dtype or model.dtype)}
        vocabulary, encoder = Vocabulary(copy.deepcopy(tokenizer), size, ends), Encoder(tokenizer, context)
        served = Served(options.name, context, options.max_queue, encoder, vocabulary, template, details)
        routes = app.build(served, driver, metrics, options.weights_dir is not None)
        is_on_loopback = address.is_loopback(listener.getsockname()[0])
        routes.add_middleware(Guard, api_key=options.api_key, is_on_loopback=is_on_loopback, metrics=metrics)
        gc.freeze()  # or each full collection would walk all that has been imported, while every stream waits
        _run_beside(driver, routes, listener, lambda: on_ready(served, driver.weights.fingerprint))


def _run_beside(driver: Driver, routes: Any, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Runs uvicorn in a thread, and the driver in this one."""
    config = uvicorn.Config(
        routes, ws="none", lifespan="off", log_level="error", access_log=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS
    )
    server, failures = uvicorn.Server(config), []

    def run() -> None:
        try:
            server.run([listener])
        except BaseException as error:
            failures.append(error)
        driver.end()

    def stop() -> None:
        server.should_exit = True

    (thread := threading.Thread(target=run, name="http", daemon=True)).start()
    on_ready()
    try:
        driver.run(on_drain=stop)
    finally:
        stop()
        thread.join(1)  # for any errors to go out
    if failures:
        raise RuntimeError(f"the HTTP server failed: {failures[0]!r}")
