"""Reads a reply's tokens as its parts: content, reasoning and tool calls."""

import functools
import json
from collections.abc import Callable
from typing import Any, Protocol

from transformers.utils.chat_parsing import ResponseParser

from tpquant.server.text import Detokenizer

CONTENT, REASONING, TOOL_CALLS = "content", "reasoning_content", "tool_calls"
Part = tuple[str, Any]  # one of those, with some text or one call's `name` and `arguments`
_TEXT_FIELDS = {CONTENT: CONTENT, REASONING: REASONING, "reasoning": REASONING, "thinking": REASONING}


class Reader(Protocol):
    def feed(self, token: int) -> list[Part]: ...

    def flush(self) -> list[Part]: ...


class PlainReader:
    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    def feed(self, token: int) -> list[Part]:
        return [(CONTENT, self._detokenizer.feed(token))]

    def flush(self) -> list[Part]:
        return [(CONTENT, self._detokenizer.flush())]


class ForcedCallsReader:
    """For a reply that `grammar.for_calls` has shaped. One that is cut short is content."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer, self._text = detokenizer, ""

    def feed(self, token: int) -> list[Part]:
        self._text += self._detokenizer.feed(token)
        return []

    def flush(self) -> list[Part]:
        text = self._text + self._detokenizer.flush()
        try:
            return [(TOOL_CALLS, _function(call)) for call in json.loads(text)]
        except (ValueError, RecursionError):
            return [(CONTENT, text)]


class ParsingReader:
    """For a reply in the model's own format. From a tool call that cannot be parsed onwards, all is content.

    Args:
        fits: Whether a call is valid. One that is not counts as not parsed.
        skipped: The text of each special token that is to be left out, by id.
    """

    def __init__(
        self, parser: ResponseParser, detokenizer: Detokenizer, fits: Callable[[Any], bool], skipped: dict[int, str]
    ) -> None:
        self._fits, self._skipped, self._seen = fits, skipped, set[str]()
        self._parser: ResponseParser | None = parser
        self._detokenizer, self._unsent = detokenizer, ""

    def feed(self, token: int) -> list[Part]:
        self._unsent += self._detokenizer.feed(token)
        self._seen |= {self._skipped[token]} if token in self._skipped else set()
        return self._parts(lambda parser: parser.feed([token]))

    def flush(self) -> list[Part]:
        self._unsent += self._detokenizer.flush()
        return self._parts(lambda parser: parser.finalize()[1])

    def _parts(self, events_of: Any) -> list[Part]:
        parts: list[Part] = []
        try:
            for event in events_of(self._parser) if self._parser else ():
                if event["type"] == "region_chunk" and event["field"] in _TEXT_FIELDS:
                    if text := functools.reduce(lambda text, each: text.replace(each, ""), self._seen, event["text"]):
                        parts.append((_TEXT_FIELDS[event["field"]], text))
                        self._unsent = self._unsent.partition(text)[2]
                elif event["type"] == "region_close" and event["field"] == TOOL_CALLS:
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    if not all(map(self._fits, functions := [_function(call["function"]) for call in calls])):
                        raise ValueError("a call does not fit its schema")
                    parts += [(TOOL_CALLS, function) for function in functions]
                    self._unsent = ""
        except Exception:  # a model can write anything
            self._parser = None
        if self._parser is None:
            parts, self._unsent = [*parts, (CONTENT, self._unsent)], ""
        return parts


def _function(call: dict[str, Any]) -> dict[str, str]:
    name, arguments = call["name"], call["arguments"]
    if not isinstance(name, str):
        raise TypeError("a tool's name is a string")
    return {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
