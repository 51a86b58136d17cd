"""What a `Generator` returns."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from tpquant.engine.requests import Request


@dataclasses.dataclass(frozen=True)
class Update:
    """What one step gave a request.

    Attributes:
        token_ids: Its new tokens: one, or with a draft several. A stop token is the last of all.
        logprobs: Theirs, as float32 on the CPU.
        finish_reason: None while it goes on, and then "stop", "length" or "error".
        top_logprobs: If asked for, the likeliest tokens at each new position, with theirs, in falling order.
        prompt_logprobs, prompt_top_logprobs: If asked for, the same for the prompt from its second token on. They
            come with the first update.
        cached_tokens: How many of the prompt's tokens were found in the prefix cache.
        error: Why it failed.
    """

    request_id: int
    token_ids: list[int]
    logprobs: Tensor
    finish_reason: str | None
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: Tensor | None
    prompt_top_logprobs: list[dict[int, float]] | None
    cached_tokens: int
    error: Exception | None


class _Essentials(NamedTuple):
    token_ids: list[int]
    logprobs: Tensor
    finish_reason: str


class Completion(_Essentials):
    """All that was generated for one prompt, with the attributes of an `Update`. It unpacks as the first three."""

    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: Tensor | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None


def update_of(request: Request, reported: int) -> Update:
    """Returns what a request has beyond its first `reported` new tokens."""
    has_tops, has_prompt = request.sampling.top_logprobs, request.sampling.prompt_logprobs and not reported
    return Update(
        request.id,
        request.tokens[request.prompt_length + reported :],
        _floats(request.logprobs[reported:]),
        request.finish_reason,
        request.top_logprobs[reported:] if has_tops else None,
        _floats(request.prompt_logprobs) if has_prompt else None,
        request.prompt_top_logprobs if has_prompt and has_tops else None,
        request.reused or 0,
        request.error,
    )


def completion_of(request: Request) -> Completion:
    whole = update_of(request, 0)
    assert whole.finish_reason is not None
    completion = Completion(whole.token_ids, whole.logprobs, whole.finish_reason)
    completion.top_logprobs, completion.prompt_logprobs = whole.top_logprobs, whole.prompt_logprobs
    completion.prompt_top_logprobs = whole.prompt_top_logprobs
    return completion


def _floats(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")
