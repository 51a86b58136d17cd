"""Reads a file of text or of prompts, and turns a prompt into token ids."""

import io
import json
from pathlib import Path
from typing import Any

LARGEST_FILE = 64 << 20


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


def read(path: Path) -> list[str]:
    """A prompt on each line that is not blank. In a `.jsonl` file, a line is a string or has a "prompt"."""
    lines = read_text(path).split("\n")
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise ValueError(f"{path} has no prompt")
    is_json = path.suffix.lower() == ".jsonl"
    return [_from_json(line, f"line {number} of {path}") if is_json else line for number, line in numbered]


def _from_json(line: str, where: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON: {error}") from None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise ValueError(f'{where} must be a string, or an object with a "prompt" string')
    return prompt


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    if not (tokens := tokenizer(prompt)["input_ids"]):
        raise ValueError("the prompt is empty")
    return tokens
