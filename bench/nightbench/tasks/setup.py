"""The tasks that set up a project or a runner: `init`, `schema`, `doctor` and `selftest`."""

import json
import os
import re

from nightbench.base.errors import BadInput, Failure, GpuFailure, carrying, failing_as
from nightbench.ci.cells import chosen_envs
from nightbench.ci.starter import existing, lines_to_add, starter_files, warn_unless_at_the_top
from nightbench.investigate.doctor import Health, examine
from nightbench.investigate.selftest.checks import CHECKS
from nightbench.investigate.selftest.running import RESULTS, CheckStatus, trials_on
from nightbench.machine.selection import select_gpus
from nightbench.measure.plan import check_machine_fits
from nightbench.measure.request import Request
from nightbench.tasks.catalogue import TASKS
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Doctor, Init, Schema, Selftest
from nightbench.workloads.suite import schema_of

_ATTEMPTS = "AWS_MAX_ATTEMPTS"


def init(options: Init, call: Call) -> object:
    root, console = call.runtime.settings.root, call.runtime.console
    wanted = starter_files(options.workflow, call.runtime)
    present = {target: found for target in wanted if (found := existing(target, root))}
    new = {target: text for target, text in wanted.items() if target not in present}
    warn_unless_at_the_top(call.runtime)
    if options.plan:
        return call.show_plan({f"write in {root}": list(map(str, new)), "keep": list(map(str, present))})
    console.step(f"Setting up {root}")
    for target, text in new.items():
        with failing_as(BadInput, f"write {target}"):
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            with (root / target).open("xb") as file:
                file.write(text)
        console.say(f"wrote {target}")
    kept = {}
    for target, found in present.items():
        name, lines = str(found.relative_to(root)), lines_to_add(target, found, TASKS, console)
        kept[name], advice = lines, "two lines to it" if len(lines) == 2 else "lines at its end"
        console.say("\n    ".join([f"kept {name}. Add these {advice}:", *lines]) if lines else f"kept {name}")
    workflows = "".join(text.decode() for target, text in new.items() if target.suffix == ".yml")
    if variables := sorted(set(re.findall(r"vars\.(\w+)", workflows))):
        console.line(f"For CI, set these variables in the repository on GitHub: {', '.join(variables)}")
    if not options.workflow:
        console.line("Next: put your code in suites/example.py, and run `nightbench bench`.")
    return {"written": list(map(str, new)), "kept": kept}


def schema(options: Schema, call: Call) -> object:
    document = schema_of(str(options.kind))
    if not options.json:
        call.runtime.console.line(json.dumps(document, indent=1))
    return document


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


def selftest(options: Selftest, call: Call) -> object:
    if options.plan:
        return call.show_plan({"checks": [f"{c.name}: {c.seconds:g} s, plus any time left over" for c in CHECKS]})
    # Only the flag may change a GPU: a project's `tune` setting is meant for its nightly runs.
    runtime, console = call.runtime.with_settings(tune=options.tune or "off"), call.runtime.console
    check_machine_fits(None, select_gpus(runtime), runtime)
    with trials_on(Request(options.env, options.python), runtime) as trials, carrying({"checks": trials.results}):
        try:
            for check in CHECKS:
                trials.make(check)
        finally:
            console.line()
            console.line(", ".join(f"{name} {value}" for name, value in trials.subject.items() if value))
            console.table(("check", "status", "detail"), [list(result.values()) for result in trials.results])
            console.line(f"The logs, and all readings in {RESULTS}, are in {trials.runner.run.folder}")
    with carrying({"checks": trials.results}) as document:
        if failed := [result["name"] for result in trials.results if result["status"] == CheckStatus.FAILED]:
            raise GpuFailure(f"these checks failed: {', '.join(failed)}")
    return document
