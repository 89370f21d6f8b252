"""The `doctor` task."""

import os

from nightbench.base.errors import Failure
from nightbench.ci.cells import chosen_envs
from nightbench.investigate.doctor import Health, examine
from nightbench.measure.request import Request
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Doctor

_ATTEMPTS = "AWS_MAX_ATTEMPTS"


def doctor(options: Doctor, call: Call) -> object:
    runtime, findings = call.runtime, []
    envs = [None] if options.python and not options.env else chosen_envs(options.env, runtime.settings.root)
    requests = [Request(env, options.python, options.suite, options.set) for env in envs]
    is_set = _ATTEMPTS in os.environ
    os.environ.setdefault(_ATTEMPTS, "2")  # a quick answer matters more here than in an upload
    try:
        for finding in examine(requests, runtime):
            findings.append(finding)
            runtime.console.line(f"{finding.status:8} {finding.topic}: {finding.text}")
    finally:
        if not is_set:
            del os.environ[_ATTEMPTS]
    document = {"findings": list(map(vars, findings))}
    if problems := [finding for finding in findings if finding.status is Health.PROBLEM]:
        failure = Failure(f"these would stop a run: {', '.join(problem.topic for problem in problems)}")
        failure.exit_code, failure.result = problems[0].exit_code, document
        raise failure
    return document
