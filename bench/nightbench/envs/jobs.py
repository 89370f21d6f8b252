"""The host's side of the worker protocol: a request file in, a reply file out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.launch import PACKAGE
from nightbench.guard.client import Guard

FORMAT = 1
WORKER = PACKAGE / "worker"


@dataclass(frozen=True)
class Job:
    folder: Path

    @classmethod
    def create(cls, guard: Guard, name: str, arguments: dict[str, Any]) -> "Job":
        job = cls(guard.scratch_folder(name))
        request = {"format": FORMAT, "job": name, "arguments": arguments, "reply": str(job.folder / "reply.json")}
        (job.folder / "request.json").write_text(json.dumps(request), encoding="utf-8")
        return job

    def argv(self, python: str) -> list[str]:
        return [python, str(WORKER / "main.py"), str(self.folder / "request.json")]

    def take_reply(self) -> dict[str, Any] | None:
        """None if the worker died before it could answer."""
        reply = files.read_json_object(self.folder / "reply.json")
        files.remove(self.folder)
        return reply if reply and reply.get("format") == FORMAT else None
