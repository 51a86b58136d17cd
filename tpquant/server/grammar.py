"""Structured output: holds a reply to a JSON schema, or to a call of one of some tools, with llguidance."""

import json
from typing import Any

import torch
from llguidance import LLMatcher, LLParserLimits
from torch import Tensor

from tpquant.server.errors import ApiError
from tpquant.server.protocol import MOST_SCHEMA_BYTES, Function, ResponseFormat
from tpquant.server.text import Vocabulary

# With free whitespace a model can go on for ever. These also replace any options that a schema brings.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class Grammar:
    """A `Generator`'s `allowed_tokens`, for one sequence."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size, self._seen = matcher, size, 0

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def __call__(self, tokens: list[int]) -> Tensor:
        self._matcher.consume_tokens(tokens[self._seen :])
        self._seen = len(tokens)
        allowed = bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_error():
            raise ApiError(f"the schema could not be followed: {self._matcher.get_error()[:500]}")
        return torch.frombuffer(allowed, dtype=torch.uint8)[: self._size] != 0


def for_format(wanted: ResponseFormat, vocabulary: Vocabulary) -> Grammar | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError('response_format.json_schema goes with the type "json_schema"', "response_format")
    if wanted.type == "text":
        return None
    schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
    return _compiled(f"start: {_rule(schema)}", vocabulary, "response_format")


def for_calls(functions: list[Function], allows_several: bool, vocabulary: Vocabulary) -> Grammar:
    """Returns the grammar of a JSON list of objects, each with a function's `name` and its `arguments`."""
    rules = ['start: "[" call (", " call)* "]"' if allows_several else 'start: "[" call "]"']
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": {json.dumps(function.name)}, "arguments": ')
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_rule({'type': 'object'} | function.parameters)}")
    return _compiled("\n".join(rules), vocabulary, "tools")


def _rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _OPTIONS)}"


def _compiled(lark: str, vocabulary: Vocabulary, param: str) -> Grammar:
    if len(lark) > MOST_SCHEMA_BYTES:
        raise ApiError(f"{param} has over {MOST_SCHEMA_BYTES} bytes of JSON schema", param)
    if not vocabulary.end_tokens:
        raise ApiError("this model has no end token, so it cannot follow a schema", param)
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary.for_grammars, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    if matcher.is_error():
        raise ApiError(f"{param} has a schema that cannot be enforced: {matcher.get_error()[:500]}", param)
    return Grammar(matcher, vocabulary.size)
