"""A stand-in for the Hugging Face Hub on the loopback interface."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

MAIN_COMMIT = "a" * 40


class HubServer(ThreadingHTTPServer):
    """Serves `files`, which maps (repository, revision, file name) to bytes.

    Attributes:
        error_status: If set, the status of every response.
        corrupt_body: A function that is applied to a file's bytes after its headers are computed.
        requests: The (method, path) of each request.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.error_status, self.corrupt_body = {}, [], None, bytes

    def count_downloads(self):
        return sum(method == "GET" and "/resolve/" in path for method, path in self.requests)


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(resolve|tree)/([^/?]+)/?([^?]*).*", self.path)
        if self.server.error_status or not match:
            return self.send_body(self.server.error_status or 404)
        repository, route, revision, file_name = map(unquote, match.groups())
        files = {key[2]: body for key, body in self.server.files.items() if key[:2] == (repository, revision)}
        if not any(key[0] == repository for key in self.server.files):
            return self.send_body(401, {"X-Error-Code": "RepoNotFound"})
        if not files:
            return self.send_body(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "tree":
            entries = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]
            return self.send_body(200, body=json.dumps(entries).encode())
        if file_name not in files:
            return self.send_body(404, {"X-Error-Code": "EntryNotFound"})
        headers = {
            "X-Repo-Commit": revision if len(revision) == 40 else MAIN_COMMIT,
            "ETag": f'"{hashlib.sha256(files[file_name]).hexdigest()}"',
            "Content-Length": len(files[file_name]),
        }
        self.send_body(200, headers, self.server.corrupt_body(files[file_name]))

    do_HEAD = do_GET

    def send_body(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def set_hub_endpoint(monkeypatch, url):
    """Point this process and its children at `url`. huggingface_hub reads its environment once, on import."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    flags = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in flags.items():
        monkeypatch.setenv(name, str(int(value)))
        monkeypatch.setattr(constants, name, value)


@contextmanager
def serve_hub(monkeypatch):
    """Yield a running `HubServer` that is huggingface_hub's endpoint."""
    with HubServer() as server:
        set_hub_endpoint(monkeypatch, server.url)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
