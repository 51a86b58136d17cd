"""The HTTP routes, and the life of one request."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from tpquant.engine.penalties import NoTokenLeft
from tpquant.engine.results import Update
from tpquant.server import protocol
from tpquant.server.chat import Chat
from tpquant.server.completions import Completions
from tpquant.server.driver import Driver, Job
from tpquant.server.endpoint import Endpoint, Served
from tpquant.server.errors import ApiError, for_the_client
from tpquant.server.metrics import Metrics
from tpquant.server.replies import Delta

_STALLED_SECONDS = 60  # for a body to arrive, or a piece of a reply to leave. The request holds its places meanwhile.
_PIECE_BYTES = 1 << 16
_THREADS = 4  # for tokenizing, grammars and large replies
News = asyncio.Queue[tuple[Any, Any]]  # what a `Job` is told


def build(served: Served, driver: Driver, metrics: Metrics, loads_weights: bool) -> FastAPI:
    app = FastAPI(
        openapi_url=None, redirect_slashes=False, telemetry={"tracing": False, "metrics": False, "logs": False}
    )
    service, started = _Service(served, driver, metrics), int(time.time())

    def model() -> dict[str, Any]:
        fields = {"id": served.name, "object": "model", "created": started, "owned_by": "tpquant"}
        return (
            fields
            | {"max_model_len": served.context, "system_fingerprint": driver.weights.fingerprint}
            | served.details
        )

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return JSONResponse(ApiError(error.detail, status=error.status_code).body, error.status_code, error.headers)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def measurements() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        served.check_name(name)
        return JSONResponse(model())

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return service.handling(request, lambda body, grow: service.generate(Completions, body, grow))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return service.handling(request, lambda body, grow: service.generate(Chat, body, grow))

    @app.post("/v1/weights")
    async def weights(request: Request) -> Response:
        if not loads_weights:
            raise ApiError("loading weights is off; start the server with --weights-dir", status=403)
        return service.handling(request, lambda body, grow: service.load_weights(body))

    return app


Grow = Callable[[int], None]  # takes this many more places in the queue
Work = Callable[[bytes, Grow], contextlib.AbstractAsyncContextManager[Response]]


class _Handling(Response):
    """Runs a function in place of sending a body, so that all of a request's work ends with its response."""

    def __init__(self, run: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._run(scope, receive, send)


class _Service:
    def __init__(self, served: Served, driver: Driver, metrics: Metrics) -> None:
        self._served, self._driver, self._metrics = served, driver, metrics
        self._places, self._threads = 0, ThreadPoolExecutor(_THREADS)

    def _in_a_thread(self, function: Callable[[], Any]) -> Awaitable[Any]:
        """A hang-up drops work that has not begun. Work that has, still takes up its thread."""
        return asyncio.wrap_future(self._threads.submit(function))

    def handling(self, request: Request, work: Work) -> Response:
        """Returns a response that does the work, and drops it as soon as the client hangs up."""

        async def run(scope: Scope, receive: Receive, send: Send) -> None:
            async def answer() -> None:
                async with work(body, grow) as response:
                    await response(
                        scope, asyncio.Queue().get, functools.partial(_in_pieces, send)
                    )  # the hang-up is watched for here

            with self._in_the_queue() as grow:
                body = await _body_of(request)
                tasks = asyncio.ensure_future(answer()), asyncio.ensure_future(receive())
                try:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await tasks[0]

        return _Handling(run)

    @contextlib.contextmanager
    def _in_the_queue(self) -> Iterator[Grow]:
        taken, most = 0, self._served.most_sequences

        def grow(count: int) -> None:
            nonlocal taken
            if self._places + count > most:
                raise ApiError(f"the server's queue of {most} sequences is full", status=429, code="queue_full")
            self._places, taken = self._places + count, taken + count

        try:
            grow(1)
            yield grow
        finally:
            self._places -= taken

    @contextlib.contextmanager
    def _submitted(self, **fields: Any) -> Iterator[tuple[Job, News]]:
        """The driver never waits for a client: a reply's updates pile up here, as far as its `max_tokens`."""
        loop, news = asyncio.get_running_loop(), News()

        def report(index: int | None, what: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(news.put_nowait, (index, what))

        self._driver.submit(job := Job(report, **fields))
        try:
            yield job, news
        finally:
            self._driver.cancel(job)

    @contextlib.asynccontextmanager
    async def load_weights(self, body: bytes) -> AsyncIterator[Response]:
        with self._submitted(weights=protocol.parse(protocol.WeightsRequest, body).path) as (job, news):
            if error := (await news.get())[1]:
                raise error
            yield JSONResponse({"system_fingerprint": job.fingerprint})

    @contextlib.asynccontextmanager
    async def generate(
        self, kind: Callable[[bytes, Served], Endpoint], body: bytes, grow: Grow
    ) -> AsyncIterator[Response]:
        endpoint = await self._in_a_thread(lambda: kind(body, self._served))
        grow(len(endpoint.sequences) - 1)
        with self._submitted(sequences=endpoint.sequences) as (job, news):
            async with contextlib.aclosing(self._deltas(endpoint, job, news)) as deltas:
                if endpoint.request.stream:
                    events, headers = _events(endpoint, job, deltas), {"Cache-Control": "no-cache"}
                    yield StreamingResponse(events, headers=headers, media_type="text/event-stream")
                    return
                sums = {index: Delta(is_first=True) for index in range(len(endpoint.replies))}
                async for index, delta in deltas:
                    sums[index].extend(delta)
                yield await self._in_a_thread(lambda: JSONResponse(endpoint.response(sums, job.fingerprint, True)))

    async def _deltas(self, endpoint: Endpoint, job: Job, news: News) -> Any:
        """Yields each choice's index with what is new in it, until all have ended."""
        metrics, start, unfinished = self._metrics, time.monotonic(), len(endpoint.replies)
        try:
            while unfinished:
                index, update = await news.get()
                if not isinstance(update, Update):
                    raise update
                if (reply := endpoint.replies[index]).finish_reason:  # by a stop string, which the driver hears of late
                    continue
                if update.error:
                    metrics.finished.labels("error").inc()
                    unfinished -= 1
                    is_the_callers = isinstance(update.error, ApiError | NoTokenLeft)
                    raise ApiError(str(update.error), status=400 if is_the_callers else 500)
                delta = reply.take(update)
                metrics.generated_tokens.inc(len(delta.tokens))
                if delta.is_first:
                    metrics.first_token.observe(time.monotonic() - start)
                    metrics.prompt_tokens.inc(len(reply.prompt.ids))
                    metrics.cached_tokens.inc(reply.cached_tokens)
                if delta.finish_reason:
                    metrics.duration.observe(time.monotonic() - start)
                    metrics.finished.labels(delta.finish_reason).inc()
                    unfinished -= 1
                    self._driver.cancel(job, index)
                yield index, delta
        finally:
            metrics.finished.labels("aborted").inc(unfinished)


async def _events(endpoint: Endpoint, job: Job, deltas: Any) -> AsyncIterator[str]:
    def event(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    options = endpoint.request.stream_options
    try:
        async for index, delta in deltas:
            yield event(endpoint.response({index: delta}, job.fingerprint, options.continuous_usage_stats))
        if options.include_usage:
            yield event(endpoint.response({}, job.fingerprint, has_usage=True))
    except Exception as error:  # the status has gone out
        yield event(for_the_client(error).body)
    yield "data: [DONE]\n\n"


async def _in_pieces(send: Send, message: Message) -> None:
    """Sends a body at the client's pace, and gives up on a client that has stopped reading."""
    if not (body := message.get("body")):
        return await send(message)
    for start in range(0, len(body), _PIECE_BYTES):
        has_more = start + _PIECE_BYTES < len(body) or message.get("more_body", False)
        piece = {**message, "body": body[start : start + _PIECE_BYTES], "more_body": has_more}
        with anyio.move_on_after(_STALLED_SECONDS) as waiting:
            await send(piece)
        if waiting.cancelled_caught:
            raise ClientDisconnect


async def _body_of(request: Request) -> bytes:
    too_large = ApiError(f"the body is larger than {protocol.MOST_BODY_BYTES} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > protocol.MOST_BODY_BYTES:
        raise too_large

    async def read() -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > protocol.MOST_BODY_BYTES:
                raise too_large
        return bytes(body)

    try:
        return await asyncio.wait_for(read(), _STALLED_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(f"the body did not arrive within {_STALLED_SECONDS} s", status=408) from None
