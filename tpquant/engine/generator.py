"""`Generator`: the loop of scheduling, running and sampling."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group
from tpquant.engine import limits, routes, sampler
from tpquant.engine.agreement import Call, agreed_requests, all_min, ranks_of
from tpquant.engine.kv_cache import Size
from tpquant.engine.model_copy import ModelCopy, check_supported
from tpquant.engine.model_runner import ModelRunner
from tpquant.engine.requests import Request, check_count
from tpquant.engine.sequence_runner import SequenceRunner
from tpquant.engine.sizing import Sizing
from tpquant.engine.turns import Turns, turn_at
from tpquant.kernels.functions import PAGE
from tpquant.parallel.state import adapters

OnStep = Callable[[list[Request]], None]  # is told which requests have just got a token


class Completion(NamedTuple):
    """What was generated for one prompt.

    Attributes:
        token_ids: The new tokens. A stop token is the last of them.
        logprobs: Theirs, as float32 on the CPU: after the temperature, and before top-k and top-p.
        finish_reason: "stop" or "length".
    """

    token_ids: list[int]
    logprobs: Tensor
    finish_reason: str


class Generator:
    """Generates for many prompts at once, with any causal model of transformers, in any format.

    Under an exact preset, a request's tokens and log-probabilities depend only on its prompt and its seed. It never
    changes the model, and each call sees the model as it then is. Every rank makes the same calls. Threads take turns.

    Args:
        max_batch: How many requests run at a time. The others wait their turn.
        cache_tokens: How many tokens' keys and values the cache holds. By default, what a call could need, up to half
            of the memory.
        kv_dtype: The cache's type: torch.float16, torch.bfloat16 or torch.int8. By default, what the model has from
            `invariant_`, or else its own dtype. A trainer needs the same setting to agree.
    """

    def __init__(
        self,
        model: nn.Module,
        max_batch: int = 32,
        cache_tokens: int | None = None,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Generator takes a transformers language model; got {type(model).__name__}")
        check_count("max_batch", max_batch, minimum=1)
        if cache_tokens is not None:
            check_count("cache_tokens", cache_tokens, minimum=1)
        check_supported(model, kv_dtype)
        self._model, self._max_batch, self._cache_tokens, self._kv_dtype = model, max_batch, cache_tokens, kv_dtype
        self._copy: ModelCopy | None = None
        self._runner: ModelRunner | None = None
        self._route: routes.Route | None = None
        self._route_key: Any = None
        self._asked: Size | None = None  # the largest so far, of which memory may have allowed less
        self._groups: list[Group] = []
        self._turns = Turns()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seeds: Sequence[int] | None = None,
        stop_token_ids: Sequence[int] | None = None,
    ) -> list[Completion]:
        """Returns a `Completion` for each prompt, in order. Each has `token_ids`, `logprobs` and `finish_reason`.

        Args:
            prompts: Lists of token ids, of any lengths.
            temperature: 0, the default, is greedy: it takes the likeliest token, whatever `top_k` and `top_p` are.
            top_k: With a temperature, sample among this many of the likeliest tokens; 0 takes all.
            top_p: Then among the fewest whose probabilities add up to this share.
            seeds: One for each prompt. By default they come from torch's random state on the first rank.
            stop_token_ids: By default the model's own. Nothing else in its generation config applies.
        """
        call = Call(prompts, max_new_tokens, temperature, top_k, top_p, seeds, stop_token_ids)
        return [_completion(request) for request in self._complete(call)]

    def close(self) -> None:
        """Frees the cache and the graphs until the next call. On GPUs, do this before `destroy_process_group`."""
        with self._turns.take():
            self._drop_runner()
            self._copy = self._asked = None

    def _drop_runner(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def _complete(self, call: Call, on_step: OnStep | None = None) -> list[Request]:
        with self._current_copy() as copy:
            options = self._max_batch, self._cache_tokens, copy.kv_dtype
            requests, sampling = agreed_requests(copy.language_model, self._groups, call, options)
            if not requests:
                return []
            lengths = [len(request.tokens) + sampling.max_new_tokens for request in requests]
            if (context := limits.invariant_length(copy.language_model)) and max(lengths) > context:
                raise ValueError(f"{_longest(lengths)}, but this model's context is {context}. Lower max_new_tokens")
            runner = self._runner_for(copy, lengths)
            scheduler = runner.scheduler(requests)
            while chunks := scheduler.next_step():
                ready, logits = [chunk.request for chunk in chunks if chunk.reaches_the_end], runner.logits(chunks)
                if ready:
                    sampler.extend(ready, logits, sampling, self._groups)
                    if on_step:
                        on_step(ready)
            return requests

    def _check(self) -> routes.Route:
        """Checks the model now, as the first call would."""
        with self._current_copy() as copy:
            return self._route_for(copy)

    def _forced_logits(self, sequences: list[list[int]], steps: int) -> list[Tensor]:
        """Returns each sequence's last logits, as if its last `steps` tokens had been generated."""
        with self._current_copy() as copy:
            return routes.forced_logits(self._runner_for(copy, [*map(len, sequences)]), sequences, steps)

    @contextlib.contextmanager
    def _current_copy(self) -> Iterator[ModelCopy]:
        """Waits for this thread's turn, and yields a copy of the model as it now is."""
        with self._turns.take():
            # What a user's code depends on cannot be seen, so nothing is kept for it.
            if self._copy is None or not (self._copy.is_pure and self._copy.is_current()):
                self._drop_runner()
                self._copy, self._groups = None, ranks_of(self._model)
            with turn_at(self._groups):
                if self._copy is None:
                    adapters.follow_waiting(self._model)
                with failing_together(*self._groups):
                    if self._copy is None:
                        self._copy = ModelCopy(self._model, kv_dtype=self._kv_dtype)
                        if self._route_key != (key := routes.key_of(self._copy)):
                            self._route, self._route_key = None, key
                with _inferring(self._copy.device):
                    yield self._copy

    def _route_for(self, copy: ModelCopy) -> routes.Route:
        if not all_min(self._route is not None, self._groups):
            self._drop_runner()
            self._route, self._asked = routes.choose(self._model, self._groups), None
        assert self._route is not None
        return self._route

    def _runner_for(self, copy: ModelCopy, lengths: list[int]) -> ModelRunner | SequenceRunner:
        """Returns a runner with room for these lengths, reusing the last one if it fits on every rank."""
        layout, uses_cache = self._route_for(copy)
        if layout is None:
            return SequenceRunner(copy, uses_cache)
        layout = layout._replace(kv_dtype=copy.kv_dtype)
        sizing = Sizing(layout, lengths, self._max_batch, copy.device)
        pages = math.ceil(self._cache_tokens / PAGE) if self._cache_tokens else None
        fits = self._runner is not None and self._asked is not None and self._asked.holds(sizing.needed(pages))
        if not all_min(fits, self._groups):
            self._drop_runner()  # first, so that a GPU counts its memory as free
            wanted = sizing.roomy(pages)
            self._asked = wanted.joined(self._asked or wanted)
            size = sizing.affordable(self._asked, pages is not None, self._groups)
            self._runner = ModelRunner(copy, self._groups, layout, size)
        assert self._runner is not None
        if not sizing.is_enough(size := self._runner.cache.size):
            raise ValueError(f"{_longest(lengths)}, but the cache holds {max(size.pages) * PAGE}. Raise cache_tokens")
        return self._runner


def _longest(lengths: list[int]) -> str:
    return f"prompt {lengths.index(max(lengths))} and its new tokens come to {max(lengths)}"


def _completion(request: Request) -> Completion:
    assert request.finish_reason is not None
    logprobs = torch.tensor(request.logprobs, dtype=torch.float32, device="cpu")
    return Completion(request.new_tokens, logprobs, request.finish_reason)


@contextlib.contextmanager
def _inferring(device: torch.device) -> Iterator[None]:
    """Turns off gradients. The cache outlives a call, so it must not be made under inference mode."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), on_device:
        yield
