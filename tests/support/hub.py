"""A model hub on loopback, which serves local folders to huggingface_hub's own client."""

import contextlib
import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from huggingface_hub import constants

COMMIT = "c0ffee".ljust(40, "0")
GATED, BAD_TOKEN = "acme/gated", "acme/bad-token"
_REFUSALS = {
    GATED: (403, {"X-Error-Code": "GatedRepo"}),
    BAD_TOKEN: (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        data = self._answer()
        step = len(data) // 8 + 1
        for start in range(0, len(data), step):
            time.sleep(self.server.seconds_a_file / 8)
            self.wfile.write(data[start : start + step])

    def _answer(self):
        repo, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.requests.append((self.command, repo, revision, name))
        folder, data = self.server.repos.get(repo), b""
        if folder is None:
            status, headers = _REFUSALS.get(repo, (404, {"X-Error-Code": "RepoNotFound"}))
        elif Path(folder, name).is_file():
            data = Path(folder, name).read_bytes()
            status, headers = 200, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        else:
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for key, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(data)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return data


class Hub(ThreadingHTTPServer):
    """`repos` has a folder for each id, and `requests` each method, id, revision and file name that was asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.requests, self.seconds_a_file = {}, [], 0
        self.url = f"http://127.0.0.1:{self.server_port}"

    def downloads(self):
        return sorted(name for method, _, _, name in self.requests if method == "GET" and name)


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def client_of(url, cache):
    """Points this process's huggingface_hub at `url`. It has read its environment variables already."""
    return mock.patch.multiple(
        constants,
        ENDPOINT=url,
        HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=str(cache),
        HF_HUB_OFFLINE=False,
        HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
    )
