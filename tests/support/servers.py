"""Loopback stand-ins: a package index laid out like PyTorch's, and the Hugging Face Hub."""

import base64
import hashlib
import json
import math
import os
import re
import shutil
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.requests = []
        self.limited = {}  # the pattern of "METHOD path" -> when it got its 429, which asks for a second
        folder.mkdir()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = unquote(urlsplit(self.path).path).strip("/")
                outer.requests.append((self.command, path, dict(self.headers)))
                with suppress(ConnectionError):
                    if outer.is_limited(f"{self.command} {path}"):
                        self.reply(429, Retry_After=1)
                    else:
                        outer.answer(self, path)

            do_HEAD = do_POST = do_GET

            def log_message(self, *_):
                pass

            def reply(self, status, body=b"", **headers):
                self.send_response(status)
                for name, value in ({"Content_Length": len(body)} | headers).items():
                    self.send_header(name.replace("_", "-"), str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def limit(self, *patterns):
        self.limited = dict.fromkeys(patterns)

    def is_limited(self, request):
        """A client that asks again too soon is refused for good."""
        for pattern, since in self.limited.items():
            if re.search(pattern, request) and (since is None or time.monotonic() < since + 1):
                self.limited[pattern] = time.monotonic() if since is None else math.inf
                return True
        return False

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def fetched(self, pattern):
        return [headers for method, path, headers in self.requests if method == "GET" and re.search(pattern, path)]


class PackageIndex(Server):
    """Serves folder/<index>/<package>/<wheel>."""

    def __init__(self, folder):
        super().__init__(folder)
        self.login = None
        self.outages = {}  # a path's pattern -> how many more requests get a 503

    def answer(self, request, path):
        expected = self.login and f"Basic {base64.b64encode(self.login.encode()).decode()}"
        if expected and path.startswith("whl") and request.headers["Authorization"] != expected:
            return request.reply(401, WWW_Authenticate="Basic")
        for pattern, left in self.outages.items():
            if left and re.search(pattern, path):
                self.outages[pattern] -= 1
                return request.reply(503)
        target = self.folder / path
        if target.is_dir():
            links = (f'<a href="/{quote(path)}/{quote(p.name)}">{p.name}</a>' for p in sorted(target.iterdir()))
            page = f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>"
            return request.reply(200, page.encode(), Content_Type="text/html")
        if not target.is_file():
            return request.reply(404)
        modified = request.date_time_string(os.path.getmtime(target))
        request.reply(200, Content_Length=target.stat().st_size, Last_Modified=modified)
        if request.command == "GET":
            with target.open("rb") as file:
                shutil.copyfileobj(file, request.wfile)
        return None


class Hub(Server):
    """Serves folder/<owner>/<name>/."""

    def __init__(self, folder):
        super().__init__(folder)
        self.commit = "a" * 40
        self.token = None  # if set, every model is gated
        self.stall_after = None  # bytes of the weights, until `go_on` is set
        self.go_on = threading.Event()
        self.corrupt = False
        self.breaks = 0  # how many more transfers of the weights end half way
        self.ignores_ranges = False
        self.earlier = {}  # a commit or tag -> its commit, and a folder like `folder`
        self.most_downloaded = []

    def push(self, commit, tag):
        """Tags what is there now. Whatever the test then changes in `folder` is the new commit."""
        kept = shutil.copytree(self.folder, self.folder.with_name(self.commit))
        self.earlier |= dict.fromkeys((self.commit, tag), (self.commit, kept))
        self.commit = commit

    def answer(self, request, path):
        if path == "api/models":
            return request.reply(200, json.dumps([{"id": name} for name in self.most_downloaded]).encode())
        found = re.fullmatch(r"api/models/([^/]+/[^/]+)(?:/revision/(.+))?()|([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo, revision, name = (
            (found[1], found[2], None) if found and found[1] else found.groups()[3:] if found else "???"
        )
        commit, top = self.earlier.get(revision, (self.commit, self.folder))
        folder = top / repo
        if not folder.is_dir():
            return request.reply(404, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", self.commit, *self.earlier):
            return request.reply(404, X_Error_Code="RevisionNotFound")
        if name is None:
            siblings = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()]
            return request.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return request.reply(403 if request.headers["Authorization"] else 401, X_Error_Code="GatedRepo")
        return self._send_file(request, (folder / name).read_bytes(), name.endswith(".safetensors"), commit)

    def _send_file(self, request, content, is_weights, commit):
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X_Repo_Commit": commit}
        start = int(re.search(r"\d+", request.headers["Range"] or "0")[0]) * (not self.ignores_ranges)
        body = content[start:-4] + b"oops" if self.corrupt and is_weights else content[start:]
        if is_weights and self.stall_after and request.command == "GET":
            request.reply(200, body[: self.stall_after], Content_Length=len(body), **headers)
            self.go_on.wait(60)
        elif is_weights and self.breaks and request.command == "GET":
            self.breaks -= 1
            request.reply(206 if start else 200, body[: len(body) // 2], Content_Length=len(body), **headers)
        else:
            request.reply(206 if start else 200, body, **headers)
