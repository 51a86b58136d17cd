"""Picks each request's next tokens from its own logits, settings and random numbers.

Probabilities become integers, whose sums have no order, so that nothing depends on the other rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from tpquant.comm.collectives import all_sum
from tpquant.comm.group import Group
from tpquant.engine import penalties
from tpquant.engine.requests import Request
from tpquant.engine.scheduler import Chunk
from tpquant.kernels import invariant as kernels

_CERTAINTY = 2.0**40  # this times the size of any vocabulary fits int64
_FIRST_CANDIDATES = 64
Key = TypeVar("Key", bound=Hashable)


def take_step(chunks: list[Chunk], logits: Tensor, groups: list[Group]) -> None:
    """Gives the requests what a step's logits hold: their prompts' scores, and new tokens.

    A request goes on to its next row for as long as its draft has guessed the token that it got. So it has the very
    tokens that it would have got one step at a time.
    """
    rows, end = {}, 0
    for request, _, stop, count in chunks:
        start, end = end, end + count
        if (scored := min(count, request.prompt_length - 1 - (stop - count))) > 0:
            _score_prompt(request, logits[start : start + scored])
        if (row := start + max(scored, 0)) < end and not request.finish_reason:
            rows[request] = row
    while rows:
        extend(list(rows), _selected(logits, list(rows.values())), groups)
        rows = {
            each: row + 1 for each, row in rows.items() if each.cached >= len(each.tokens) and not each.finish_reason
        }


def extend(requests: list[Request], logits: Tensor, groups: list[Group]) -> None:
    """Appends a token to each request, or fails it."""
    adjusted, errors = penalties.adjusted(requests, logits, is_first_rank=not any(group.rank for group in groups))
    tokens = _chosen(requests, adjusted)
    results, tops = logits.new_empty(len(requests), 2, dtype=torch.float64), dict[int, Any]()
    for temperature, rows in _grouped(requests, lambda request: request.sampling.reported_temperature):
        logprobs, theirs = kernels.softmax(_selected(logits, rows), temperature, True), _selected(tokens, rows)
        results[_index(rows)] = torch.cat([theirs.double(), logprobs.gather(-1, theirs)], -1)
        tops |= dict(zip(rows, _top(logprobs, max(requests[row].sampling.top_logprobs for row in rows))))
    for row in errors:
        results[row, 0] = -1
    for row, (request, (token, logprob)) in enumerate(zip(requests, _first_ranks(results, groups))):
        if math.isnan(logprob):
            request.fail(_not_finite(logits))
        elif token < 0:
            request.fail(errors.get(row) or ValueError("allowed_tokens failed on the first rank"))
        else:
            request.append(int(token), logprob)
            if count := request.sampling.top_logprobs:
                request.top_logprobs.append(dict(tops[row][:count]))


def guesses(requests: list[Request], logits: Tensor, ahead: list[int], groups: list[Group]) -> list[int]:
    """Returns the tokens that a draft model's logits give, this many places ahead, with the requests' own numbers."""
    return [int(token) for (token,) in _first_ranks(_chosen(requests, logits, ahead).double(), groups)]


def _score_prompt(request: Request, logits: Tensor) -> None:
    start = len(request.prompt_logprobs) + 1
    tokens = torch.tensor(request.tokens[start : start + len(logits)], device=logits.device)
    logprobs = kernels.softmax(logits, request.sampling.reported_temperature, True)
    if count := request.sampling.top_logprobs:
        request.prompt_top_logprobs[start - 1 :] = map(dict, _top(logprobs, count))
    request.prompt_logprobs += (scores := logprobs.gather(-1, tokens[:, None])[:, 0].tolist())
    if any(map(math.isnan, scores)):  # the ranks have the same logits
        request.fail(_not_finite(logits))


def _not_finite(logits: Tensor) -> ValueError:
    remedy = "float16 may overflow; try bfloat16" if logits.dtype == torch.float16 else "check its weights"
    return ValueError(f"the model's logits hold NaN or infinity: {remedy}")


def _first_ranks(values: Tensor, groups: list[Group]) -> list[list[float]]:
    """Returns the first rank's values on every rank, so that they cannot drift apart."""
    for group in groups:
        values = all_sum(torch.zeros_like(values) if group.rank else values, group)
    return values.tolist()


def _chosen(requests: list[Request], logits: Tensor, ahead: list[int] | None = None) -> Tensor:
    """Returns a token for each row, as `[rows, 1]`."""

    def method(request: Request) -> tuple[Any, ...]:
        sampling = request.sampling
        cuts = (sampling.top_k, sampling.top_p, sampling.min_p) if sampling.temperature else (0, 1, 0)
        return float(sampling.temperature), *cuts

    tokens = logits.new_empty(len(requests), 1, dtype=torch.int64)
    for (temperature, *cuts), rows in _grouped(requests, method):
        if temperature:
            draws = [[requests[row].draw(len(requests[row].logprobs) + (ahead[row] if ahead else 0))] for row in rows]
            probabilities = kernels.softmax(_selected(logits, rows), temperature, False)
            tokens[_index(rows)] = _sampled(probabilities, logits.new_tensor(draws, dtype=torch.float64), *cuts)
        else:
            tokens[_index(rows)] = _argmax(_selected(logits, rows))
    return tokens


def _argmax(rows: Tensor) -> Tensor:
    if rows.is_cpu and rows.dtype == torch.float32:  # numpy's is vectorized, and ten times as fast
        return torch.from_numpy(rows.numpy().argmax(-1))[:, None]
    return rows.argmax(-1, keepdim=True)


def _grouped(requests: list[Request], key: Callable[[Request], Key]) -> Iterator[tuple[Key, list[int]]]:
    rows = defaultdict(list)
    for row, request in enumerate(requests):
        rows[key(request)].append(row)
    yield from rows.items()


def _index(rows: list[int]) -> Any:
    """Returns a slice for rising rows that have no gap, which copies nothing."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows


def _selected(x: Tensor, rows: list[int]) -> Tensor:
    return x[_index(rows)]


def _top(logprobs: Tensor, count: int) -> list[list[tuple[int, float]]]:
    """Returns each row's likeliest tokens with their values. Of equal ones the first token leads."""
    if not count:
        return []
    values, tokens = logprobs.topk(min(count + 1, logprobs.shape[-1]))
    for row in (values[:, 1:] == values[:, :-1]).any(-1).nonzero()[:, 0].tolist():  # topk breaks ties in any way
        leading = (~(logprobs[row] < values[row, -1])).nonzero()[:, 0]  # NaN too
        tokens[row] = leading[logprobs[row, leading].argsort(descending=True, stable=True)[: tokens.shape[-1]]]
    return [list(zip(*row))[:count] for row in zip(tokens.tolist(), values.tolist())]


def _sampled(probabilities: Tensor, draws: Tensor, top_k: Any, top_p: float, min_p: float) -> Tensor:
    weights, tokens = probabilities.nan_to_num_(0).mul_(_CERTAINTY).long(), None
    if top_k or top_p != 1:
        weights, tokens = _most_likely(weights, top_k, top_p)
    if min_p:
        weights *= weights >= (weights.amax(-1, keepdim=True).double() * min_p).long()
    places = _drawn(weights, draws)
    return places if tokens is None else tokens.gather(-1, places)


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
