"""An OpenAI-compatible server that sleeps where a model would compute. `server.json` in its folder says how it behaves.

It notes its start, and each request, in the file that $EVENTS names.
"""

import fcntl
import json
import os
import random
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT, ARGUMENTS = int(sys.argv[1]), sys.argv[2:]
MOOD = json.loads(Path("server.json").read_text())
TOKEN_SECONDS = MOOD.get("token_ms", 2) / 1000 * random.lognormvariate(0, MOOD.get("luck", 0))


def note(event):
    with open(os.environ["EVENTS"], "a") as events:
        print(json.dumps({"event": event, "pid": os.getpid(), "port": PORT, "name": MOOD.get("name")}), file=events)


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    is_stuck = False

    def log_message(self, *_):
        pass

    def do_GET(self):
        """`/work/LEVEL` says how long it would have taken, so that a test needs no quiet machine."""
        level = self.path.removeprefix("/work/")
        if self.path == "/health":
            return self.answer(503 if MOOD.get("never_ready") or Handler.is_stuck else 200)
        note(level)
        if level == MOOD.get("dies_at"):
            print("a cause\n" + MOOD.get("last_words", "the engine is dead"), flush=True)
            os._exit(3)
        Handler.is_stuck = level == MOOD.get("sticks_at")
        return self.answer(200, {"latency_ms": 1e3 * TOKEN_SECONDS, "output_tokens": MOOD.get("tokens", 100)})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(json.dumps(request.get("messages") or request["prompt"]))
        count = round(request["max_tokens"] * MOOD.get("tokens", 100) / 100)
        self.answer(200, kind="text/event-stream")
        for _ in range(count):
            time.sleep(TOKEN_SECONDS)
            self.send_chunk({"choices": [{"index": 0, "text": "a ", "delta": {"content": "a "}}]})
        self.send_chunk({"choices": [], "usage": {"prompt_tokens": 24, "completion_tokens": count}})
        self.wfile.write(b"data: [DONE]\n\n")

    def answer(self, status, content=None, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode() if content else b"")

    def send_chunk(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def spin():
    while True:
        note("awake")
        time.sleep(0.005)


note("start")
print("loading", *ARGUMENTS, flush=True)
starts = [
    event for event in map(json.loads, Path(os.environ["EVENTS"]).read_text().splitlines()) if event["event"] == "start"
]
if MOOD.get("crashes") or MOOD.get("crashes_at_start") == len(starts):
    sys.exit("no such model")
if lock := MOOD.get("lock"):
    fcntl.flock(os.open(lock, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
if MOOD.get("spins"):
    threading.Thread(target=spin, daemon=True).start()
ballast = b"x" * MOOD.get("megabytes", 0) * 10**6
server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
if MOOD.get("has_engine"):  # it holds the port too, leaves the session, and outlasts a polite request
    engine = ["sh", "-c", "trap '' TERM; sleep 600 & wait"]
    subprocess.Popen(engine, pass_fds=[server.fileno()], start_new_session=True)
server.serve_forever()
