"""What every request passes first: who may call, and what is said of a failure."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tpquant.server.address import is_loopback
from tpquant.server.errors import ApiError, for_the_client
from tpquant.server.metrics import Metrics

_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([^:]+))(?::[0-9]+)?")


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, is_on_loopback: bool, metrics: Metrics) -> None:
        self._app, self._api_key, self._is_on_loopback, self._metrics = app, api_key, is_on_loopback, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def counting(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._check(Headers(scope=scope), scope["path"])
            await self._app(scope, receive, counting)
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = for_the_client(raised)
            if not has_started:
                headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
                await JSONResponse(error.body, error.status, headers)(scope, receive, counting)

    def _check(self, headers: Headers, path: str) -> None:
        # A browser names the page in Origin. A page that has rebound its own name to loopback shows in Host.
        if "origin" in headers:
            raise ApiError("this server takes no requests from web pages", status=403, code="origin_not_allowed")
        host = _HOST.fullmatch(headers.get("host", "").lower())
        if self._is_on_loopback and not (host and is_loopback(host[1] or host[2])):
            raise ApiError("the Host header must be localhost or a loopback address", None, 403, "host_not_allowed")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._api_key is not None and path != "/health":
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if not is_right or scheme.lower() != "bearer":
                raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
