"""Where torch comes from, and for which Python, when the spec does not say."""

import os
from pathlib import Path

import pytest

from nightbench.base.errors import BadInput
from nightbench.envs import family
from nightbench.specs.requirements import applicable, parse_arguments
from support.channels import bench, packages, write_spec
from support.wheels import add_wheel

OFFICIAL = "https://download.pytorch.org/whl"


@pytest.fixture
def unconfigured(project, index, monkeypatch):
    """pip has no configuration, and the machine no GPU. uv's own file makes the loopback index stand in for PyPI."""
    monkeypatch.setattr(family, "_GPU_DEVICES", ())
    config = project.write("uv.toml", {"index": [{"url": f"{index.url}/simple", "default": True}]})
    project.env |= {"PIP_CONFIG_FILE": os.devnull, "UV_CONFIG_FILE": str(config)}
    for name, version in (("torch", "2.13.0"), ("torchvision", "0.28.0")):
        add_wheel(index.folder / "whl/cpu", name, f"{version}+cpu")
        add_wheel(index.folder / "simple", name, version)
    add_wheel(index.folder / "simple", "torch", "2.14.0")


@pytest.mark.slow
@pytest.mark.in_process
def test_with_no_gpu_the_cpu_builds_are_taken_and_the_lock_finds_them_again(project, unconfigured, monkeypatch):
    write_spec(project, torch="torch", install=["torchvision"])
    result = bench(project)
    assert packages(result) == {"torch": "2.13.0+cpu", "torchvision": "0.28.0+cpu"}
    monkeypatch.setattr(family, "_GPU_DEVICES", (os.devnull,))
    bench(project, "--plan").expect(0, "install torch==2.14.0")
    lock = project.results / result.json["id"] / "lock"
    project.invoke("bench", "--env", lock, "--plan").expect(0, "install torch==2.13.0+cpu")


@pytest.mark.slow
@pytest.mark.in_process
def test_pypi_serves_what_the_cpu_index_cannot_and_a_configured_pip_is_obeyed(project, index, unconfigured):
    write_spec(project, torch="torch==2.14.0")
    bench(project, "--plan").expect(0, "install torch==2.14.0")
    write_spec(project, torch="torch==2.13.0")
    index.login = "not:ours"
    assert "+cpu" not in bench(project, "--plan").expect(0, "is unreachable, so torch comes from PyPI").output
    index.requests.clear()
    project.env["PIP_FIND_LINKS"] = str(project.root)
    bench(project, "--plan").expect(0, "install torch==2.13.0")
    assert not index.fetched("^whl")


@pytest.mark.slow
@pytest.mark.in_process
def test_a_torch_with_no_wheel_for_the_host_names_a_python_that_has_one(project, index, installer):
    add_wheel(index.folder / "simple", "torch", "2.13.0", tag="cp39-none-any")
    write_spec(project, torch="torch==2.13.0")
    assert "so Python 3.9 is used" in bench(project, "--plan").output


@pytest.mark.slow
@pytest.mark.in_process
def test_a_torch_that_no_python_has_is_an_error_of_its_own(project, index):
    add_wheel(index.folder / "simple", "torch", "2.13.0", tag="cp39-none-any")
    write_spec(project, torch="torch==2.12.0")
    assert "is used" not in bench(project).expect(3, "2.12.0").output


@pytest.mark.parametrize(
    ("text", "own_index", "options"),
    [
        ("--torch-backend=cu130", True, [("--index-url", f"{OFFICIAL}/cu130")]),
        ("--torch-backend cpu", False, [("--extra-index-url", f"{OFFICIAL}/cpu")]),
        ("--torch-backend=auto --prerelease=explicit --system", True, []),
        (
            "--default-index https://a --index b=https://b",
            True,
            [("--extra-index-url", "https://a"), ("--index-url", "https://b")],
        ),
        ("--index https://b?x=1 --prerelease allow", False, [("--pre",), ("--extra-index-url", "https://b?x=1")]),
    ],
)
def test_uvs_options_become_pips(text, own_index, options):
    assert parse_arguments(f"torch {text}", Path(), "spec", own_index).options == options


@pytest.mark.parametrize("text", ["--torch-backend=cuda", "--prerelease=alow"])
def test_a_value_that_uv_lacks_is_refused(text):
    with pytest.raises(BadInput, match=text.partition("=")[2]):
        parse_arguments(f"torch {text}", Path(), "spec")


def test_markers_are_judged_for_the_environments_python_and_not_the_hosts():
    lines = ["a; python_version < '3.10'", "b; python_version >= '3.10' --hash=sha256:00", "c"]
    assert applicable(lines, "3.9.21") == [lines[0], "c"]
    assert applicable(lines, "3.14t") == lines[1:]
