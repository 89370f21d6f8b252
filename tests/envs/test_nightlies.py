"""Which builds a nightly spec gets, with both installers, from a loopback index."""

from types import SimpleNamespace

import pytest

from nightbench.base import retrying
from support.channels import CHANNEL, FAMILY, INSTALLS, bench, packages, stock, write_spec
from support.wheels import add_wheel, day, nightly, write_project

pytestmark = INSTALLS


def family(torch_age, vision_age):
    return {"torch": nightly("2.15.0", torch_age), "torchvision": nightly("0.30.0", vision_age)}


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retrying, "time", SimpleNamespace(sleep=lambda seconds: None))


def test_an_unreachable_index_is_named(project, index, no_pauses):
    write_spec(project)
    index.close()
    bench(project).expect(3, "is unreachable", "NIGHTBENCH_TORCH_INDEX")


def test_a_family_out_of_step_by_a_day(project, index):
    channel = stock(index, 0, 1, 2, 3, vision_needs=1)
    add_wheel(channel, "torchvision", "0.1.6", ["torch"])
    add_wheel(index.folder / "simple", "torch", "9.0")
    write_spec(project)
    assert packages(bench(project)) == family(1, 0)
    assert packages(bench(project, "--date", day(2))) == family(2, 1)
    bench(project, "--date", "today").expect(3, "no consistent set", str(day(1)))


def test_pips_refusal_of_a_set_leads_to_the_day_before(project, index):
    project.env["NIGHTBENCH_INSTALLER"] = "pip"
    stock(index, 0, 1, vision_needs=1)
    write_spec(project)
    bench(project, "--plan").expect(0, *(f"{name}=={version}" for name, version in family(1, 0).items()))


def test_a_date_pins_the_set_and_a_plan_resolves_it_without_installing(project, index):
    channel = stock(index, 0, 1, 4, 30)
    for age in (0, 1):
        add_wheel(channel, "torchao", nightly("0.20.0", age))
    write_spec(project, torch=f"torchao {FAMILY}")
    wanted = family(1, 1) | {"torchao": nightly("0.20.0", 1)}
    bench(project, "--date", "yesterday", "--plan").expect(
        0, *(f"{name}=={version}" for name, version in wanted.items())
    )
    assert not project.cache.exists()
    assert packages(bench(project, "--date", "yesterday")) == wanted
    bench(project, "--date", day(3)).expect(3, f"no torch of {day(3)}", f"{day(4)}, {day(1)}")


def test_an_expired_pin_fails_with_the_nearest_dates(project, index):
    stock(index, 20, 21)
    write_spec(project, torch=f"torch==2.2.0.dev20231017 --index-url {CHANNEL}")
    bench(project).expect(3, "torch==2.2.0.dev20231017", f"nearest dates on offer: {day(21)}, {day(20)}")
    write_spec(project, torch=f"torch=={nightly('2.15.0', 21)} --index-url {CHANNEL}")
    assert packages(bench(project)) == {"torch": nightly("2.15.0", 21)}


def test_a_stale_channel_fails_or_warns_and_names_the_live_ones(project, index):
    channel = stock(index, 40)
    stock(index, 0, channel="cu136")
    stock(index, 300, channel="cu124")
    write_spec(project)
    bench(project).expect(3, f"built on {day(40)}", "Live channels: cu136.")
    add_wheel(channel, "torch", nightly("2.15.0", 0), tag="cp399-cp399-linux_x86_64")
    write_spec(project, stale="warn")
    assert "but not for Python" in bench(project).expect(0).json["warnings"][0]


@pytest.mark.parametrize(
    ("installer", "entry"),
    [
        *(("uv", entry) for entry in ("-r dev-requirements.txt", "needy", "torch==2.13.0", ".")),
        ("pip", "needy"),
    ],
    indirect=["installer"],
)
def test_a_requirement_that_wants_release_torch_is_named(project, index, installer, entry):
    stock(index, 0)
    add_wheel(index.folder / "simple", "torch", "2.13.0")
    add_wheel(index.folder / "simple", "needy", "1.0", ["torch==2.13.0"])
    project.write("dev-requirements.txt", "needy\n")
    write_project(project, requires=["needy"])
    write_spec(project, install=[entry])
    bench(project).expect(3, f"'{entry}' tried to replace torch", "torch==2.13.0")
    assert not list(project.cache.glob("envs/nightly*"))


def test_a_503_is_retried_within_a_bound(project, index, installer, no_pauses):
    stock(index, 0, 1)
    write_spec(project)
    project.env["PIP_RETRIES"] = "0"
    index.outages = {"cpu/torch$": 2, r"torchvision.*\.whl": 1}
    assert packages(bench(project)) == family(0, 0)
    assert set(index.outages.values()) == {0}
    index.outages = {"cpu/torch$": 1000}
    bench(project).expect(3, "HTTP 503")
    assert index.outages["cpu/torch$"] == 996


def test_an_ordinary_dependency_may_come_from_the_usual_index_but_triton_may_not(project, index):
    channel = index.folder / "whl/nightly/cpu"
    for name in ("sympy", "triton"):
        add_wheel(index.folder / "simple", name, "1.0")
    add_wheel(channel, "torch", nightly("2.15.0", 1), ["sympy"])
    add_wheel(channel, "torch", nightly("2.15.0", 0), ["triton"])
    write_spec(project, torch=f"--pre torch --index-url {CHANNEL}")
    assert packages(bench(project)) == {"sympy": "1.0", "torch": nightly("2.15.0", 1)}


def test_a_dependency_that_the_index_has_too_old_is_borrowed_but_no_release_candidate(project, index, installer):
    channel, usual = index.folder / "whl/nightly/cpu", index.folder / "simple"
    add_wheel(channel, "sympy", "1.0")
    for name, version in (("sympy", "2.0"), ("numpy", "2.0"), ("numpy", "2.1rc1"), ("toolkit", "1.0"), ("torch", "9")):
        add_wheel(usual, name, version)
    add_wheel(channel, "triton", nightly("3.9.0", 0))
    triton = f"triton=={nightly('3.9.0', 0)}"
    add_wheel(channel, "torch", nightly("2.15.0", 0), ["sympy>=2", "numpy", "toolkit[blas]==1.0", triton])
    write_spec(project, torch=f"--pre torch --index-url {CHANNEL}")
    ours = {"torch": nightly("2.15.0", 0), "triton": nightly("3.9.0", 0)}
    assert packages(bench(project)) == ours | {"sympy": "2.0", "numpy": "2.0", "toolkit": "1.0"}


def test_a_429_from_the_index_is_waited_out(project, index):
    stock(index, 0)
    write_spec(project)
    index.limit("GET .*cpu/torch$")
    bench(project, "--plan").expect(0, nightly("2.15.0", 0))
    assert None not in index.limited.values()


def test_staleness_follows_from_the_version_wherever_it_came_from(project, index):
    channel, stale = stock(index, 40), f"built on {day(40)}, 40 days ago"
    for source in (f"--extra-index-url {CHANNEL}", f"--find-links '{channel}/torch'"):
        write_spec(project, torch=f"--pre torch {source}")
        bench(project).expect(3, stale)
    wheel = add_wheel(project.root / "dist", "torch", nightly("2.15.0", 40))
    write_spec(project, torch=f"dist/torch/{wheel.name}")
    assert stale in bench(project).expect(0).json["warnings"][0]
    [python] = project.cache.glob("envs/*/venv/bin/python")
    project.invoke("bench", "--python", python, "--suite", "hello").expect(0, stale)
    write_spec(project, torch=f"dist/torch/{wheel.name}", stale="fail")
    bench(project).expect(3, stale)


def test_a_stale_package_that_only_the_suite_added_is_a_warning(project, index):
    add_wheel(stock(index, 0), "torchao", nightly("0.20.0", 30))
    write_spec(project)
    project.script_suite("hello", "pass", packages=["torchao"])
    assert "stale: torchao" in bench(project).expect(0).json["warnings"][0]
    write_spec(project, torch=f"torchao {FAMILY}")
    bench(project).expect(3, "stale: torchao")


def test_a_pin_for_another_platform_is_passed_over_and_uvs_options_are_understood(project, index):
    stock(index, 0)
    pins = """"torch; sys_platform == 'linux'" "torch==1.0; sys_platform == 'win32'" """
    write_spec(project, torch=f"{pins} --prerelease=allow --index pytorch={CHANNEL}")
    result = bench(project)
    assert packages(result) == {"torch": nightly("2.15.0", 0)}
    assert "1.0" not in (project.results / result.json["id"] / "lock").read_text().partition("[lock]")[0]
