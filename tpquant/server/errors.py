"""Errors in OpenAI's form."""

import traceback
from typing import Any

from tpquant._support.log import logger


class ApiError(Exception):
    """What a client is told. Its message may quote a request, so it is never logged."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def for_the_client(error: Exception) -> ApiError:
    """Logs an error that nobody expected, but not its message, which could hold a prompt."""
    if isinstance(error, ApiError):
        return error
    logger.error("a request raised %s:\n%s", type(error), "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(f"the server failed with {type(error).__name__}", status=500)
