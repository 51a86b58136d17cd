"""The requests that the server takes, and their limits. Any other field is an error."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, FailFast, Field

from tpquant.server.errors import ApiError

MOST_BODY_BYTES = 8 << 20
MOST_CHOICES = 128
MOST_TOP_LOGPROBS = 20
MOST_LOGPROBS = 1 << 21  # in the reply to one request
MOST_SCHEMA_BYTES = 64 << 10
T = TypeVar("T")
Items = Annotated[list[T], FailFast()]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for whatever they leave at its default."""
        return {name: value for name, value in given.items() if value is not None} if type(given) is dict else given


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Generation(Fields):
    """What completions and chats share."""

    model: str | None = None
    # These label a request, or ask for what it gets anyway.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, str] = {}
    service_tier: Literal["auto", "default"] = "auto"
    # These shape the reply.
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    temperature: float = Field(1.0, ge=0)
    top_p: float = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    stop: Annotated[
        Items[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=32), BeforeValidator(_listed)
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    # As in vLLM:
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    stop_token_ids: Items[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    cache_salt: str = Field("", max_length=1024)
    # Ours:
    logprobs_after_temperature: bool = False


class CompletionRequest(Generation):
    prompt: str | list[Any]
    max_tokens: int = Field(16, ge=0)
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


class TextPart(Fields):
    type: Literal["text"]
    text: str


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai package's copy of them


class ToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0  # left by a client that has joined a stream's pieces


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0)
    parsed: Any = None  # the openai package's copy of the content


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class NamedFunction(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: NamedFunction


class ChatRequest(Generation):
    messages: Items[Message] = Field(min_length=1, max_length=1 << 14)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Items[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = []
    store: Literal[False] = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[Name, bool | int | float | str | None] = Field({}, max_length=32)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class WeightsRequest(Fields):
    path: str = Field(min_length=1, max_length=1024)


Parsed = TypeVar("Parsed", bound=Fields)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        fields = pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        where = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "extra_forbidden":
            raise ApiError(f"{where} is not supported", where, code="unsupported_parameter") from None
        raise ApiError(f"{where}: {first['msg']}", where) from None


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every object in a JSON value, at any depth."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
        waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
