"""`bisect` on commits and on a loopback index of tiny wheels. The cases report a cost, so no clock is read."""

import math
import random
import shlex
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightbench.base.errors import EnvironmentFailure
from nightbench.envs.installer import InstallerError
from nightbench.investigate.bisection.culprit import smallest_set
from nightbench.investigate.bisection.trials import raise_for_machine
from nightbench.model.bisection import Bisection, Mark, Progress
from support.channels import CHANNEL, write_spec
from support.project import commit_all
from support.quick_sides import bare_python, cost_suite
from support.wheels import TINY_TORCH, add_wheel, day, nightly

pytestmark = pytest.mark.usefixtures("few_pairs")


def commits_of(project, *sources):
    suite = cost_suite(project, "from lib import *", "end()")
    commits = []
    for source in sources:
        project.write("lib.py", f"import os, sys\nend = lambda: None\n{source}")
        commits.append(commit_all(project.root))
    ends = [f"--good=git:{commits[0]}", "--bad=git:HEAD"]
    return commits, ["bisect", "--python", bare_python(project), *ends, *suite, "--json"]


def test_the_smallest_set_is_found_among_any_changes():
    chance = random.Random(0)
    for _ in range(300):
        changes = [f"p{number}" for number in range(chance.randint(1, 25))]
        guilty = set(chance.sample(changes, chance.randint(1, min(3, len(changes)))))
        assert set(smallest_set(changes, guilty.issubset)) == guilty


def test_stored_progress_goes_on_and_tries_again_what_did_not_build():
    built = {"reason": "it works", "run": "r", "against": None, "packages": {}, "torch_commit": None, "commit": "c"}
    marks = {"a": "good", "e": "bad", "c": "skipped", "d": "skipped", "b": "good"}
    steps = dict.fromkeys(marks, built) | {"c": built | {"run": None}}
    trials = {"with x": {"mark": "bad", "reason": "3 against 1 ms"}}
    stored = {"format": 1, "progress": {"target": None, "only": "s", "marks": marks, "steps": steps, "trials": trials}}
    progress = Progress.model_validate(stored)
    assert progress.as_json() == stored
    assert [each.next_candidate(list("abcde")) for each in (progress, progress.resumed())] == [None, "c"]


@given(st.integers(2, 40), st.data())
def test_bisection_brackets_the_first_bad_whatever_is_skipped(count, data):
    names, progress = list(map(str, range(count))), Progress()
    first_bad, broken = data.draw(st.integers(1, count - 1)), data.draw(st.sets(st.sampled_from(names), max_size=3))
    while name := progress.next_candidate(names):
        measured = Mark.BAD if int(name) >= first_bad else Mark.GOOD
        progress.marks[name] = Mark.SKIPPED if name in broken else measured
    good, between, bad = progress.bounds(names)
    assert int(good.side) < first_bad <= int(bad.side)
    assert between == names[int(good.side) + 1 : int(bad.side)]
    assert set(between) <= broken
    assert len(progress.marks) <= math.ceil(math.log2(count - 1)) + len(broken)


@pytest.mark.slow
@pytest.mark.in_process
def test_a_commit_that_writes_a_number_and_then_fails_is_no_measurement(project):
    crash = "COST = 1; end = lambda: sys.exit(1)"
    commits, flags = commits_of(project, "COST = 10", "COST = 30", crash, "COST = 30")
    found = project.invoke(*flags, "--metric=*time").expect(0).json
    assert (found["first_bad"]["side"], found["untested"]) == (f"git:{commits[1]}", [])
    assert {step["side"]: step["mark"] for step in found["steps"]}[f"git:{commits[2]}"] == "skipped"
    project.invoke(*flags, "--metric=nothing").expect(2, "nothing")


@pytest.mark.slow
@pytest.mark.in_process
def test_a_fault_of_the_machine_stops_it_and_the_same_command_goes_on(project):
    full = "COST = 10\nif os.environ.get('FULL'): open('/dev/full', 'wb', 0).write(b'x')"
    flaky = "COST = 10\nassert not os.environ.get('UNPLUGGED')"
    commits, flags = commits_of(project, flaky, full, "raise SystemExit(1)")
    project.env["FULL"] = "1"
    project.invoke(*flags).expect(6, "the disk is full")
    project.env |= {"FULL": "", "UNPLUGGED": "1"}
    project.invoke(*flags).expect(6, "going on from", "the good end worked before")
    project.env["UNPLUGGED"] = ""
    assert project.invoke(*flags).expect(0).json["first_bad"]["side"] == f"git:{commits[2]}"


def add_night(index, days_ago, triton=1, fuse=True, verbose=False):
    """Three packages change each night."""
    folder, version = index.folder / "whl/nightly/cpu", nightly("2.15.0", days_ago)
    for name, cost in (("filelock", 1), ("triton", triton)):
        add_wheel(folder, name, f"{9 - days_ago}.0", code=f"COST = {cost}")
    config = {"torch/_inductor/config.py": f"verbose = {verbose}\nclass cpp:\n    fuse = {fuse}\n"}
    requires = [f"{name}=={9 - days_ago}.0" for name in ("filelock", "triton")]
    add_wheel(folder, "torch", version, requires, code=TINY_TORCH.format(version=version), files=config)


@pytest.fixture
def nights(project):
    write_spec(project, torch=f"--pre torch --index-url {CHANNEL}", suites=["cost"], max_age_days=99)
    cost_suite(project, "import triton, torch._inductor.config as c; COST = triton.COST * (10 if c.cpp.fuse else 30)")
    with (project.root / "suites/cost.toml").open("a") as suite:
        suite.write('[env]\nPYTHONPATH = "{project}"')  # which must not displace the defaults that are set back


@pytest.mark.slow
@pytest.mark.in_process
def test_a_changed_default_is_named_as_the_workaround(project, index, nights):
    add_night(index, 1)
    add_night(index, 0, fuse=False, verbose=True)
    ends = [f"--good={day(1)}", f"--bad={day(0)}"]
    result = project.invoke("bisect", "--env=nightly-cpu", *ends, "--results=other runs", "--json")
    found = result.expect(0, "Workaround: torch._inductor.config.cpp.fuse = True").json
    assert found["culprit"] == {
        "packages": ["torch"],
        "setting": "torch._inductor.config.cpp.fuse",
        "commit": None,
        "files": ["torch/_inductor/config.py"],
    }
    suggested = result.stderr.partition("For a report to file: ")[2].partition("\n")[0]
    project.invoke(*shlex.split(suggested)).expect(0, "The report is in")
    assert not project.leftovers()


@pytest.mark.slow
@pytest.mark.in_process
def test_between_two_stored_runs_the_guilty_package_is_named(project, index, nights):
    add_night(index, 2)
    commit_all(project.root)
    good = project.invoke("bench", "--env=nightly-cpu", "--json").expect(0).json["id"]
    add_night(index, 1, triton=3, verbose=True)
    add_night(index, 0, triton=3, verbose=True)
    harmless = commit_all(project.root)
    project.invoke("bench", "--env=nightly-cpu").expect(0)
    result = project.invoke("bisect", f"--good={good}", "--bad=latest", "--json")
    found = result.expect(0, "It comes with: triton 7.0 -> 8.0").json
    assert (found["last_good"]["side"], found["first_bad"]["side"]) == (f"git:{harmless}", f"date:{day(1)}")
    assert (sorted(found["packages"]), found["finished"]) == (["filelock", "torch", "triton"], True)
    assert found["culprit"] == {
        "packages": ["triton"],
        "setting": None,
        "commit": None,
        "files": ["triton/__init__.py"],
    }
    assert found["explanation"]["cases"][0]["ratio"] == pytest.approx(3)
    assert Bisection.model_validate(found).as_json() == found


@pytest.mark.parametrize(
    ("said", "stops"),
    [
        ("failed to write: No space left on device (os error 28)", True),
        ("Disk quota exceeded", True),
        ("tcp connect error: Connection refused", True),
        ("No solution found: triton==9 was not found in the registry", False),
    ],
)
def test_only_a_builds_own_fault_lets_it_be_skipped(tmp_path, said, stops):
    failure = InstallerError("install torch", SimpleNamespace(output=said, last_lines=lambda count: said))
    with pytest.raises(EnvironmentFailure) if stops else nullcontext():
        raise_for_machine(failure, "a day", SimpleNamespace(cache_dir=tmp_path, results=tmp_path))
