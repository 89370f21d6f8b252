"""A stand-in for GitHub's issues API that enforces its documented rules, and for a webhook."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

TOKEN, BOT, REPOSITORY = "ghs_standin_token", "github-actions[bot]", "acme/models"
_CODE = re.compile(r"(?s)(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")
_FIRES = re.compile(r"(?<![\w`])@\w|#\d|GH-\d|github\.com/\S+/(?:issues|pull)/\d|<(?!!--)[a-z]|\]\(")


class GitHub:
    def __init__(self):
        self.issues, self.comments, self.writes, self.hooks = [], [], [], []
        self.fired = []  # mentions, references and markup outside code
        self.refusals = []  # (method, status, headers, whether the request is carried out all the same)
        self._quiet_until = 0.0
        self.broken_rules = []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "null")
                status, answer, headers = outer._handle(self.command, urlsplit(self.path), body, self.headers)
                data = json.dumps(answer).encode()
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(data)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

            do_POST = do_PATCH = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def variables(self):
        return {"GITHUB_TOKEN": TOKEN, "GITHUB_REPOSITORY": REPOSITORY, "NIGHTBENCH_GITHUB_API": self.url}

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add_issue(self, author, body, **fields):
        issue = {"number": len(self.issues) + 1, "state": "open", "body": body, "user": {"login": author}, **fields}
        self.issues.append(issue)
        return issue

    def ours(self):
        return [issue for issue in self.issues if issue["user"]["login"] == BOT and "pull_request" not in issue]

    def _handle(self, method, url, body, headers):
        if time.time() < self._quiet_until:
            self.broken_rules.append("a request before the rate limit had passed")
        refusal = next((refusal for refusal in self.refusals if refusal[0] == method), None)
        if refusal:
            self.refusals.remove(refusal)
            self._quiet_until = max(
                time.time() + refusal[2].get("retry-after", 0), refusal[2].get("x-ratelimit-reset", 0)
            )
            if not refusal[3]:
                return refusal[1], {"message": "refused"}, refusal[2]
        if url.path.startswith("/hook"):
            self.hooks.append(body)
            return 200, "ok", {}
        if headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"message": "Bad credentials"}, {}
        if url.path == "/user":
            return 403, {"message": "Resource not accessible by integration"}, {}
        path = url.path.removeprefix(f"/repos/{REPOSITORY}/").split("/")
        if path[0] != "issues":
            return 404, {"message": "Not Found"}, {}
        answer = self._list(path, url) if method == "GET" else self._write(method, path, body)
        return (refusal[1], {}, {}) if refusal else answer

    def _list(self, path, url):
        query = {key: int(values[0]) for key, values in parse_qs(url.query).items()}
        size, page = min(100, query.get("per_page", 30)), query.get("page", 1)
        if len(path) == 1:
            items = [issue for issue in reversed(self.issues) if issue["state"] == "open"]
        else:
            items = [comment for comment in self.comments if comment["issue"] == int(path[1])]
        link = f'<{self.url}{url.path}?per_page={size}&page={page + 1}>; rel="next"'
        return 200, items[(page - 1) * size : page * size], {"Link": link} if len(items) > page * size else {}

    def _write(self, method, path, body):
        if len(body.get("body", "")) > 65_536 or len(body.get("title", "")) > 256:
            return 422, {"message": "Validation Failed"}, {}
        self.fired += _FIRES.findall(_CODE.sub("", body.get("body", ""))) + _FIRES.findall(body.get("title", ""))
        self.writes.append((method, "/".join(path), time.monotonic()))
        if method == "POST" and len(path) == 1:
            return 201, self.add_issue(BOT, body["body"], title=body["title"]), {}
        if method == "POST":
            self.comments.append({"id": len(self.comments) + 1, "issue": int(path[1]), "user": {"login": BOT}, **body})
            return 201, self.comments[-1], {}
        item = self.comments[int(path[2]) - 1] if path[1] == "comments" else self.issues[int(path[1]) - 1]
        if item.get("state") == "deleted":
            return 410, {"message": "This issue was deleted"}, {}
        item.update(body)
        return 200, item, {}
