"""Swaps, with both installers."""

import pytest

from support.channels import CHANNEL, INSTALLS, bench, write_spec
from support.wheels import add_wheel, day, nightly

pytestmark = INSTALLS
SHOW = """
    import os, pathlib, triton
    print("triton", triton.__version__, sorted(p.name for p in pathlib.Path(triton.__file__).parent.glob("*.py")))
    print(os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"], sep="\\n")
"""
TORCH = nightly("2.15.0", 0)


@pytest.fixture
def channel(index):
    """Two distributions own `triton/`, and the newest nightly is the one that sorts first."""
    channel = index.folder / "whl/nightly/cpu"
    add_wheel(channel, "torch", TORCH, ["pytorch-triton==3.5.0", "triton-extras"])
    code = "__version__ = '3.5.0'"
    add_wheel(channel, "pytorch-triton", "3.5.0", module="triton", code=code, files={"triton/old.py": ""})
    add_wheel(channel, "triton-extras", "1.0", module="triton", code=code, files={"triton/extra.py": ""})
    for version, age in (("3.7.0+gitffff", 9), ("3.7.0+gitcccc", 4), ("3.7.0+gitaaaa", 1)):
        add_wheel(channel, "triton", version, ["pytorch-triton"], uploaded=age)
    return channel


def swap(project, install=f"--pre triton --index-url {CHANNEL}", *flags, remove=("pytorch-triton", "triton")):
    table = {"remove": list(remove), "install": install}
    write_spec(project, "triton", SHOW, torch=f"--pre torch --index-url {CHANNEL}", swap=table)
    return bench(project, *flags, session="bench-triton")


@pytest.mark.parametrize(("installer", "attempts"), [("uv", 2), ("pip", 1)], indirect=["installer"])
def test_both_variants_run_and_the_unswapped_environment_stays_intact(project, channel, installer, attempts):
    for attempt in range(attempts):
        result = swap(project).expect(0, "median (base)", "median (swap)", "`import triton` gives 3.7.0+gitaaaa")
        assert f"3.7.0+gitaaaa was built on {day(1)}, 1 day ago" in result.output and "stale" not in result.output
        assert ("reusing" in result.output) == bool(attempt)
        base, swapped = result.json
        assert (base["variant"], swapped["variant"], base["group"]) == ("base", "swap", swapped["group"])
        assert swapped["environment"]["packages"] == {"torch": TORCH, "triton": "3.7.0+gitaaaa"}
        before, after = (project.log_of(run).splitlines()[1:] for run in (base, swapped))
        assert before[0] == "triton 3.5.0 ['__init__.py', 'extra.py', 'old.py']"
        assert after[0] == "triton 3.7.0+gitaaaa ['__init__.py']"
        assert len({*before[1:], *after[1:]}) == 4
    assert not project.leftovers()


def test_a_wheel_or_a_url_can_be_swapped_in_without_naming_what_to_remove(project, index, channel):
    wheel = add_wheel(project.root / "dist", "triton", "4.0")
    url = f"{index.url}/whl/nightly/cpu/triton/triton-3.7.0%2Bgitcccc-py3-none-any.whl"
    for install, version in ((str(wheel.relative_to(project.root)), "4.0"), (url, "3.7.0+gitcccc")):
        assert swap(project, install, remove=[]).expect(0).json[1]["environment"]["packages"] == {
            "torch": TORCH,
            "triton": version,
        }


def test_a_date_pins_the_swap_and_so_does_the_lock(project, channel):
    add_wheel(channel, "torch", nightly("2.15.0", 3), ["pytorch-triton==3.5.0"])
    runs = swap(project, f"--pre triton --index-url {CHANNEL}", "--date", day(3)).expect(0).json
    again = project.invoke("bench", "--env", project.results / runs[1]["id"] / "lock", "--json").expect(0).json
    assert [side[1]["environment"]["swapped"] for side in (runs, again)] == [{"triton": "3.7.0+gitcccc"}] * 2


def test_an_incompatible_pair_is_reported_and_the_first_variant_stays(project, channel):
    add_wheel(channel, "triton", "3.8.0+git0000", code="from torch import a_new_symbol", uploaded=0)
    swap(project).expect(3, f"torch {TORCH} and triton 3.8.0+git0000 do not work together", "a_new_symbol")
    assert [(run["variant"], run["status"]) for run in project.runs()] == [("base", "ok"), ("swap", "failed")]


def test_any_package_can_be_swapped(project, index, channel):
    for version in ("1.0", "2.0"):
        add_wheel(index.folder / "simple", "leaf", version)
    write_spec(
        project, "leaf", torch=f"--pre torch --index-url {CHANNEL}", install=["leaf==1.0"], swap={"install": "leaf"}
    )
    runs = bench(project, session="bench-leaf").expect(0).json
    assert [run["environment"]["packages"]["leaf"] for run in runs] == ["1.0", "2.0"]


def test_an_old_swap_is_measured_with_a_warning(project, channel):
    for wheel in (channel / "triton").glob("*git[ac]*"):
        wheel.unlink()
    assert f"the swap is stale: triton 3.7.0+gitffff was built on {day(9)}" in swap(project).json[1]["warnings"][0]


def test_the_shipped_triton_swap_is_refused_without_a_gpu_before_any_download(project, index):
    bench(project, session="bench-triton").expect(4, "swaps Triton, which needs a GPU", "the same C++ code")
    assert not index.requests
