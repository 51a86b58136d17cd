"""From tokens to text and tool calls. A random model writes none of these by itself, so the tokens are given."""

import json

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.models import real_tokenizer
from support.server import RESPONSE_TEMPLATE, TEMPLATE

from tpquant.engine.results import Update
from tpquant.server.chat import Chat
from tpquant.server.endpoint import Served
from tpquant.server.errors import ApiError
from tpquant.server.prompts import Encoder
from tpquant.server.replies import Delta
from tpquant.server.text import Detokenizer, StopStrings, Vocabulary

TOOLS = {"tools": [{"type": "function", "function": {"name": "weather"}}]}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def strict(properties):
    function = {"name": "weather", "strict": True, "parameters": {"properties": properties}}
    return {"tools": [{"type": "function", "function": function}]}


@pytest.fixture(scope="module")
def served():
    words = real_tokenizer()
    words.chat_template = TEMPLATE
    return Served("tiny", 999, 9, Encoder(words, 999), Vocabulary(words, 49152, [2]), RESPONSE_TEMPLATE, {})


def reply_to(served, text, at_once=1, **request):
    chat = Chat(json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | request).encode(), served)
    tokens, whole = [*served.vocabulary.tokenizer(text).input_ids, 2], Delta(is_first=True)
    for start in range(0, len(tokens), at_once):
        ids, reason = tokens[start : start + at_once], "stop" if start + at_once >= len(tokens) else None
        if not whole.finish_reason:
            whole.extend(chat.replies[0].take(Update(0, ids, torch.zeros(len(ids)), reason, None, None, None, 0, None)))
    return chat.response({0: whole}, "", has_usage=True)


@pytest.mark.parametrize(
    ("text", "request_", "content", "calls", "reason"),
    [
        (f"<think>Hm 🙂</think>Look.{CALL}{CALL}", TOOLS, "Look.", 2, "tool_calls"),
        (CALL * 2, TOOLS | {"parallel_tool_calls": False}, None, 1, "tool_calls"),
        (CALL, TOOLS | {"tool_choice": "none"}, CALL, 0, "stop"),
        ("So <tool_call>{oops</tool_call> yes", TOOLS, "So <tool_call>{oops</tool_call> yes", 0, "stop"),
        (CALL, strict({"days": {"type": "integer"}, "city": {"type": "string"}}), None, 1, "tool_calls"),
        (CALL, strict({"city": {"type": "integer"}}), CALL, 0, "stop"),
        ("One<|im_start|> two", {}, "One two", 0, "stop"),
        (CALL[:-15], TOOLS, CALL[:-15], 0, "stop"),
        (f"One two three{CALL}", TOOLS | {"stop": "wo th"}, "One t", 0, "stop"),
    ],
)
def test_a_reply_is_split_into_its_parts(served, text, request_, content, calls, reason):
    response = reply_to(served, text, **request_)
    (choice,) = response["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, reason)
    assert choice["message"].get("reasoning_content") == ("Hm 🙂" if "<think>" in text else None)
    made = choice["message"].get("tool_calls", [])
    assert [call["function"] for call in made] == [{"name": "weather", "arguments": '{"city": "Oslo"}'}] * calls
    assert len({call["id"] for call in made}) == calls
    in_bursts = reply_to(served, text, 7, **request_)  # as with a draft
    assert (in_bursts["choices"], in_bursts["usage"]) == (response["choices"], response["usage"])


def test_tools_that_cannot_be_shown_or_parsed_are_refused(served):
    with pytest.raises(ApiError, match="does not show it the tools"):
        reply_to(served._replace(encoder=Encoder(real_tokenizer(), 999)), "", **TOOLS)
    with pytest.raises(ApiError, match="cannot parse"):
        reply_to(served._replace(response_template=None), "", **TOOLS)


@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49200), max_size=12), skips=st.booleans())
def test_streamed_text_is_the_whole_text(served, tokens, skips):
    detokenizer = Detokenizer(served.vocabulary, skips)
    assert "".join([*map(detokenizer.feed, tokens), detokenizer.flush()]) == served.vocabulary.backend.decode(
        tokens, skips
    )


def test_bytes_that_are_no_utf8_do_not_end_a_stream():
    words = ["a", "<0x0A>", "<0xE2>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: at for at, word in enumerate(words)}, []))
    backend.decoder = tokenizers.decoders.ByteFallback()
    vocabulary = Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), 3, [])
    assert "".join(map(Detokenizer(vocabulary, True).feed, [1, 2, 0, 0])) == "\n\ufffdaa"


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_a_stop_string_is_found_however_the_text_is_cut(pieces, stops):
    text, cutter = "".join(pieces), StopStrings(stops)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    assert ("".join([*map(cutter.feed, pieces), cutter.flush()]), cutter.is_found) == (text, end is not None)
