"""What a user asks for, checked before any work."""

import numbers
import operator
import random
from collections import deque
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sampling:
    """What all requests of one call share."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop_token_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, minimum=1)
        check_count("top_k", self.top_k, minimum=0)
        if not isinstance(self.top_p, numbers.Real):
            raise TypeError(f"top_p must be a number; got {self.top_p!r}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1; got {self.top_p}")


class PageTable:
    """The pages that a request holds in one pool. Those before index `start` have left its window."""

    def __init__(self, start: int = 0) -> None:
        self.start, self.pages = start, deque[int]()

    @property
    def stop(self) -> int:
        return self.start + len(self.pages)


class Request:
    """One sequence on its way."""

    def __init__(self, prompt: list[int], seed: int) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.logprobs: list[float] = []
        self.finish_reason: str | None = None
        # One number is drawn for each new token, so neighbours and preemption change nothing.
        self.random = random.Random(str(seed))  # as an integer, a seed would lose its sign
        self.digests: list[bytes] = []  # of its tokens, up to the end of each full page
        # While it runs:
        self.tables: list[PageTable] = []  # for each pool
        self.slot = 0  # of its recurrent states
        self.cached = 0  # how many of its tokens those hold

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def append(self, token: int, logprob: float, sampling: Sampling) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.logprobs) == sampling.max_new_tokens:
            self.finish_reason = "length"


def check_count(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}")


def integers(name: str, values: Any) -> list[int]:
    """Returns the integers in a list, or in a tensor or array of one dim."""
    try:
        return [operator.index(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]
    except TypeError:
        raise TypeError(f"{name} must be a list of integers; got {values!r:.80}") from None


def token_ids(name: str, values: Any, vocabulary: int) -> list[int]:
    ids = integers(name, values)
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise ValueError(f"{name} has the token id {outside[0]}, but the vocabulary goes from 0 to {vocabulary - 1}")
    return ids


def checked_prompts(prompts: Any, vocabulary: int) -> list[list[int]]:
    if isinstance(prompts, (str, bytes)) or not hasattr(prompts, "__iter__") or hasattr(prompts, "keys"):
        raise TypeError(f"prompts must be a list of prompts, each a list of token ids; got {prompts!r:.80}")
    checked = [token_ids(f"prompt {index}", prompt, vocabulary) for index, prompt in enumerate(prompts)]
    if [] in checked:
        raise ValueError(f"prompt {checked.index([])} is empty")
    return checked
