"""Starts `tpquant serve` on loopback, with a tiny model and SmolLM2's tokenizer."""

import contextlib
import http.client
import json
import re
import tempfile
from pathlib import Path

import psutil

from support.models import real_tokenizer, tiny
from support.processes import eventually
from support.ranks import start_command

CONTEXT = 2048
# ChatML, with tools in the way of Hermes.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if greeting %}{{ greeting }}{% endif %}{% endif %}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def small_model(**overrides):
    sizes = {"vocab_size": 49152, "hidden_size": 48, "intermediate_size": 50, "max_position_embeddings": CONTEXT}
    return tiny("llama", **sizes | {"eos_token_id": 2, "initializer_range": 0.3} | overrides)


def save_small_model(folder):
    small_model().save_pretrained(folder)
    real_tokenizer().save_pretrained(folder)
    return folder


class Server:
    def __init__(self, process, log, api_key):
        self.process, self._log, self._api_key = process, log, api_key
        eventually(lambda: "serving" in self.log or not process.is_alive(), 200)
        assert process.is_alive(), self.log
        self.port = int(re.search(r":(\d+)/v1", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}/v1"

    @property
    def log(self):
        return "".join(path.read_text() for path in self._log if path.exists())

    @property
    def ranks(self):
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)

    def client(self):
        import openai

        return openai.OpenAI(base_url=self.url, api_key=self._api_key or "none", max_retries=0, timeout=120)

    def send(self, path, body=None, headers=()):
        """Returns the connection, from which nothing has been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        key = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, key | dict(headers))
        return connection

    def call(self, path, body=None, headers=()):
        """Returns the status and the JSON."""
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def metric(self, name):
        with contextlib.closing(self.send("/metrics")) as connection:
            text = connection.getresponse().read().decode()
        return float(re.search(rf"(?m)^tpquant_{re.escape(name)} (\S+)", text)[1])


@contextlib.contextmanager
def serving(model, *options, api_key=None, environment=None):
    with tempfile.TemporaryDirectory() as directory:
        log, key = [Path(directory, name) for name in ("stdout", "stderr")], ["--api-key", api_key] if api_key else []
        process = start_command(["serve", model, "--port", 0, "--name", "tiny", *key, *options], log, environment)
        try:
            yield Server(process, log, api_key)
        finally:
            process.kill()
            process.join()
