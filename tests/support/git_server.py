"""git's own HTTP backend on loopback, behind a token as GitHub asks for it."""

import base64
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        offered = tuple(self.headers.get_all("Authorization", []))
        self.server.offered.add(offered)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if [value.split()[-1] for value in offered] != [self.server.header.split()[-1]]:
            self.wfile.write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
            return
        path, _, query = self.path.partition("?")
        variables = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": str(self.server.root), "GIT_HTTP_EXPORT_ALL": "1"}
        variables |= {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query, "REMOTE_USER": "job"}
        variables |= {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in self.headers.items()}
        variables["CONTENT_TYPE"] = self.headers.get("Content-Type", "")
        answer = subprocess.run(["git", "http-backend"], input=body, env=variables, capture_output=True, check=True)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer.stdout)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class GitServer(ThreadingHTTPServer):
    def __init__(self, root, token):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url, self.offered = root, f"http://127.0.0.1:{self.server_port}", set()
        self.header = "AUTHORIZATION: basic " + base64.b64encode(f"x-access-token:{token}".encode()).decode()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
