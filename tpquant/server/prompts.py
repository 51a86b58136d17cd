"""Turns a request's prompts or messages into token ids."""

import inspect
import json
from typing import Any, NamedTuple

import jinja2
import pydantic_core
from transformers.utils.chat_template_utils import _get_template_variables

from tpquant.engine import limits
from tpquant.server.errors import ApiError
from tpquant.server.protocol import ChatRequest, CompletionRequest, Message, objects_in


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None  # if it came as that, and then with each token's place in it
    offsets: list[int] | None = None


class Encoder:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._added_tokens = [token for token in tokenizer.get_added_vocab() if token.strip()]
        # A request may set a template's variables, but no option of the call, and nothing that the call sets itself.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map}
        self._reserved |= {"self", "messages", "conversations", "raise_exception", "strftime_now", "range", "namespace"}
        self.tells_the_date = "strftime_now" in str(tokenizer.chat_template)
        tokenizer("")  # the first call settles its settings, after which threads only read them

    def too_long(self, count: int | str, param: str) -> ApiError:
        message = f"This model's maximum context length is {self._context} tokens, but the request needs {count}"
        return ApiError(message, param, code="context_length_exceeded")

    def prompts(self, request: CompletionRequest, most: int) -> list[Prompt]:
        """A raw prompt is all its caller's, so the control tokens in it count as such."""
        given = request.prompt
        is_one = isinstance(given, str) or (given and type(given[0]) is int)
        prompts = [given] if is_one else given
        if not 0 < len(prompts) <= most:
            raise ApiError(f"with this n, prompt must hold from 1 to {most} prompts; got {len(prompts)}", "prompt")
        return [self._prompt(prompt, request.add_special_tokens) for prompt in prompts]

    def _prompt(self, prompt: Any, adds_special_tokens: bool) -> Prompt:
        if isinstance(prompt, str):
            self._check_length(prompt, "prompt")
            encoded = self._tokenizer(prompt, add_special_tokens=adds_special_tokens, return_offsets_mapping=True)
            return Prompt(encoded["input_ids"], prompt, [start for start, _ in encoded["offset_mapping"]])
        if isinstance(prompt, list) and len(prompt) > self._context:
            raise self.too_long(len(prompt), "prompt")
        if not (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
            raise ApiError("prompt must be a string, a list of token ids, or a list of either", "prompt")
        return Prompt(prompt)

    def chat(self, request: ChatRequest) -> Prompt:
        """Only the template writes control tokens. Where a message or a tool spells one, that stays text."""
        if not self._tokenizer.chat_template:
            raise ApiError("this model has no chat template. Use /v1/completions, or serve it with --chat-template")
        messages, tools = [_as_dict(message) for message in request.messages], tools_of(request)
        variables = self._variables(request, tools)
        self._check_length(json.dumps([messages, tools, variables], ensure_ascii=False), "messages", slack=8)
        # transformers protects the values of a dict, and not its keys.
        keys = "\n".join({key for part in objects_in([messages, tools]) for key in part})
        if any(token in keys for token in self._added_tokens):
            raise ApiError("a key in a tool's schema or arguments spells one of the model's control tokens", "tools")
        adds_prompt = request.add_generation_prompt
        options = {"add_generation_prompt": not request.continue_final_message if adds_prompt is None else adds_prompt}
        options |= {"continue_final_message": request.continue_final_message, **variables}
        text = self._render(messages, tools=tools, tokenize=False, **options)
        if tools and text == self._render(messages, tokenize=False, **options):
            raise ApiError("this model's chat template does not show it the tools; see --chat-template", "tools")
        self._check_length(text, "messages")
        return Prompt(self._render(messages, tools=tools, sanitize_control_tokens=True, return_dict=False, **options))

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ApiError(f"the model's chat template refuses these messages: {error!s:.500}", "messages") from None

    def _variables(self, request: ChatRequest, tools: Any) -> dict[str, Any]:
        effort = {} if request.reasoning_effort is None else {"reasoning_effort": request.reasoning_effort}
        variables, template = request.chat_template_kwargs | effort, self._tokenizer.get_chat_template(None, tools)
        for name in variables:
            if name in self._reserved or name.endswith("_token") or name not in _get_template_variables(template):
                param = name if name in effort else "chat_template_kwargs"
                raise ApiError(f"{name} is not a setting of this model's chat template", param)
        return variables

    def _check_length(self, text: str, param: str, slack: int = 2) -> None:
        if limits.has_more_tokens(self._tokenizer, text, slack * self._context):
            raise self.too_long("far more", param)


def tools_of(request: ChatRequest) -> list[dict[str, Any]] | None:
    return [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in request.tools] or None


def _as_dict(message: Message) -> dict[str, Any]:
    """Returns a message as transformers' templates take it."""
    fields = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    role = "system" if message.role == "developer" else message.role
    fields = {"role": role, "content": "\n".join(part.text for part in message.content), **fields}
    if "content" not in message.model_fields_set and role != "assistant":
        raise ApiError(f"a {message.role} message needs content", "messages")
    for call in message.tool_calls:
        try:
            arguments = pydantic_core.from_json(call.function.arguments or "{}", allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"a tool call's arguments are not valid JSON: {error}", "messages") from None
        function = {"name": call.function.name, "arguments": arguments}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return fields
