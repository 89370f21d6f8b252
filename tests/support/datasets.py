"""A loopback stand-in for the Hub's dataset API: enough for the real client to commit."""

import base64
import hashlib
import json
from urllib.parse import parse_qs

from support.servers import Server


class DatasetHub(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.token = "hf_may_write_here"
        self.files, self.commits = {}, []
        self.lost_answers = 0  # commits that arrive, and are answered with a 503

    def answer(self, request, path):
        body = request.rfile.read(int(request.headers["Content-Length"] or 0)).decode()
        if not path.startswith("api/datasets/acme/perf/"):
            return request.reply(404, X_Error_Code="RepoNotFound")
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return request.reply(403)
        reply = getattr(self, "_" + path.split("/")[4].replace("-", "_"))(body)
        return request.reply(503) if reply is None else request.reply(200, json.dumps(reply).encode())

    def _auth_check(self, _):
        return {}

    def _paths_info(self, body):
        found = {path: self.files[path] for path in parse_qs(body)["paths"] if path in self.files}
        return [
            {
                "type": "file",
                "path": path,
                "size": len(data),
                "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
            }
            for path, data in found.items()
        ]

    def _preupload(self, body):
        return {
            "files": [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
        }

    def _commit(self, body):
        header, *added = (json.loads(line)["value"] for line in body.splitlines())
        self.files |= {file["path"]: base64.b64decode(file["content"]) for file in added}
        self.commits.append(header["summary"])
        if self.lost_answers:
            self.lost_answers -= 1
            return None
        return {"commitUrl": f"{self.url}/datasets/acme/perf/commit/{'c' * 40}", "commitOid": "c" * 40}
