"""Starts servers on loopback, and streams from them with as little work as a client can do."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Streamed(NamedTuple):
    text: str
    tokens: int
    first_seconds: float


class Server(NamedTuple):
    process: subprocess.Popen
    port: int

    def send(self, path: str, body: dict[str, Any] | bytes | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
        return connection

    def chat(self, **request: Any) -> Streamed:
        start, pieces, times, tokens = time.perf_counter(), [], [], 0
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        with contextlib.closing(self.send("/v1/chat/completions", request)) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                assert "error" not in chunk, chunk
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                pieces += [choice["delta"].get("content") or "" for choice in chunk["choices"]]
                times.append(time.perf_counter())
        return Streamed("".join(pieces), tokens, times[0] - start)


@contextlib.contextmanager
def serving(program: str, *arguments: object) -> Iterator[Server]:
    """Runs `tpquant serve` or `transformers serve`, and waits until it answers."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name(program), "serve", *arguments, "--host", "127.0.0.1", "--port", port]
    with subprocess.Popen([*map(str, command)]) as process:
        try:
            server = Server(process, port)
            while not _is_healthy(server):
                assert process.poll() is None, f"{program} serve did not start"
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Server) -> bool:
    with contextlib.suppress(ConnectionError), contextlib.closing(server.send("/health")) as connection:
        return connection.getresponse().status == 200
    return False
