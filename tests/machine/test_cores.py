"""Suites that pin their cases to cores and a NUMA node."""

import os
import sys

import pytest
from hypothesis import given, strategies

from nightbench.machine.cores import NODES, parse_cpus, spell_cpus
from support.project import wait_until
from support.quick_sides import bare_python, use_small_torch

FIRST, LAST = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
WHERE = "print('on', *os.sched_getaffinity(0), open('/proc/self/numa_maps').readline().split()[1])"
needs_numa = pytest.mark.skipif(not (NODES / "node0").exists(), reason="the kernel has no NUMA")


@given(strategies.sets(strategies.integers(0, 300), min_size=1))
def test_cores_are_read_back_as_they_are_spelt(cpus):
    assert parse_cpus(spell_cpus(cpus)) == sorted(cpus)


def test_cores_are_spelt_as_for_taskset():
    assert (parse_cpus(" 8, 0 - 4:2 1"), spell_cpus({0, 1, 2, 4, 8})) == ([0, 1, 2, 4, 8], "0-2,4,8")


@needs_numa
def test_a_command_and_a_forked_function_run_where_they_are_pinned(project):
    use_small_torch(project)
    project.env["NIGHTBENCH_EVIDENCE"] = "false"
    flags = project.function_suite(f"import os\n{WHERE}\nsetup = lambda *_: int", 0.01, cpus=[LAST], numa_node=0)
    flags += project.script_suite("script", f"import os\n{WHERE}", cpus=str(FIRST))
    run = project.invoke("bench", "--python", bare_python(project), *flags).expect(0).json
    assert f"on {LAST} bind:0\n" in project.log_of(run, 0)
    assert f"on {FIRST} default\n" in project.log_of(run, 1)
    assert [case["pinning"] for case in run["cases"]] == [f"cpus={LAST} numa_node=0", f"cpus={FIRST}"]


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"cpus": "3-1"}, "expected cores such as"),
        ({"cpus": "0x3"}, "expected cores such as"),
        ({"cpus": -1}, "expected cores such as"),
        ({"cpus": []}, "expected cores such as"),
        ({"cpus": "9000-9001"}, "names 9000-9001, and this run may only use"),
        ({"numa_node": 999}, "there is no NUMA node 999"),
    ],
)
def test_a_place_that_the_machine_lacks_is_refused(project, keys, said):
    project.bench(*project.script_suite("script", "", **keys)).expect(2, said)


@pytest.mark.in_process
def test_a_pinned_case_is_not_compared_with_an_unpinned_one(project):
    ids = [project.bench(*project.script_suite("s", "", **keys), "--json").json["id"] for keys in ({}, {"cpus": FIRST})]
    project.invoke("compare", "--base", ids[0], "--head", ids[1]).expect(6, f"the default against cpus={FIRST}")


@pytest.mark.skipif(FIRST == LAST, reason="one core")
def test_runs_wait_for_each_other_only_if_they_want_the_same_cores(project):
    holding = "import os, time\nopen('began', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    first = project.start(
        "invoke", "bench", "--python", sys.executable, *project.script_suite("a", holding, cpus=FIRST)
    )
    wait_until((project.root / "suites/began").exists)
    apart = project.bench(*project.script_suite("b", "", cpus=LAST), "--json").expect(0).json
    assert "another run" not in str(apart["cases"][0]["flags"])
    both = project.script_suite("c", "import os\nassert os.path.exists('go')", cpus=[FIRST, LAST])
    project.bench(*both, "--gpu-wait=0").expect(4, f"core {FIRST} is in use by", f"pid {first.pid}")
    second = project.start("invoke", "bench", "--python", sys.executable, *both)
    assert any("waiting up to" in line for line in second.stdout)
    project.write("suites/go", "")
    for run in (first, second):
        project.finish(run).expect(0)
