"""Reads a file of text or of prompts, and turns a prompt into token ids."""

import io
import json
from pathlib import Path
from typing import Any

from tpquant.engine import limits

LARGEST_FILE = 64 << 20
LONGEST_PROMPT = 1 << 20  # in tokens, for a model that states no context


class Prompt(str):
    """A prompt's text, which knows where it came from."""

    where = "the prompt"


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{path} is larger than {LARGEST_FILE >> 20} MiB; split it")
    try:
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as that ({error})") from None
    if b"\0" in data:
        raise ValueError(f"{path} is not UTF-8 text, since it has zero bytes; save it as that")
    return text


def read(path: Path) -> list[Prompt]:
    """Reads a prompt from each line that is not blank. In a `.jsonl` file, a line is a string or has a "prompt"."""
    prompts, is_json = [], path.suffix.lower() in (".jsonl", ".ndjson")
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if line:
            where = f"line {number} of {path}"
            prompts.append(Prompt(_from_json(line, where) if is_json else line))
            prompts[-1].where = where
    if not prompts:
        raise ValueError(f"{path} has no prompt")
    return prompts


def _from_json(line: str, where: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON: {error}") from None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise ValueError(f'{where} must be a string, or an object with a "prompt" string')
    if not prompt:
        raise ValueError(f"{where} has an empty prompt; remove that line")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        half = ascii(prompt[error.start])
        raise ValueError(f"{where} has {half}, half of a surrogate pair; remove it or add the other half") from None
    return prompt


def encode(tokenizer: Any, prompt: Prompt, context: int | None = None) -> list[int]:
    most = context or LONGEST_PROMPT
    if limits.has_more_tokens(tokenizer, prompt, 2 * most):  # with room for the few that each cut adds
        limit = "this model's context is" if context else "the most for a prompt is"
        raise ValueError(f"{prompt.where} has over {2 * most} tokens, but {limit} {most}")
    if tokenizer.chat_template:
        chat, options = [{"role": "user", "content": str(prompt)}], {"sanitize_control_tokens": True}
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **options)
    if not (tokens := tokenizer(str(prompt))["input_ids"]):
        raise ValueError(f"{prompt.where} is empty")
    return tokens
