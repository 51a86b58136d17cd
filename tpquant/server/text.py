"""Turns token ids into text as they come."""

import contextlib
import functools
from typing import Any

import llguidance.hf
from tokenizers.decoders import DecodeStream

_CONTEXT = 4  # tokens before a text, which decide whether it starts with a space
_MOST_HELD = 64  # tokens of broken characters. Each new one has them all decoded again.


class Vocabulary:
    """A tokenizer that only decodes. Encoding changes a tokenizer's settings, which another thread must not see.

    Args:
        size: The model's, which may be larger than the tokenizer's.
        end_tokens: Those that end a reply.
    """

    def __init__(self, tokenizer: Any, size: int, end_tokens: list[int]) -> None:
        self.tokenizer, self.backend, self.size, self.end_tokens = (
            tokenizer,
            tokenizer.backend_tokenizer,
            size,
            end_tokens,
        )
        self._letter = self.backend.encode("a", add_special_tokens=False).ids
        self.special = {
            token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        self._spellings: dict[int, tuple[str, bytes]] = {}

    @functools.cached_property
    def for_grammars(self) -> Any:
        return llguidance.hf.from_tokenizer(
            self.tokenizer, max(self.size, len(self.tokenizer)), self.end_tokens or None
        )

    def spelling(self, token: int) -> tuple[str, bytes]:
        """Returns a token's text and its bytes. Part of a character is written as OpenAI does, as `bytes:\\xe2`."""
        if token not in self._spellings:
            before, after = (self.backend.decode([*self._letter, *ids], False) for ids in ([], [token]))
            text = after[len(before) :]
            data = self.for_grammars.decode_bytes([token]) if "\ufffd" in text else text.encode()
            text = text if data == text.encode() else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
            self._spellings[token] = text, data
        return self._spellings[token]


class Detokenizer:
    """Gives each token's text, and holds back a character that is not complete yet."""

    def __init__(self, vocabulary: Vocabulary, skips_special: bool, before: list[int] | None = None) -> None:
        self._backend, self._skips_special = vocabulary.backend, skips_special
        context = (before or [])[-_CONTEXT:]
        if self._backend.decode(context, skips_special).endswith("\ufffd"):  # it would be given out again
            context = []
        self._stream = DecodeStream(context, skips_special)
        self._held: list[int] = []

    def feed(self, token: int) -> str:
        self._held.append(token)
        # It raises a bare Exception when bytes that are no UTF-8 spoil a character that it has given out.
        with contextlib.suppress(Exception):
            if (text := self._stream.step(self._backend, token)) is not None:
                self._held = []
            if len(self._held) < _MOST_HELD:
                return text or ""
        self._stream = DecodeStream(None, self._skips_special)
        return self.flush()

    def flush(self) -> str:
        held, self._held = self._held, []
        return self._backend.decode(held, self._skips_special)


class StopStrings:
    """Cuts a stream of text before the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""
        self.is_found = False

    def feed(self, text: str) -> str:
        if self.is_found or not self._stops:
            return "" if self.is_found else text
        text = self._held + text
        # The one that ends first, so that it does not matter how the text was cut into tokens.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_found, self._held = True, ""
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
