"""Nights of `init`'s workflow: its shell steps, each job in a fresh clone, with a bare remote and stand-in services."""

import json
import re
import signal
import subprocess
import time

import yaml

from support.channels import CHANNEL
from support.github import TOKEN
from support.project import REPOSITORY, Result, commit_all, git
from support.wheels import TINY_TORCH, add_wheel, nightly

SCRIPT = """
    import json, os, random, sys
    sys.path.insert(0, "..")
    import torch, model
    cost = torch.COST * model.COST * float(os.environ.get("DISTURBANCE", 1)) * random.gauss(1, 0.0005)
    json.dump({"time_ms": cost}, open(sys.argv[1] + "/out.json", "w"))
"""
# Without a pool, the other tests' load must not flag a night, which would hold its verdict back.
COMMAND = """
    import os, sys, nightbench.machine.host as host
    if "triage" in sys.argv:
        import nightbench.notify.github_api as api
        api._BETWEEN_WRITES_SECONDS = 0
    if "CPU_NAME" in os.environ:
        host.cpu_model = lambda: os.environ["CPU_NAME"]
    else:
        host._SHORTEST_JUDGED_SECONDS = float("inf")
    import nightbench.__main__
"""


class Workflow:
    """A project after `init`, with a remote."""

    def __init__(self, project):
        self.project, self._clones = project, 0
        project.stand_in("nightbench", project.write("../nightbench_command.py", COMMAND))
        project.env |= {"PYTHONPATH": str(REPOSITORY / "bench"), "GITHUB_ACTIONS": "true", "GITHUB_REF_NAME": "main"}
        del project.env["NIGHTBENCH_BUDGET"]
        self.said = project.invoke("init").expect(0)
        self.remote = project.folder / "acme/models.git"
        git(project.folder, "init", "--bare", "--initial-branch=main", self.remote)
        workflows = {path.stem: yaml.safe_load(path.read_text()) for path in project.root.glob(".github/workflows/*")}
        self._jobs, triggers = workflows["nightbench"]["jobs"], workflows["nightbench"][True]
        defaults = {name: about.get("default", "") for name, about in triggers["workflow_call"]["inputs"].items()}
        self.inputs = defaults | workflows["benchmarks"]["jobs"]["benchmark"]["with"]

    def push(self):
        made = commit_all(self.project.root)
        git(self.project.root, "push", self.remote, "main")
        return made

    def _start(self, job, name, cell=None, **variables):
        self._clones += 1
        place = self.project.folder / f"runner-{self._clones}"
        git(self.project.folder, "clone", *["--depth=1"] * (job != "triage"), self.remote.as_uri(), place / "models")
        known = {f"inputs.{key}": value for key, value in self.inputs.items()} | {"github.token": TOKEN}
        known |= {f"matrix.{key}": value for key, value in (cell or {}).items()}
        step = next(step for step in self._jobs[job]["steps"] if step.get("name") == name)
        filled = {
            key: re.sub(r"\$\{\{ (.*?) }}", lambda m: str(known.get(m[1], "")), text)
            for key, text in step["env"].items()
        }
        own = {
            "RUNNER_TEMP": str(place),
            "GITHUB_OUTPUT": str(place / "output"),
            "NIGHTBENCH_CACHE_DIR": str(place / "cache"),
        }
        self.place = place
        return subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", step["run"]],
            env=self.project.env | filled | own | variables,
            cwd=place / "models",
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def bench(self, **variables):
        if not hasattr(self, "_cell"):
            self.project.finish(self._start("cells", "List the cells")).expect(0)
            [self._cell] = json.loads((self.place / "output").read_text().removeprefix("matrix="))["include"]
        return self.project.finish(self._start("bench", "Benchmark", self._cell, **variables))

    def triage(self, **variables):
        process = self._start("triage", "Triage", **variables)
        result = Result(None, *process.communicate())
        result.code = process.returncode
        result.expect(0)
        assert (self.place / "report/index.html").exists()
        return result

    def kill_triage_after(self, notes):
        """Once it has pushed so many notes."""
        wanted = len(self.notes()) + notes
        process = self._start("triage", "Triage")
        while len(self.notes()) < wanted:
            assert process.poll() is None, self.project.finish(process).output
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
        return self.project.finish(process)

    def notes(self):
        return git(self.remote, "ls-tree", "--name-only", "nightbench-results", "triage/").split()


class Rehearsal(Workflow):
    """Its one case reports a cost, which is the product of the nightly's and the commit's."""

    def __init__(self, project, index, nights):
        super().__init__(project)
        self._index, self._left = index, nights
        metrics = {"wall time": {"better": "none"}}
        project.script_suite("cost", SCRIPT, ["{out}"], results="*.json", metrics=metrics)
        spec = {"torch": f"--pre torch --index-url {CHANNEL}", "suites": ["cost"], "max_age_days": 99}
        project.write("envspecs/pinned.toml", spec)
        self.commit(1)

    def commit(self, cost):
        self.project.write("model.py", f"COST = {cost}\n")
        return self.push()

    def publish(self, cost):
        """Tonight's nightly, which cannot be imported if its cost is no number. Returns its version."""
        self._left -= 1
        version = nightly("2.15.0", self._left)
        code = TINY_TORCH.format(version=version) + f"COST = {cost}\n"
        add_wheel(self._index.folder / "whl/nightly/cpu", "torch", version, code=code)
        return version


def rehearse(project, index, github, quiet):
    """A slow nightly, a night that does not build, a noisy night and a slow commit. `quiet` nights follow each."""
    stage = Rehearsal(project, index, nights=13 + 4 * quiet)

    def night(cost=10, code=0, triaged=True, **variables):
        version = stage.publish(cost)
        stage.bench(**variables).expect(code)
        return version, stage.triage() if triaged else None

    def rest():
        writes = len(github.writes)
        for _ in range(quiet):
            night()
        assert len(github.writes) == writes

    for number in range(6):
        night(triaged=bool(quiet) or number == 0)
    assert not github.writes

    slow, _ = night(15)
    [issue] = github.ours()
    assert (f"to {slow}" in issue["title"], "confirmed" in issue["body"], issue["state"]) == (True, True, "open"), issue
    night("undefined_symbol", code=3)
    _, broken = github.ours()
    assert ("not built" in broken["title"], issue["state"]) == (True, "open"), broken
    night()
    assert [issue["state"], broken["state"]] == ["closed", "closed"]
    rest()

    writes = len(github.writes)
    night(DISTURBANCE="1.6")[1].expect(0, "is dismissed")
    assert len(github.writes) == writes
    night(triaged=False)
    rest()

    commits = [stage.commit(cost) for cost in (1, 1.4, 1.4, 1.4)]
    night(triaged=False)
    before = stage.kill_triage_after(notes=3)
    after = stage.triage()
    assert ": confirm" in before.output
    assert (": confirm" in after.output, "Tracing" in after.output) == (False, False), after.output
    *_, third = github.ours()
    assert f"the commit {commits[1][:10]}" in third["title"], third
    rest_of = len(github.writes)
    stage.commit(1)
    night()
    assert ([issue["state"] for issue in github.ours()], len(github.writes)) == (["closed"] * 3, rest_of + 2)
    rest()
    for _ in range(quiet // 2):
        night()
    return stage
