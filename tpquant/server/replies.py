"""Follows one sequence of a request from tokens to text, whichever endpoint asked for it."""

import dataclasses
import hashlib
from typing import Any

from tpquant.engine.results import Update
from tpquant.server.prompts import Prompt
from tpquant.server.protocol import Generation
from tpquant.server.readers import CONTENT, REASONING, Part, Reader
from tpquant.server.text import StopStrings

_LOWEST = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in


@dataclasses.dataclass
class Token:
    id: int
    logprob: float | None  # None for a prompt's first
    top: dict[int, float]
    offset: int = 0  # in the reply's content


@dataclasses.dataclass
class Delta:
    """What is new in a reply. A stream sends each, and any other response their sum."""

    is_first: bool = False
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tokens: list[Token] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, other: "Delta") -> None:
        self.content, self.reasoning = self.content + other.content, self.reasoning + other.reasoning
        self.calls += other.calls
        self.tokens += other.tokens
        self.finish_reason = other.finish_reason


class Reply:
    """One choice. It takes a token at a time, so nothing depends on how many come in a step, or after a stop string.

    Args:
        end_tokens: They end the reply, and are no part of its text.
        most_tokens: The `Generator` has this limit too, unless it is 0.
    """

    def __init__(
        self,
        prompt: Prompt,
        reader: Reader,
        request: Generation,
        end_tokens: list[int],
        most_tokens: int,
        most_calls: float,
    ) -> None:
        self.prompt, self.scored_prompt = prompt, list[Token]()
        self.count = self.cached_tokens = 0
        self.finish_reason: str | None = None
        self._reader, self._stops, self._end_tokens = reader, StopStrings(request.stop), end_tokens
        self._least_tokens = request.min_tokens
        self._most_tokens, self._most_calls = most_tokens, most_calls
        self._characters = self._calls = 0
        self._tokens: list[int] = []

    def take(self, update: Update) -> Delta:
        delta, self.cached_tokens = Delta(is_first=not self.count), update.cached_tokens
        if update.prompt_logprobs is not None:
            scored = _tokens(self.prompt.ids[1:], update.prompt_logprobs.tolist(), update.prompt_top_logprobs)
            self.scored_prompt = [Token(self.prompt.ids[0], None, {}), *scored]
        reason = update.finish_reason if self._most_tokens else "length"
        for token in _tokens(update.token_ids, update.logprobs.tolist(), update.top_logprobs)[: self._most_tokens]:
            token.offset, self.count = self._characters, self.count + 1
            delta.tokens.append(token)
            self._tokens.append(token.id)
            if token.id not in self._end_tokens:
                self._add(self._reader.feed(token.id), delta)
            if self._stops.is_found or self._calls >= self._most_calls:
                break
        else:
            if reason is None:
                return delta
            self._add(self._reader.flush(), delta)
        delta.content += self._stops.flush()
        reason = "stop" if self._stops.is_found or self._calls >= self._most_calls else reason
        delta.finish_reason = self.finish_reason = "tool_calls" if self._calls and reason == "stop" else reason
        return delta

    def _add(self, parts: list[Part], delta: Delta) -> None:
        for kind, value in parts:
            if kind == CONTENT:
                delta.content += self._stops.feed(value) if self.count > self._least_tokens else value
                self._characters += len(value)
            elif kind == REASONING:
                delta.reasoning += value
            elif self._calls < self._most_calls and not self._stops.is_found:
                delta.calls.append({"index": self._calls, "id": self._call_id(), "type": "function", "function": value})
                self._calls += 1

    def _call_id(self) -> str:
        """The id goes into the next prompt, where a random one would change the reply. Mistral wants 9 characters."""
        return hashlib.sha256(repr((self.prompt.ids, self._tokens, self._calls)).encode()).hexdigest()[:9]


def _tokens(ids: list[int], logprobs: list[float], tops: list[dict[int, float]] | None) -> list[Token]:
    tops = [{token: _finite(value) for token, value in top.items()} for top in tops or [{}] * len(ids)]
    return [Token(token, _finite(logprob), top) for token, logprob, top in zip(ids, logprobs, tops)]


def _finite(logprob: float) -> float:
    return _LOWEST if logprob == float("-inf") else logprob
