"""`Generator`: takes requests, and loops over scheduling, running and sampling."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tpquant.engine import drafts, routes, sampler
from tpquant.engine.agreement import Call, agreed_requests, check_same
from tpquant.engine.core import Engine
from tpquant.engine.model_copy import check_supported
from tpquant.engine.requests import Request
from tpquant.engine.results import Completion, Update, completion_of, update_of
from tpquant.engine.sampling import check_count
from tpquant.engine.turns import Turns, turn_at

OnStep = Callable[[list[Request]], None]  # is told which requests have just got a token


class Generator:
    """Generates for many requests at once, with any causal model of transformers, in any format.

    Under an exact preset, a request's tokens and log-probabilities depend only on its prompt, settings and seed. It
    never changes the model, and each call sees the model as it then is. Every rank makes the same calls. Threads take
    turns.

    Args:
        max_batch: How many requests run at a time. The others wait their turn.
        cache_tokens: How many tokens' keys and values the cache holds. By default, what the requests could need, up to
            half of the memory.
        draft: For speculative decoding, which changes only the speed: "lookup", to guess from a request's own earlier
            tokens, or a smaller model with the same tokenizer.
        kv_dtype: The cache's type: torch.float16, torch.bfloat16 or torch.int8. By default, what the model has from
            `invariant_`, or else its own dtype. A trainer needs the same setting to agree.
    """

    def __init__(
        self,
        model: nn.Module,
        max_batch: int = 32,
        cache_tokens: int | None = None,
        draft: nn.Module | str | None = None,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Generator takes a transformers language model; got {type(model).__name__}")
        check_count("max_batch", max_batch, minimum=1)
        if cache_tokens is not None:
            check_count("cache_tokens", cache_tokens, minimum=1)
        check_supported(model, kv_dtype)
        self._engine = Engine(model, max_batch, cache_tokens, kv_dtype, draft)
        self._drafter = _drafter_for(model, draft, max_batch, cache_tokens)
        self._ids, self._turns = itertools.count(), Turns()
        self._unreported: dict[int, Request] = {}  # those from `add` with news that `step` has not returned
        self._has_new_requests = False
        self._steps = 0

    @property
    def pending(self) -> int:
        """How many requests have not had their last update yet."""
        return len(self._engine.requests.copy().keys() | self._unreported.copy().keys())

    def add(
        self,
        prompt: Sequence[int],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_token_ids: Sequence[int] | None = None,
        **settings: Any,
    ) -> int:
        """Queues a request for `step`, and returns its id. It may reuse the pages of any earlier request's prefix.

        Args:
            prompt: A list of token ids.
            temperature: 0, the default, is greedy: it takes the likeliest token, whatever the next three are.
            top_k: With a temperature, sample among this many of the likeliest tokens; 0 takes all.
            top_p: Then among the fewest whose probabilities add up to this share.
            min_p: Then among those with at least this share of the likeliest one's probability.
            seed: By default it comes from torch's random state on the first rank.
            stop_token_ids: By default the model's own. Nothing else in its generation config applies.
            min_tokens: No stop token is chosen before this many others.
            logit_bias: A number to add to a token's logit, by id.
            repetition_penalty: Divides the positive logits, and multiplies the negative ones, of all earlier tokens.
            presence_penalty, frequency_penalty: Taken from each earlier new token's logit: once, and for each time.
            allowed_tokens: A function from the new tokens so far to the ids, or a boolean mask, of those that may
                come next. It is called once for each new token, on the first rank.
            top_logprobs: Also report this many of the likeliest tokens at each position.
            prompt_logprobs: True also scores the prompt, none of which is then taken from the cache.
            raw_logprobs: True reports log-probabilities before the temperature. No other setting changes them.
            cache_salt: Only requests with the same text here share pages.
        """
        seeds = None if seed is None else [seed]
        call = Call([prompt], max_new_tokens, temperature, top_k, top_p, seeds, stop_token_ids, settings)
        with self._turns.take(), self._following():
            (request,) = self._add(call, lasts=True)
            return request.id

    def step(self) -> list[Update]:
        """Runs the model once, and returns an `Update` for each request that has new tokens or has ended.

        A request that fails gets an update with its error, and the others go on. If the step itself raises, no request
        is lost. If the model has changed, the running requests go on as if it had always been as it now is.
        """
        with self._turns.take():
            if self._engine.requests:
                with self._following(self._has_new_requests):
                    self._has_new_requests = False
                    self._step()
            requests, self._unreported = self._unreported.values(), {}
            updates = [update_of(request, request.reported) for request in requests]
            for request in requests:
                request.reported = len(request.logprobs)
            return updates

    def abort(self, request_id: int) -> None:
        """Ends a request and frees its pages. It gets no more updates. One that has already ended is ignored."""
        check_count("request_id", request_id, minimum=0)
        with self._turns.take(), turn_at(self._engine.groups):
            check_same({"request_id": request_id}, self._engine.groups)
            self._unreported.pop(request_id, None)
            if request := self._engine.requests.get(request_id):
                self._remove(request)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seeds: Sequence[int] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Returns a `Completion` for each prompt, in order. Each has `token_ids`, `logprobs` and `finish_reason`.

        It takes the settings of `add`, with a seed for each prompt, and raises if any request fails.
        """
        call = Call(prompts, max_new_tokens, temperature, top_k, top_p, seeds, stop_token_ids, settings)
        return [completion_of(request) for request in self._complete(call)]

    def close(self) -> None:
        """Frees the cache and the graphs until the next call. On GPUs, do this before `destroy_process_group`."""
        with self._turns.take():
            self._engine.close()
            if self._drafter:
                self._drafter.close()

    @contextlib.contextmanager
    def _following(self, reads_weights: bool = False) -> Iterator[None]:
        drafter = self._drafter.following() if self._drafter else contextlib.nullcontext()
        with drafter, self._engine.following(reads_weights):
            yield

    def _add(self, call: Call, lasts: bool) -> list[Request]:
        engine = self._engine
        options = engine.max_batch, engine.cache_tokens, engine.copy.kv_dtype, type(self._drafter), lasts
        requests = agreed_requests(engine.copy.language_model, engine.groups, call, options)
        if not requests:
            return []
        if not engine.requests and not (lasts and engine.lasts):
            engine.forget()  # so that `generate` need not read the weights to know that its pages are theirs
            engine.lasts = lasts
        for request in requests:
            request.id = next(self._ids)
            if not engine.is_pure:  # a user's code may have changed since any earlier step
                request.salt = f"{self._steps} {request.salt}"
        engine.add(requests)
        self._has_new_requests = engine.lasts
        if self._drafter and not (self._steps or drafts.can_take_back(engine)):
            warnings.warn("this model has states that cannot take back a guess, so it runs with no draft", stacklevel=1)
        return requests

    def _step(self) -> list[Request]:
        """Returns the requests that got tokens or ended."""
        engine, self._steps = self._engine, self._steps + 1
        if self._drafter and drafts.can_take_back(engine):
            self._drafter.propose(engine)
        try:
            with engine.step() as (chunks, logits):
                before = {chunk.request: len(chunk.request.logprobs) for chunk in chunks}
                if logits is None:  # the model has changed, and takes more room than it did
                    before = {next(iter(engine.requests.values())): 0}
                    next(iter(before)).fail(ValueError("the request no longer fits in the cache. Raise cache_tokens"))
                else:
                    sampler.take_step(chunks, logits, engine.groups)
        finally:
            for request in engine.scheduler.running if engine.scheduler else engine.requests.values():
                request.draft = []
            news = [
                each for each in engine.requests.values() if each.finish_reason or len(each.logprobs) > each.reported
            ]
            self._unreported |= {request.id: request for request in news}
            for request in news:
                if request.finish_reason:
                    self._remove(request)
        return [request for request, count in before.items() if request.finish_reason or len(request.logprobs) > count]

    def _remove(self, request: Request) -> None:
        self._engine.remove(request)
        if self._drafter:
            self._drafter.forget(request)

    def _complete(self, call: Call, on_step: OnStep | None = None) -> list[Request]:
        """Runs a call's requests to their end. Any from `add` run along, and their updates wait for `step`."""
        with self._turns.take(), self._following(reads_weights=bool(self._engine.requests)):
            requests = self._add(call, lasts=False)
            ours, unfinished = set(requests), len(requests)
            try:
                while unfinished:
                    advanced = [request for request in self._step() if request in ours]
                    unfinished -= sum(bool(request.finish_reason) for request in advanced)
                    if error := next((request.error for request in advanced if request.error), None):
                        raise error
                    if on_step and advanced:
                        on_step(advanced)
            finally:
                for request in requests:
                    self._unreported.pop(request.id, None)
                    self._remove(request)
            return requests

    def _start_serving(self, longest: int) -> int:
        """Checks the model and makes the cache. Returns the most tokens that a request may have, up to `longest`.

        A server alone can reach its models, so no step looks for changes from here on. It calls `close` after one.
        """
        self._engine.watches = False
        if isinstance(self._drafter, drafts.DraftModel):
            self._drafter.engine.watches = False
        self.add([0], 1)
        while self.pending:
            self.step()
        with self._turns.take(), self._following():
            return self._engine.make_room([]).most_tokens(min(self._engine.copy.context or longest, longest))

    def _load(self) -> tuple[int, float]:
        """Returns how many requests are in the batch, and the largest share of any pool's pages that they hold."""
        if (scheduler := self._engine.scheduler) is None:
            return 0, 0
        return len(scheduler.running), max((1 - pool.free / pool.count for pool in scheduler.pools), default=0)

    def _check(self) -> routes.Route:
        """Checks the model now, as the first call would."""
        with self._turns.take(), self._following():
            return self._engine.route

    def _forced_logits(self, sequences: list[list[int]], steps: int) -> list[Tensor]:
        """Returns each sequence's last logits, as if its last `steps` tokens had been generated."""
        with self._turns.take(), self._following():
            self._engine.forget()
            return routes.forced_logits(self._engine.make_room([*map(len, sequences)]), sequences, steps)


def _drafter_for(
    model: nn.Module, draft: nn.Module | str | None, max_batch: int, cache_tokens: int | None
) -> drafts.Drafter | None:
    if isinstance(draft, nn.Module):
        check_supported(draft)
        return drafts.DraftModel(Engine(draft, max_batch, cache_tokens, None, model))
    if draft not in (None, "lookup"):
        raise ValueError(f'draft must be "lookup" or a loaded model; got {draft!r:.80}')
    return drafts.Lookup() if draft else None
