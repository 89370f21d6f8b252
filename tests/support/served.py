"""Suites around the stand-in server."""

import json
import shutil
import socket
import sys

from support.gpus import HERE
from support.project import commit_all

SERVER = {"run": ["{python}", "serve.py", "{port}"], "ready": "http://127.0.0.1:{port}/health"}
_CLIENT = """
    import socket, sys
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
        connection.sendall(f"GET /work/{sys.argv[2]} HTTP/1.0\\r\\n\\r\\n".encode())
        answer = connection.makefile().read().partition("\\n\\n")[2]
    open(sys.argv[3] + "/result.json", "w").write(answer)
"""


def save_byte_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


class Served:
    def __init__(self, project, **mood):
        self.project, self._events = project, project.folder / "events"
        self._events.touch()
        project.env["EVENTS"] = str(self._events)
        project.write(".gitignore", "benchmark-results\n__pycache__\n")
        self.behave(**mood)
        shutil.copy(HERE / "stand_in_server.py", project.root / "suites/serve.py")

    def behave(self, **mood):
        self.project.write("suites/server.json", json.dumps(mood))

    def command_suite(self, levels=(1, 2, 4), server=SERVER, **keys):
        keys["matrix"] = {"level": list(levels), **keys.get("matrix", {})}
        arguments = ["{port}", "{level}", "{out}"]
        return self.project.script_suite("load", _CLIENT, arguments, server=server, results="*.json", **keys)

    def serving_suite(self, levels=(1, 2, 4), server=SERVER, **params):
        tokenizer = save_byte_tokenizer(self.project.folder / "tokenizer")
        params = {"model": "acme/m", "tokenizer": str(tokenizer), "prompt_tokens": 24, "output_tokens": 10, **params}
        suite = {"workload": "serving", "server": server, "params": params, "matrix": {"concurrency": list(levels)}}
        self.project.write("suites/load.toml", suite)
        return ["--suite", "load"]

    def compare(self, base, head, budget=600, *flags):
        """Commits the base's behaviour, and leaves the head's in the working tree."""
        self.behave(name="base", **base)
        commit_all(self.project.root)
        self.behave(name="head", **head)
        self._events.write_text("")
        sides = ["--python", sys.executable, "--base", "git:HEAD", "--suite", "load"]
        return self.project.invoke("compare", *sides, "--budget", budget, "--json", *flags)

    def events(self, kind=None):
        events = map(json.loads, self._events.read_text().splitlines())
        return [event for event in events if kind in (None, event["event"])]

    def ports_in_use(self):
        def is_used(port):
            with socket.socket() as connection:
                return connection.connect_ex(("127.0.0.1", port)) == 0

        return [event["port"] for event in self.events("start") if is_used(event["port"])]
