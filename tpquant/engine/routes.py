"""Chooses how a `Generator` runs a model, by checking each way against the model's own forward pass."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant._support.log import logger
from tpquant.comm.group import Group
from tpquant.engine import cache_layout, limits
from tpquant.engine.agreement import all_min
from tpquant.engine.cache_layout import CacheLayout
from tpquant.engine.kv_cache import Size
from tpquant.engine.model_copy import ModelCopy, Use
from tpquant.engine.model_runner import ModelRunner
from tpquant.engine.requests import Request
from tpquant.engine.sampling import Sampling
from tpquant.engine.sequence_runner import SequenceRunner
from tpquant.invariant.ops import NotInvariant
from tpquant.kernels.cpu.native import GroupFailure

_PROMPTS, _STEPS, _LONG = (12, 7), 3, 300
_FAR_APART = 0.5  # of the logits' spread. Coarse activations can magnify last bits to a good part of that.


class Refused(ValueError):
    """A `Generator` cannot give this model's own results."""


class Route(NamedTuple):
    """With a layout, steps use the paged cache. Without one, they use the model's own cache or none."""

    layout: CacheLayout | None
    uses_cache: bool = True


def key_of(model: ModelCopy) -> Any:
    """Returns what a route depends on. Weights, hooks and adapters that are on or off do not count."""
    return model.is_exact, [type(module) for module in model.module.modules()], model.language_model.config.to_dict()


def choose(original: nn.Module, groups: list[Group]) -> Route:
    """Returns the fastest route that has the forward pass's results: its very bits, under an exact preset."""
    check = _Check(original, groups)
    name = type(check.model.language_model).__name__
    paged, layout, reason = check.paged()
    if check.is_within(paged):
        return Route(layout)
    if not check.is_causal():
        raise Refused(f"this {name} is not causal: a token's logits depend on the tokens after it")
    check.lengthen()
    cached, _ = check.attempt(lambda: SequenceRunner(check.model, uses_cache=True))
    # An inexact preset's last bits differ between prefill and decode on any route.
    if not check.model.is_exact and check.is_within(paged, noise=cached):
        return Route(layout)
    uncached, _ = check.attempt(lambda: SequenceRunner(check.model, uses_cache=False))
    noise = 0 if check.model.is_exact else uncached
    uses_cache = check.is_within(cached, noise)
    if not uses_cache and not check.is_within(uncached, noise):
        raise Refused(
            f"this {name}'s logits for a token depend on the length of the sequence, so a Generator cannot promise "
            "their bits. Call the model's own generate"
        )
    how = "with the model's own cache" if uses_cache else "and computes the whole sequence again for each token"
    warnings.warn(
        f"a Generator cannot page this {name}, since {reason}. It runs a request at a time, {how}", stacklevel=2
    )
    return Route(None, uses_cache)


class _Check:
    """Two short sequences, and the logits that one pass over each gives for its last few tokens."""

    def __init__(self, original: nn.Module, groups: list[Group]) -> None:
        self.model, self._groups = ModelCopy(original, Use.CHECK), groups
        most = limits.invariant_length(self.model.language_model) or math.inf
        tokens = self.model.sample_tokens(sum(_PROMPTS) + 2 * _STEPS)[0].tolist()
        self._sequences = [
            part[: int(min(most, length + _STEPS))] for part, length in zip((tokens, tokens[::-1]), _PROMPTS)
        ]
        try:
            self._expected = torch.cat([_last_logits(self.model, tokens) for tokens in self._sequences])
        except NotInvariant as error:
            raise Refused(str(error)) from None
        plain = _last_logits(ModelCopy(original, Use.PLAIN), self._sequences[0])
        # Logits that are not finite are the weights' fault, and the sampler says so.
        if not all_min(not _error(self._expected[: len(plain)], plain) > _FAR_APART, groups):
            name = type(self.model.language_model).__name__
            raise Refused(
                f"under invariant_, this {name} gives other logits than its own. Call the model's own generate"
            )

    def is_within(self, error: float, noise: float = 0) -> bool:
        rounding = (
            0 if self.model.is_exact else 1e-4 if self._expected.itemsize > 2 and not self._has_halves() else 0.02
        )
        return bool(
            all_min(error <= max(rounding, min(4 * noise, _FAR_APART) if noise < math.inf else 0), self._groups)
        )

    def is_causal(self) -> bool:
        start = self._sequences[0][:-1]
        other = _last_logits(self.model, [*start, start[0]])[:-1]
        return self.is_within(_error(other, self._expected[: len(other)]))

    def lengthen(self) -> None:
        """Takes a long sequence and its own start. A model's own layers may go by chunks, which a short one misses."""
        most = (limits.invariant_length(self.model.language_model) or 2 * _LONG) * 3 // 4  # RoBERTa holds a few less
        tokens, short = self.model.sample_tokens(min(most, _LONG)), len(self._sequences[0])
        logits = self.model.run(input_ids=tokens, use_cache=False).logits[0]
        self._sequences = [tokens[0, :short].tolist(), tokens[0].tolist()]
        self._expected = torch.cat([logits[:short][-_STEPS - 1 :], logits[-_STEPS - 1 :]])

    def paged(self) -> tuple[float, CacheLayout | None, str]:
        """Returns the paged route's error and layout, and why it would fail."""
        layouts = []

        def runner() -> ModelRunner:
            layouts.append(layout := cache_layout.learn(self.model))
            return ModelRunner(self.model, self._groups, layout, Size((2,) * len(layout.windows), 2))

        error, reason = self.attempt(runner)
        return error, next(iter(layouts), None), reason

    def attempt(self, make_runner: Callable[[], ModelRunner | SequenceRunner]) -> tuple[float, str]:
        """Returns a route's error, and why it would fail. Code that was not written for a route may raise anything."""
        try:
            actual = torch.cat(forced_logits(make_runner(), self._sequences, _STEPS))
        except (GroupFailure, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            logger.debug("a route failed its check", exc_info=True)
            return math.inf, str(error) if isinstance(error, cache_layout.CannotPage) else f"that raises {error!r:.200}"
        is_same = torch.equal(actual.nan_to_num(), self._expected.nan_to_num())
        distance = 0 if is_same else max(_error(actual, self._expected), 1e-30)
        return distance, "it has positions or states of its own that the cache does not hold"

    def _has_halves(self) -> bool:
        return any(x.is_floating_point() and x.itemsize == 2 for x in self.model.module.parameters())


def forced_logits(runner: ModelRunner | SequenceRunner, sequences: list[list[int]], steps: int) -> list[Tensor]:
    """Returns each sequence's last `steps + 1` logits, from a prefill and then a token at a time."""
    unused = Sampling(steps + 1, 0, 0, 1, ())
    wanted = {Request(tokens[: max(1, len(tokens) - steps)], 0, unused): tokens for tokens in sequences}
    rows: dict[Request, list[Tensor]] = {request: [] for request in wanted}
    scheduler = runner.scheduler()
    scheduler.add(wanted)
    while chunks := scheduler.next_step():
        for request, row in zip([chunk.request for chunk in chunks if chunk.rows], runner.logits(chunks)):
            rows[request].append(row.clone())
            if len(request.tokens) == len(wanted[request]):
                scheduler.remove(request)
            else:
                request.advance(wanted[request][len(request.tokens)])
    return [torch.stack(each) for each in rows.values()]


def _last_logits(model: ModelCopy, tokens: list[int]) -> Tensor:
    return model.run(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -_STEPS - 1 :]


def _error(actual: Tensor, expected: Tensor) -> float:
    """Returns the median token's error, as a share of its logits' spread. A few tokens may go to other experts."""
    actual, expected = (x.float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for x in (actual, expected))
    errors = (actual - expected).std(-1) / expected.std(-1).clamp(min=1e-30)
    return errors.quantile(0.5).item()
