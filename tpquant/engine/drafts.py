"""Speculative decoding: guesses at each request's next tokens, which one step then checks all at once.

A guess never decides a token, so it changes only the speed. Whether to guess follows from counts and not from a clock,
since every rank must decide alike.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tpquant.engine import limits, sampler
from tpquant.engine.agreement import all_min
from tpquant.engine.core import Engine
from tpquant.engine.requests import Request
from tpquant.tensor.queries import stored_bytes

MOST_GUESSES = 15
_COUNTS = (0, 1, 2, 3, 5, 8, MOST_GUESSES)  # few, since each size of step is recorded once
_TOKEN_COST = {"cpu": 0.15, "cuda": 0.01}  # of one more token in a step, as a share of a step of one token
_LAYER_BYTES = {"cpu": 4e6, "cuda": 1e8}  # that could be read in the time of a layer's small ops
_MEMORY = 0.97  # how much of a request's record of right and wrong guesses is left after a step
_SHORTEST_MATCH, _LONGEST_MATCH, _MATCHES_TRIED = 3, 32, 8


class _Record:
    """How a request's guesses have fared."""

    def __init__(self) -> None:
        self._right = self._wrong = 0.0
        self._start, self._guesses = 0, list[int]()

    def note(self, request: Request) -> None:
        self._start, self._guesses = len(request.tokens), list(request.draft)

    def chance(self, request: Request, prior: float) -> float:
        """Returns how likely a guess is to be right. Old results fade, so a request that has stopped tries again."""
        outcomes = [guess == token for guess, token in zip(self._guesses, request.tokens[self._start :])]
        self._right = self._right * _MEMORY + outcomes.count(True)
        self._wrong, self._guesses = self._wrong * _MEMORY + outcomes.count(False), []
        return (self._right + 3 * prior) / (self._right + self._wrong + 3)


class Drafter:
    """Gives the requests that are decoding a draft, as long as is likely to pay."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}

    def following(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def propose(self, target: Engine) -> None:
        running = target.scheduler.running if target.scheduler else []
        ready = [request for request in running if request.cached == len(request.tokens) - 1 and request.logprobs]
        for request in ready:
            self._records.setdefault(request.id, _Record())
        self._guess(ready, target)
        for request in ready:
            self._records[request.id].note(request)

    def forget(self, request: Request) -> None:
        self._records.pop(request.id, None)

    def close(self) -> None:
        pass

    def _guess(self, requests: list[Request], target: Engine) -> None:
        raise NotImplementedError

    def _count(self, request: Request, prior: float, batch: int, device: torch.device, guess_cost: float = 0) -> int:
        """Returns the number of guesses that gives the most tokens for the time."""
        chance, token_cost = self._records[request.id].chance(request, prior), _TOKEN_COST.get(device.type, 1)
        tokens, cost, extra = 1.0, 1 + token_cost * (batch - 1), token_cost * batch + guess_cost
        count, most = 0, min(MOST_GUESSES, request.longest - len(request.tokens) - 1)
        while count < most and (gain := chance ** (count + 1)) * cost > extra * tokens:
            count, tokens, cost = count + 1, tokens + gain, cost + extra
        return max(allowed for allowed in _COUNTS if allowed <= count)


class Lookup(Drafter):
    """Prompt lookup: guesses that the last few tokens go on as they did before, in the prompt or the answer."""

    def __init__(self) -> None:
        super().__init__()
        self._indices: dict[int, _Index] = {}

    def _guess(self, requests: list[Request], target: Engine) -> None:
        for request in requests:
            length, place = self._indices.setdefault(request.id, _Index()).longest_match(request.tokens)
            count = self._count(request, max(length - 1, 0) / (length + 2), len(requests), target.copy.device)
            following = request.tokens[place : place + count] if length else []
            request.draft = (following * count)[:count]  # a match near the end is a loop

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._indices.pop(request.id, None)


class _Index:
    """Where each short run of a growing sequence has been."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], list[int]] = {}
        self._done = _SHORTEST_MATCH

    def longest_match(self, tokens: list[int]) -> tuple[int, int]:
        """Returns the length of an earlier run that equals the sequence's end, or 0, and the place after it."""
        for place in range(self._done, len(tokens)):
            self._places.setdefault(tuple(tokens[place - _SHORTEST_MATCH : place]), []).append(place)
        self._done = max(self._done, len(tokens))

        def length(place: int) -> int:
            most = min(place, _LONGEST_MATCH)
            return next((back for back in range(most) if tokens[place - 1 - back] != tokens[-1 - back]), most)

        places = self._places.get(tuple(tokens[-_SHORTEST_MATCH:]), [])[-_MATCHES_TRIED:]
        return max(((length(place), place) for place in places), default=(0, 0))


class DraftModel(Drafter):
    """Guesses with a smaller model, which samples with each request's own random numbers.

    A request has a shadow there, with the same tokens, whose draft grows by a token with each of that model's steps.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self._cost: float | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with self.engine.following():
            if not can_take_back(self.engine):
                raise ValueError("a draft model needs the paged cache, and no recurrent layers. Choose another")
            yield

    def _guess(self, requests: list[Request], target: Engine) -> None:
        engine = self.engine
        engine.lasts = target.lasts
        if self._cost is None:
            share = _step_cost(engine) / _step_cost(target)
            self._cost = all_min(round(1000 * share), target.groups) / 1000
            if self._cost > 1 / 2:
                warnings.warn(
                    f"a step of the draft costs {share:.0%} of the model's, so it will seldom guess", stacklevel=1
                )
        counts = {each: self._count(each, 0.7, len(requests), target.copy.device, self._cost) for each in requests}
        wanted = {each.id: each for each, count in counts.items() if count and self._follow(each)}
        vocabulary = limits.vocabulary(target.copy.language_model)
        for _ in range(2 * MOST_GUESSES if wanted else 0):  # a long prompt is taken in over several rounds
            with engine.step() as (chunks, logits):
                if logits is None:
                    return
                shadows = [chunk.request for chunk in chunks if chunk.rows]
                if not (rows := [row for row, shadow in enumerate(shadows) if shadow.id in wanted]):
                    continue
                owners = [wanted[shadows[row].id] for row in rows]
                ahead = [len(owner.draft) for owner in owners]
                tokens = sampler.guesses(owners, logits[rows, :vocabulary], ahead, target.groups)
                for row, owner, token in zip(rows, owners, tokens):
                    owner.draft.append(token)
                    if len(owner.draft) < counts[owner]:
                        shadows[row].draft.append(token)
                    else:
                        del wanted[owner.id]

    def _follow(self, request: Request) -> bool:
        """Brings a request's shadow up to date. Returns False if the draft model cannot take it."""
        engine = self.engine
        shadow = engine.requests.get(request.id)
        unseen = request.tokens[len(shadow.tokens) if shadow else 0 :]
        if max(unseen, default=0) >= limits.vocabulary(engine.copy.language_model):
            return False
        if shadow is None:
            room = request.longest - len(request.tokens)
            settings = {"max_new_tokens": room, "min_tokens": 0, "prompt_logprobs": False}
            shadow = Request(request.tokens, 0, dataclasses.replace(request.sampling, **settings))  # type: ignore[arg-type]
            shadow.id = request.id
            try:
                engine.add([shadow])
            except ValueError:  # it is too long
                return False
            return True
        for token in unseen:
            shadow.advance(token)
        shadow.draft, shadow.cached = [], min(shadow.cached, len(shadow.tokens) - 1)
        return True

    def forget(self, request: Request) -> None:
        super().forget(request)
        if shadow := self.engine.requests.get(request.id):
            self.engine.remove(shadow)

    def close(self) -> None:
        self.engine.close()


def can_take_back(engine: Engine) -> bool:
    """Whether a wrong guess can be undone. A recurrent state, or a model's own cache, has already taken it in."""
    layout = engine.route.layout
    return layout is not None and not layout.state_bytes


def _step_cost(engine: Engine) -> float:
    """Returns the time of a step of one token, as the bytes that a rank could read in it."""
    assert engine.route.layout is not None
    small_ops = len(engine.route.layout.layers) * _LAYER_BYTES.get(engine.copy.device.type, 0)
    return sum(map(stored_bytes, engine.model.parameters())) + small_ops
