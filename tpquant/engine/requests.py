"""One sequence on its way through a `Generator`."""

import random
from collections import deque

from tpquant.engine.sampling import Sampling


class PageTable:
    """The pages that a request holds in one pool. Those before index `start` have left its window."""

    def __init__(self, start: int = 0) -> None:
        self.start, self.pages = start, deque[int]()

    @property
    def stop(self) -> int:
        return self.start + len(self.pages)


class Request:
    def __init__(self, prompt: list[int], seed: int, sampling: Sampling) -> None:
        self.tokens, self.prompt_length, self.sampling = list(prompt), len(prompt), sampling
        self.id, self.salt = 0, sampling.cache_salt  # only requests with one salt share pages
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[float] = []  # from its second token on
        self.prompt_top_logprobs: list[dict[int, float]] = []
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.reported = 0  # how many new tokens its caller has seen
        self.reused: int | None = None  # how many of its prompt's tokens were found in the cache
        self._random = random.Random(str(seed))  # as an integer, a seed would lose its sign
        self._draws: list[float] = []
        self.digests: list[bytes] = []  # of its tokens, up to the end of each full page
        # While it runs:
        self.draft: list[int] = []  # guesses at its next tokens
        self.tables: list[PageTable] = []  # for each pool
        self.slot = 0  # of its recurrent states
        self.cached = 0  # how many of its tokens, and then of its draft's, those hold
        self.offered = 0  # how many of its pages other requests can find

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def longest(self) -> int:
        return self.prompt_length + self.sampling.max_new_tokens

    @property
    def first_wanted(self) -> int:
        """The first position whose logits it still needs."""
        is_scoring = self.sampling.prompt_logprobs and len(self.prompt_logprobs) < self.prompt_length - 1
        return len(self.prompt_logprobs) if is_scoring else len(self.tokens) - 1

    def inputs(self, start: int, stop: int) -> list[int]:
        known = len(self.tokens)
        return self.tokens[start:stop] + self.draft[max(start - known, 0) : max(stop - known, 0)]

    def draw(self, index: int) -> float:
        """Returns the random number for a new token. Neighbours, preemption and drafts cannot change it."""
        while len(self._draws) <= index:
            self._draws.append(self._random.random())
        return self._draws[index]

    def advance(self, token: int) -> None:
        """Adds a token. What was computed for the draft stays only if that had guessed it."""
        if self.draft[:1] == [token]:
            del self.draft[0]
        else:
            self.draft, self.cached = [], min(self.cached, len(self.tokens))
        self.tokens.append(token)

    def append(self, token: int, logprob: float) -> None:
        self.advance(token)
        self.logprobs.append(logprob)
        if token in self.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.logprobs) == self.sampling.max_new_tokens:
            self.finish_reason = "length"

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error
