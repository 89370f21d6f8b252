"""The `doctor` task."""

import os
from typing import Any

from nightbench.ci.cells import chosen_envs
from nightbench.cli.lifecycle import Call
from nightbench.doctor import Doctor
from nightbench.errors import Failure
from nightbench.plan import BenchRequest


def complete_flags(flags: dict[str, Any]) -> dict[str, Any]:
    os.environ.setdefault("AWS_MAX_ATTEMPTS", "2")
    return flags | {"plan": True}  # with no journal, nothing can be changed


def doctor(call: Call) -> None:
    flags, console = call.flags, call.runtime.console
    envs = [None] if flags["python"] and not flags["env"] else chosen_envs(flags["env"], call.runtime.settings.root)
    findings = []
    for finding in Doctor(call.runtime).findings([BenchRequest.from_flags(flags | {"env": env}) for env in envs]):
        findings.append(finding)
        console.line(f"{finding.status:8} {finding.topic}: {finding.text}")
    console.document({"findings": list(map(vars, findings))})
    if problems := [finding for finding in findings if finding.status == "problem"]:
        failure = Failure(f"these would stop a run: {', '.join(problem.topic for problem in problems)}")
        failure.exit_code = problems[0].exit_code
        raise failure
