"""Structured output: holds a reply to a JSON schema, or to a call of one of some tools, with llguidance."""

import json
from collections.abc import Callable
from typing import Any

import torch
from llguidance import LLMatcher, LLParserLimits
from torch import Tensor

from tpquant.server.errors import ApiError
from tpquant.server.protocol import MOST_SCHEMA_BYTES, Function, ResponseFormat, objects_in
from tpquant.server.text import Vocabulary

# With free whitespace a model can go on for ever. These also replace any options that a schema brings.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_MOST_ITEMS, _MOST_REFERENCES = 20_000, 256


class Grammar:
    """A `Generator`'s `allowed_tokens`, for one sequence."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size, self._seen = matcher, size, 0

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def accepts(self, tokens: list[int]) -> bool:
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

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
    _check_size(schema, "response_format")
    return _compiled(f"start: {_rule(schema)}", vocabulary, "response_format")


def for_calls(functions: list[Function], allows_several: bool, vocabulary: Vocabulary) -> Grammar:
    """Returns the grammar of a JSON list of objects, each with a function's `name` and its `arguments`."""
    _check_size([function.parameters for function in functions], "tools")
    rules = ['start: "[" call (", " call)* "]"' if allows_several else 'start: "[" call "]"']
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": {json.dumps(function.name)}, "arguments": ')
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_rule({'type': 'object'} | function.parameters)}")
    return _compiled("\n".join(rules), vocabulary, "tools")


def checker_of_calls(functions: list[Function], vocabulary: Vocabulary) -> Callable[[dict[str, str]], bool]:
    """Returns a test of whether a call that the model has made freely fits its function, if that is `strict`."""
    strict = {function.name: function for function in functions if function.strict}
    grammar = for_calls(list(strict.values()), False, vocabulary) if strict else None

    def fits(call: dict[str, str]) -> bool:
        if grammar is None or call["name"] not in strict:
            return True
        # A grammar takes an object's keys in its schema's order only.
        orders = [part["properties"] for part in objects_in(strict[call["name"]].parameters) if "properties" in part]

        def in_order(fields: dict[str, Any]) -> dict[str, Any]:
            order = next(
                (order for order in orders if isinstance(order, dict) and fields.keys() <= order.keys()), fields
            )
            return {name: fields[name] for name in order if name in fields}

        whole = [{"name": call["name"], "arguments": json.loads(call["arguments"], object_hook=in_order)}]
        return grammar.accepts(vocabulary.for_grammars.tokenize_str(json.dumps(whole, ensure_ascii=False)))

    return fits


def _check_size(schemas: Any, param: str) -> None:
    """llguidance spells out each item of a bounded array, and follows references by recursion, with no limit."""
    parts = list(objects_in(schemas))
    bounds = [part.get(name) for part in parts for name in ("minItems", "maxItems", "minProperties", "maxProperties")]
    if sum(abs(bound) for bound in bounds if isinstance(bound, int | float)) > _MOST_ITEMS:
        raise ApiError(f"the bounds on items and properties in {param} come to over {_MOST_ITEMS}", param)
    if sum("$ref" in part for part in parts) > _MOST_REFERENCES:
        raise ApiError(f"{param} has over {_MOST_REFERENCES} uses of $ref", param)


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
