"""Changes a request's logits before its token is chosen: biases, penalties, and tokens that it must not get."""

import collections
import math

import torch
from torch import Tensor

from tpquant.engine.requests import Request
from tpquant.engine.sampling import token_ids


class NoTokenLeft(ValueError):
    """A request's own settings rule out every token."""


def adjusted(requests: list[Request], logits: Tensor, is_first_rank: bool) -> tuple[Tensor, dict[int, Exception]]:
    """Returns the logits to choose from, and by row the error of each request that can have no token."""
    rows = [row for row, request in enumerate(requests) if _is_adjusted(request)]
    errors: dict[int, Exception] = {}
    if rows:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
    for row in rows:
        request = requests[row]
        _penalize(logits[row], request)
        if is_first_rank and request.sampling.allowed_tokens:
            try:
                _restrict(logits[row], request.sampling.allowed_tokens(request.new_tokens))
            except Exception as error:  # a user's function, which fails its own request only
                errors[row] = error
        if logits[row].max() == -math.inf:
            errors.setdefault(row, NoTokenLeft("logit_bias, min_tokens and allowed_tokens leave no token to choose"))
    return logits, errors


def _is_adjusted(request: Request) -> bool:
    sampling = request.sampling
    is_penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    is_early = len(request.logprobs) < sampling.min_tokens
    return bool(is_penalized or is_early or sampling.logit_bias or sampling.allowed_tokens)


def _penalize(logits: Tensor, request: Request) -> None:
    sampling = request.sampling
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(request.tokens)), device=logits.device)
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and request.logprobs:
        counts = collections.Counter(request.new_tokens)
        costs = [sampling.presence_penalty + count * sampling.frequency_penalty for count in counts.values()]
        logits[list(counts)] -= logits.new_tensor(costs)
    if len(request.logprobs) < sampling.min_tokens:
        logits[list(sampling.stop_token_ids)] = -math.inf


def _restrict(logits: Tensor, allowed: Tensor | list[int]) -> None:
    """Takes token ids, or a mask that may stop short of a padded vocabulary."""
    is_barred = torch.ones_like(logits, dtype=torch.bool)
    given = torch.as_tensor(allowed if hasattr(allowed, "dtype") else list(allowed))
    if given.dtype == torch.bool:
        if given.ndim != 1 or len(given) > len(logits):
            raise ValueError(f"allowed_tokens gave a mask of shape {list(given.shape)}, for {len(logits)} tokens")
        is_barred[: len(given)] = ~given
    else:
        is_barred[token_ids("the result of allowed_tokens", given, len(logits))] = False
    logits.masked_fill_(is_barred, -math.inf)
