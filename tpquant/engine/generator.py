"""`Generator`: the loop of scheduling, running and sampling."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant.comm.group import Group
from tpquant.engine import limits, sampler
from tpquant.engine.agreement import Call, agreed_requests, least, ranks_of
from tpquant.engine.pages import Pages
from tpquant.engine.requests import Request, check_count
from tpquant.engine.runner import Runner, fingerprint
from tpquant.engine.scheduler import Scheduler
from tpquant.invariant.apply import invariant_for_now
from tpquant.invariant.recognition import FAMILIES
from tpquant.kernels.functions import PAGE

# A longer prompt is split, which bounds a step's memory and how long others wait for their next token.
STEP_TOKENS = {"cpu": 512, "cuda": 4096}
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
    """Generates for many prompts at once, with a transformers model in any format. Every rank makes the same calls.

    Under an exact preset, a request's tokens and log-probabilities depend only on its prompt and its seed.

    Args:
        max_batch: How many requests run at a time. The others wait their turn.
        cache_tokens: How many tokens' keys and values the cache holds. By default, what a call could need, up to half
            of the memory.
    """

    def __init__(self, model: nn.Module, max_batch: int = 32, cache_tokens: int | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Generator takes a transformers language model; got {type(model).__name__}")
        check_count("max_batch", max_batch, least=1)
        if cache_tokens is not None:
            check_count("cache_tokens", cache_tokens, least=1)
        self._model = limits.language_model(model)
        if self._model is None:
            raise ValueError(
                f"a Generator cannot page this {type(model).__name__}. It takes the causal language models of "
                f"{', '.join(FAMILIES)}; for others, call the model's own generate"
            )
        self._max_batch, self._cache_tokens = max_batch, cache_tokens
        self._runner: Runner | None = None
        self._fingerprint: list[Any] = []
        self._groups: list[Group] = []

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
        """A `Completion` for each prompt, in order. Each has `token_ids`, `logprobs` and `finish_reason`.

        Args:
            prompts: Lists of token ids, of any lengths.
            temperature: 0 is greedy.
            top_k: Sample among this many of the likeliest tokens; 0 takes all.
            top_p: Then among the fewest whose probabilities add up to this share.
            seeds: One for each prompt. By default they come from torch's random state on the first rank.
            stop_token_ids: By default the model's own.
        """
        call = Call(prompts, max_new_tokens, temperature, top_k, top_p, seeds, stop_token_ids)
        return [_completion(request) for request in self._complete(call)]

    def close(self) -> None:
        """Frees the cache and the graphs until the next call. On GPUs, do this before `destroy_process_group`."""
        if self._runner is not None:
            self._runner.graphs.close()
        self._runner = None

    def _complete(self, call: Call, on_step: OnStep | None = None) -> list[Request]:
        model = self._model
        if (current := fingerprint(model)) != self._fingerprint:
            self._fingerprint, self._groups = current, ranks_of(model)
            self.close()
        groups = self._groups
        requests, sampling = agreed_requests(model, groups, call, (self._max_batch, self._cache_tokens))
        if not requests:
            return []
        runner = self._runner_for([len(request.tokens) + sampling.max_new_tokens for request in requests])
        # No page outlives a call, so none can be stale after the weights change.
        pages = Pages(runner.cache.pages, PAGE)
        scheduler = Scheduler(requests, pages, self._max_batch, STEP_TOKENS.get(runner.device.type, STEP_TOKENS["cpu"]))
        with _inferring(model, runner.device), invariant_for_now(model):
            while chunks := scheduler.next_step():
                ready, logits = [chunk.request for chunk in chunks if chunk.reaches_the_end], runner.logits(chunks)
                if ready:
                    sampler.extend(ready, logits, sampling, groups)
                    if on_step:
                        on_step(ready)
        return requests

    def _runner_for(self, lengths: list[int]) -> Runner:
        """The last call's, unless that is too small or was made for a model that has changed on some rank."""
        longest, context = max(lengths), limits.invariant_length(self._model)
        too_long = f"prompt {lengths.index(longest)} and its new tokens come to {longest}"
        if context and longest > context:
            raise ValueError(f"{too_long}, but this model's context is {context}. Lower max_new_tokens")
        counts = sorted((math.ceil(length / PAGE) for length in lengths), reverse=True)[: self._max_batch]
        pages = math.ceil(self._cache_tokens / PAGE) if self._cache_tokens else self._default_pages(sum(counts))
        if counts[0] > pages:
            raise ValueError(f"{too_long}, but the cache holds {pages * PAGE}. Raise cache_tokens")
        runner = self._runner
        fits = runner is not None and runner.cache.pages >= pages
        if not least(fits, self._groups):
            self.close()
            most_of_one = min(pages, math.ceil(context / PAGE)) if context else pages
            self._runner = Runner(self._model, self._groups, pages, most_of_one)
        assert self._runner is not None
        return self._runner

    def _default_pages(self, needed: int) -> int:
        held = least(self._runner.cache.pages if self._runner else 0, self._groups)
        if needed <= held:
            return held
        ranks = math.prod(group.size for group in self._groups)
        affordable = least(limits.affordable_tokens(self._model, ranks) // PAGE, self._groups)
        # With room to spare, since a new cache needs new graphs.
        return max(held, min(1 << needed.bit_length(), affordable))


def _completion(request: Request) -> Completion:
    assert request.finish_reason is not None
    logprobs = torch.tensor(request.logprobs, dtype=torch.float32, device="cpu")
    return Completion(request.new_tokens, logprobs, request.finish_reason)


@contextlib.contextmanager
def _inferring(model: nn.Module, device: torch.device) -> Iterator[None]:
    """With no dropout and no gradients. The cache outlives a call, so it must not be made under inference mode."""
    training = [module for module in model.modules() if module.training]
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    try:
        for module in training:
            module.training = False
        with torch.inference_mode(False), torch.no_grad(), on_device:
            yield
    finally:
        for module in training:
            module.training = True
