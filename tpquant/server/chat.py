"""`/v1/chat/completions`"""

import itertools
import math
import time
from typing import Any

from tpquant.server import grammar, protocol
from tpquant.server.endpoint import Endpoint, Served
from tpquant.server.errors import ApiError
from tpquant.server.prompts import Prompt, tools_of
from tpquant.server.readers import REASONING, TOOL_CALLS, ForcedCallsReader, ParsingReader, PlainReader, Reader
from tpquant.server.replies import Delta, Reply, Token
from tpquant.server.text import Detokenizer


class Chat(Endpoint):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    request: protocol.ChatRequest

    def __init__(self, body: bytes, served: Served) -> None:
        super().__init__(request := protocol.parse(protocol.ChatRequest, body), served)
        if len(limits := {request.max_tokens, request.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; pass one", "max_tokens")
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs", "top_logprobs")
        self._prompt = served.encoder.chat(request)
        self._may_call = bool(request.tools) and request.tool_choice == "auto"
        self._must_call = request.tool_choice not in ("auto", "none")
        self._grammar = self._chosen_grammar()
        self._fits = grammar.checker_of_calls([t.function for t in request.tools if self._may_call], served.vocabulary)
        self._date = time.strftime("-%Y%m%d") if served.encoder.tells_the_date else ""
        top_count, most_calls = request.top_logprobs if request.logprobs else None, math.inf
        if self._may_call and not request.parallel_tool_calls:
            most_calls = 1
        self.prepare([self._prompt], "messages", next(iter(limits), None), top_count, self._grammar, False, most_calls)

    def _chosen_grammar(self) -> grammar.Grammar | None:
        request, vocabulary = self.request, self.served.vocabulary
        shape, functions = grammar.for_format(request.response_format, vocabulary), [t.function for t in request.tools]
        if shape and (self._may_call or self._must_call):
            raise ApiError('with a response_format no tool can be called; pass tool_choice "none"', "response_format")
        remedy = 'Pass tool_choice "required", or name a function'
        if self._may_call and TOOL_CALLS not in (self.served.response_template or {}).get("fields", ()):
            raise ApiError(f"the server cannot parse this model's calls without --response-template. {remedy}", "tools")
        if not self._must_call:
            return shape
        if request.stop:
            raise ApiError("a call that is required cannot end at a stop string", "stop")
        if isinstance(choice := request.tool_choice, protocol.NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            raise ApiError("tool_choice asks for a function that is not among the tools", "tool_choice")
        return grammar.for_calls(functions, choice == "required" and request.parallel_tool_calls, vocabulary)

    def reader(self, prompt: Prompt) -> Reader:
        request, vocabulary, template = self.request, self.served.vocabulary, self.served.response_template
        before = prompt.ids if request.continue_final_message else None
        detokenizer = Detokenizer(vocabulary, request.skip_special_tokens, before)
        if self._must_call:
            return ForcedCallsReader(detokenizer)
        if self._grammar or template is None:
            return PlainReader(detokenizer)
        fields = {name: field for name, field in template["fields"].items() if name != TOOL_CALLS or self._may_call}
        parser = vocabulary.tokenizer.get_response_parser(
            template | {"fields": fields}, prefix=prompt.ids, tools=tools_of(request), token_ids=True
        )
        return ParsingReader(parser, detokenizer, self._fits, vocabulary.special if request.skip_special_tokens else {})

    def response(self, deltas: dict[int, Delta], fingerprint: str, has_usage: bool) -> dict[str, Any]:
        body = super().response(deltas, fingerprint + self._date, has_usage)
        # Where vLLM has them.
        shared = {name: choice.pop(name, None) for choice in body["choices"] for name in _ONCE_A_RESPONSE}
        return body | {name: value for name, value in shared.items() if value is not None}

    def choice(self, reply: Reply, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = (
            {"role": "assistant", "content": None if delta.calls else ""} if delta.is_first else {}
        )
        calls = delta.calls if self.request.stream else [_without_index(call) for call in delta.calls]
        parts = {"content": delta.content, REASONING: delta.reasoning, TOOL_CALLS: calls}
        message |= {name: part for name, part in parts.items() if part}
        logprobs = {"content": [self._scored(token) for token in delta.tokens]} if self.request.logprobs else None
        return {"delta" if self.request.stream else "message": message, "logprobs": logprobs}

    def _scored(self, token: Token) -> dict[str, Any]:
        top = itertools.islice(token.top.items(), self.request.top_logprobs)
        return self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*each) for each in top]}

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        text, data = self.served.vocabulary.spelling(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}


_ONCE_A_RESPONSE = ("prompt_token_ids", "prompt_logprobs")


def _without_index(call: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in call.items() if name != "index"}
