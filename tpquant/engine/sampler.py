"""Picks each request's next token from its own logits and its own random number.

Probabilities become integers, whose sums have no order, so that nothing depends on the other rows.
"""

import math

import torch
from torch import Tensor

from tpquant.comm.collectives import all_sum
from tpquant.comm.group import Group
from tpquant.engine.requests import Request, Sampling
from tpquant.kernels import invariant as kernels

_CERTAINTY = 2.0**40  # this times the size of any vocabulary fits int64
_FIRST_CANDIDATES = 64


def extend(requests: list[Request], logits: Tensor, sampling: Sampling, groups: list[Group]) -> None:
    """Appends a token to each request. Every rank gets its first rank's, so that they cannot drift apart."""
    temperature = float(sampling.temperature or 1)
    if sampling.temperature:
        draws = torch.tensor([[request.random.random()] for request in requests], dtype=torch.float64, device="cpu")
        tokens = _sampled(kernels.softmax(logits, temperature, False), draws.to(logits.device), sampling)
    else:
        tokens = logits.argmax(-1, keepdim=True)
    chosen = torch.cat([tokens.double(), kernels.softmax(logits, temperature, True).gather(-1, tokens)], -1)
    for group in groups:
        chosen = all_sum(torch.zeros_like(chosen) if group.rank else chosen, group)
    for request, (token, logprob) in zip(requests, chosen.tolist()):
        if not math.isfinite(logprob):
            remedy = "float16 may overflow; try bfloat16" if logits.dtype == torch.float16 else "check its weights"
            raise ValueError(f"the model's logits hold NaN or infinity: {remedy}")
        request.append(int(token), logprob, sampling)


def _sampled(probabilities: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    weights = probabilities.nan_to_num_(0).mul_(_CERTAINTY).long()
    if not sampling.top_k and sampling.top_p == 1:
        return _drawn(weights, draws)
    weights, tokens = _most_likely(weights, sampling.top_k, sampling.top_p)
    return tokens.gather(-1, _drawn(weights, draws))


def _drawn(weights: Tensor, draws: Tensor) -> Tensor:
    running = weights.cumsum(-1)
    places = torch.searchsorted(running, (draws * running[:, -1:]).long(), right=True)
    return places.clamp_(max=weights.shape[-1] - 1)


def _most_likely(weights: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Returns the weights in falling order, with zero for those that top-k or top-p cut, and their tokens.

    Of equal ones the first token leads.
    """
    size = weights.shape[-1]
    ranked = weights * size + torch.arange(size - 1, -1, -1, device=weights.device)
    count = min(size, top_k or _FIRST_CANDIDATES)
    while True:  # sorting a whole vocabulary would take longer than a step of the model
        tokens = ranked.topk(count).indices
        leading = weights.gather(-1, tokens)
        running = leading.cumsum(-1)
        wanted = (leading if top_k else weights).sum(-1, keepdim=True).double() * top_p
        if top_k or count == size or bool((running[:, -1:] >= wanted).all()):
            return leading * (running - leading < wanted), tokens
        count = min(size, count * 8)
