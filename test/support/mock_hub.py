"""A Hugging Face hub on loopback, which serves folders as the commits of repositories.

python test/support/mock_hub.py FOLDER HUB_ID [--port PORT] [--no-listing] [--token TOKEN]
"""

import argparse
import contextlib
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/(?P<id>[^/]+/[^/]+)(/(?P<what>revision|tree)/(?P<revision>[^/]+)(/(?P<path>.*))?)?")
_FILE = re.compile(r"/(?P<id>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.listing = True  # False: a mirror that has only the files, and nothing under /api
        self.knows_commits = True  # False: it gives files only by the name of a branch
        self.is_failing = False  # True: every request gets a server error
        self.tokens = {}  # of the gated repositories, by hub id
        self.requests = []  # (method, path)
        self.before_request = lambda path: None
        self.commits, self.branches = {}, {}

    def publish(self, hub_id, folder, branch="main"):
        """Moves a branch to a new commit, which has the folder's files. Returns the commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits.setdefault(hub_id, {})[commit] = Path(folder)
        self.branches.setdefault(hub_id, {})[branch] = commit
        return commit

    def downloads(self):
        """The names of the files that have been sent."""
        return {file["path"] for method, path in self.requests if method == "GET" and (file := _FILE.fullmatch(path))}

    def stop(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def mock_hub(cache):
    """Starts a hub, and has this process use it, with this cache and no token."""
    from huggingface_hub import constants
    from transformers.utils import hub as client

    hub = MockHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    with (
        mock.patch.multiple(constants, **settings),
        mock.patch.object(client.hf_api(), "endpoint", hub.url),
        mock.patch.dict("os.environ", DISABLE_SAFETENSORS_CONVERSION="1"),  # which is a service on another host
    ):
        try:
            yield hub
        finally:
            hub.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        hub.before_request(path)
        if hub.is_failing:
            return self._reply(503)
        asked = (hub.listing and _API.fullmatch(path)) or _FILE.fullmatch(path)
        if not asked:
            return self._reply(404)
        hub_id, revision, name = asked["id"], unquote(asked["revision"] or "main"), unquote(asked["path"] or "")
        if hub_id not in hub.commits:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches[hub_id].get(revision, revision if hub.knows_commits else None)
        if commit not in hub.commits[hub_id]:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[hub_id][commit]
        files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        if asked.re is _API:
            return self._describe(hub_id, commit, files, name, is_tree=asked["what"] == "tree")
        if hub_id in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[hub_id]}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self._reply(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}, files[name].stat().st_size)
        if self.command == "GET":
            with files[name].open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    do_HEAD = do_GET

    def _describe(self, hub_id, commit, files, within, is_tree):
        value = {"id": hub_id, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if is_tree:
            value = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _digest(file)}
                for name, file in files.items()
                if name.startswith(within)
            ]
        if not value:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        body = json.dumps(value).encode()
        self._reply(200, {"Content-Type": "application/json"}, len(body))
        self.wfile.write(body)

    def _reply(self, status, headers=None, size=0):
        self.send_response(status)
        for name, value in {"Content-Length": str(size), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def _digest(file):
    status = file.stat()
    return hashlib.sha1(f"{file} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


def main():
    parser = argparse.ArgumentParser(description="Serves a folder as a model on a hub. Clients set HF_ENDPOINT.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("hub_id", help="such as someone/model")
    parser.add_argument("--port", type=int, default=0, help="by default a free one")
    parser.add_argument("--no-listing", action="store_true", help="serve only files, as some mirrors do")
    parser.add_argument("--token", help="make it a gated repository")
    arguments = parser.parse_args()
    hub = MockHub(arguments.port)
    hub.listing = not arguments.no_listing
    hub.tokens = {arguments.hub_id: arguments.token} if arguments.token else {}
    hub.publish(arguments.hub_id, arguments.folder)
    print(f"HF_ENDPOINT={hub.url}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        hub.serve_forever()


if __name__ == "__main__":
    main()
