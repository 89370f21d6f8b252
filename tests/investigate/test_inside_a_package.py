"""`bisect` and `compare` on the files and the commits of a small package."""

import shutil
from unittest import mock

import pytest

from nightbench.investigate.bisection.commit_search import CommitSearch
from nightbench.investigate.bisection.culprit import _bringing_the_change
from nightbench.investigate.bisection.trials import OutOfTime
from nightbench.judge.causes.suspects import likeliest_first
from nightbench.model.bisection import Bisection, Mark, Trial
from support.browser import report_in_browser
from support.channels import CHANNEL, write_spec
from support.project import commit_all
from support.quick_sides import cost_suite
from support.toy import SOURCE, Toy, contents
from support.wheels import add_wheel, day, nightly

pytestmark = [pytest.mark.usefixtures("few_pairs"), pytest.mark.in_process]
SLOW = {"src/toy/a.py": "cost = lambda: 25\n"}


@pytest.fixture
def suite(project):
    return [*cost_suite(project, "import toy; COST = toy.cost()"), "--json"]


def spec_for(project, toy, python):
    source = {"repo": str(toy.repo), "build": ["{python}", "build.py", str(toy.builds)]}
    project.write("envspecs/toy.toml", {"from": f"venv:{python.parents[1]}", "source": {"toy": source}})
    return "--env=toy"


@pytest.mark.slow
def test_two_builds_of_one_version_lead_to_the_files_and_the_commit(project, suite):
    toy = Toy(project.folder)
    good = toy.install("good")
    toy.harmless(2)
    guilty = toy.commit(
        "Share the cost", {"src/toy/a.py": "from .c import cost\n", "src/toy/c.py": "cost = lambda: 25"}
    )
    toy.commit("Reword a", {"src/toy/a.py": "from .c import cost  # more\n"})
    bad = toy.install("bad")
    toy.harmless(1)
    before = contents(good) | contents(bad)
    result = project.invoke("bisect", f"--good={good}", f"--bad={bad}", f"--source=toy=file://{toy.repo}", *suite)
    found = result.expect(0, "The files that bring it: toy/a.py, toy/c.py", f"The commit of toy: {guilty}").json
    assert found["culprit"] == {
        "packages": ["toy"],
        "setting": None,
        "commit": guilty,
        "files": ["toy/a.py", "toy/c.py"],
    }
    assert "skipped" in {trial["mark"] for trial in found["trials"]}  # a.py alone does not import
    assert Bisection.model_validate(found).as_json() == found
    with report_in_browser(project) as page:
        assert page.inner_text("h1").startswith("Slower: cost")
        assert f"{guilty[:10]} of toy: Share the cost · in toy/a.py, toy/c.py" in page.inner_text("#findings")
    assert (contents(good) | contents(bad) == before, project.leftovers()) == (True, [])


@pytest.mark.slow
def test_a_commit_inside_a_merged_branch_is_found_past_one_that_does_not_import(project, suite):
    toy = Toy(project.folder)
    python = toy.install("python")
    toy.commit("Break it", {"src/toy/unused.py": "import nothing\n"})
    toy.commit("Mend it", {"src/toy/unused.py": ""})
    toy.git("switch", "--quiet", "--create", "feature")
    guilty = toy.commit("Slow it", SLOW)
    toy.harmless(1, "src/toy/b.py")
    toy.git("switch", "--quiet", "main")
    toy.harmless(1)
    toy.git("merge", "--quiet", "--no-edit", "feature")
    ends = [f"--good=toy:{toy.first[:8]}", "--bad=toy:main", "--source=toy=../toy"]
    found = project.invoke("bisect", f"--python={python}", *ends, *suite).expect(0, "Slow it").json
    assert found["culprit"] == {"packages": ["toy"], "setting": None, "commit": guilty, "files": ["toy/a.py"]}
    assert (found["first_bad"]["side"], toy.git("status", "--porcelain")) == (f"toy:{guilty}", "")


@pytest.mark.slow
def test_native_commits_are_built_once_or_else_listed(project, suite):
    toy = Toy(project.folder, is_native=True)
    python = toy.install("python")
    toy.harmless(1, "csrc/cost.c")
    toy.harmless(2)
    guilty = toy.commit("Raise the cost", {"csrc/cost.c": SOURCE % (25, "cost")})
    toy.harmless(1, "csrc/other.c")
    toy.harmless(1, "docs/page.md")
    ends = [f"--good=toy:{toy.first}", "--bad=toy:HEAD", *suite]
    listed = project.invoke("bisect", f"--python={python}", f"--source=toy={toy.repo}", *ends)
    found = listed.expect(0, "The Python files are ruled out", "3 commits left").json
    assert (found["culprit"]["commit"], guilty in [each["commit"] for each in found["suspects"]]) == (None, True)
    found = project.invoke("bisect", spec_for(project, toy, python), *ends).expect(0).json
    assert (found["culprit"]["commit"], found["culprit"]["files"]) == (guilty, [])
    built = toy.builds.read_text().split()
    project.invoke("compare", "--env=toy", f"--base=toy:{guilty}~1", f"--head=toy:{guilty}", *suite).expect(9)
    assert toy.builds.read_text().split() == built == list(dict.fromkeys(built))


@pytest.mark.slow
def test_a_python_commit_of_a_native_package_needs_no_build(project, suite):
    toy = Toy(project.folder, is_native=True)
    python = toy.install("python")
    toy.harmless(1, "csrc/cost.c")
    guilty = toy.commit("Slow it", SLOW)
    toy.harmless(1)
    found = project.invoke(
        "bisect", spec_for(project, toy, python), f"--good=toy:{toy.first}", "--bad=toy:HEAD", *suite
    )
    assert (found.expect(0).json["culprit"]["commit"], toy.builds.exists()) == (guilty, False)


@pytest.mark.slow
def test_python_that_needs_newer_native_code_is_not_blamed_for_failing(project, suite):
    toy = Toy(project.folder, is_native=True)
    python = toy.install("python")
    toy.commit("Rename", {"csrc/cost.c": SOURCE % (5, "price"), "src/toy/b.py": "from ._native import price as cost"})
    guilty = toy.commit("Slow it", SLOW)
    found = project.invoke(
        "bisect", spec_for(project, toy, python), f"--good=toy:{toy.first}", "--bad=toy:HEAD", *suite
    )
    assert (found.expect(0).json["culprit"]["commit"], found.json["culprit"]["files"]) == (guilty, ["toy/a.py"])


@pytest.mark.slow
def test_python_that_is_slow_only_on_older_native_code_is_not_blamed(project, suite):
    toy = Toy(project.folder, is_native=True)
    good, fallback = toy.install("good"), "try:\n    from ._native import price as cost\nexcept ImportError:\n"
    toy.commit("Rename", {"csrc/cost.c": SOURCE % (5, "price"), "src/toy/b.py": f"{fallback}    cost = lambda: 25"})
    guilty = toy.commit("Raise the cost", {"csrc/cost.c": SOURCE % (25, "price")})
    ends = [f"--good={good}", f"--bad={toy.install('bad')}"]
    found = project.invoke("bisect", spec_for(project, toy, good), *ends, *suite).expect(0).json["culprit"]
    assert (found["commit"], found["files"]) == (guilty, [])
    ends = [f"--good=toy:{toy.first}", "--bad=toy:HEAD", f"--source=toy={toy.repo}", f"--python={good}"]
    project.invoke("bisect", *ends, *suite).expect(0, "It changes native code too")


@pytest.mark.slow
def test_generated_python_is_built_or_refused_and_a_link_is_followed(project, suite):
    toy = Toy(project.folder)
    python, generator = toy.install("python"), "open('src/toy/a.py', 'w').write('cost = lambda: %d')"
    toy.commit("Generate a", {"build.py": generator % 5, "src/toy/a.py": None, "shared/b.py": "cost = lambda: 5"})
    (toy.repo / "src/toy/b.py").unlink()
    (toy.repo / "src/toy/b.py").symlink_to("../../shared/b.py")
    toy.commit("Share b", {})
    toy.commit("Slow it", {"build.py": generator % 25})
    sides = ["--base=toy:HEAD~1", "--head=toy:HEAD", *suite]
    project.invoke("compare", f"--python={python}", f"--source=toy={toy.repo}", *sides).expect(2, "build.py")
    found = project.invoke("compare", spec_for(project, toy, python), *sides).expect(9).json
    assert found["verdicts"][0]["ratio"] == pytest.approx(3)


@pytest.mark.slow
def test_a_package_that_is_not_installed_is_built_once_for_two_python_commits(project, suite):
    toy = Toy(project.folder, is_native=True)
    python = toy.install("python")
    for installed in python.parents[1].glob("lib/*/site-packages/toy*"):
        shutil.rmtree(installed)
    toy.commit("Slow it", SLOW)
    project.invoke("compare", spec_for(project, toy, python), "--base=toy:HEAD~1", "--head=toy:HEAD", *suite).expect(9)
    assert toy.builds.read_text().split() == [toy.first]


@pytest.mark.slow
def test_a_commit_is_a_side_and_its_run_and_its_lock_repeat_it(project, suite):
    toy = Toy(project.folder)
    python = toy.install("python")
    toy.commit("Make a package of a", {"src/toy/a.py": None, "src/toy/a/__init__.py": "cost = lambda: 25"})
    flags = [f"--source=toy={toy.repo}", *suite]
    found = (
        project.invoke("compare", f"--python={python}", f"--base={python}", "--head=toy:main", *flags).expect(9).json
    )
    again = project.invoke("compare", f"--base={found['base']}", f"--head={found['head']}", *suite).expect(9).json
    assert [each["verdicts"][0]["ratio"] for each in (found, again)] == pytest.approx([3, 3])
    assert "[lock.package]" in (project.results / found["head"] / "lock").read_text()
    newer = toy.install("newer")  # its folder a/ would hide the older a.py
    found = project.invoke("compare", f"--python={newer}", "--base=toy:main~1", *flags).expect(9).json
    assert found["verdicts"][0]["ratio"] == pytest.approx(3)


@pytest.mark.slow
def test_what_would_not_measure_the_commit_is_refused(project, suite):
    toy = Toy(project.folder, is_native=True)
    given = [f"--python={toy.install('python')}", f"--source=toy={toy.repo}"]
    toy.commit("Raise the cost", {"csrc/cost.c": SOURCE % (25, "cost")})
    toy.commit("Slow it", SLOW)
    project.invoke("compare", *given, "--base=toy:HEAD~2", "--head=toy:HEAD", *suite).expect(
        2, "csrc/cost.c", "`build`"
    )
    project.invoke("compare", *given, "--base=toy:HEAD", *suite).expect(2, "csrc/cost.c")
    sides = [*given, "--base=toy:HEAD~1", "--head=toy:HEAD"]
    project.invoke("compare", *sides, *project.script_suite("other", "pass")).expect(2, "no case imports toy")
    project.write("suites/alone.toml", {"workload": "command", "run": ["{python}", "-I", "-c", "import toy"]})
    project.invoke("compare", *sides, "--suite=alone").expect(2, "cannot be watched")
    project.write("toy/__init__.py", "cost = lambda: 1")
    project.invoke("compare", *sides, *suite).expect(2, "use git:REF")


@pytest.mark.slow
def test_triage_tells_of_the_nightly_and_goes_on_to_its_commit_on_main(project, index, github, monkeypatch):
    monkeypatch.setattr("nightbench.notify.github_api._BETWEEN_WRITES_SECONDS", 0)
    torch = Toy(project.folder)
    write_spec(project, torch=f"--pre torch --index-url {CHANNEL}", suites=["cost"], max_age_days=99)
    cost_suite(project, "from torch.optim import COST")
    commit_all(project.root)

    def night(days_ago, runs):
        subject = f"{day(days_ago)} nightly release ({torch.git('rev-parse', 'HEAD')})"
        built = torch.git("commit-tree", "HEAD^{tree}", "-m", subject)
        files = {f"torch/{name}": (torch.repo / "torch" / name).read_text() for name in ("optim.py", "other.py")}
        files["torch/version.py"] = f"git_version = '{built}'"
        add_wheel(index.folder / "whl/nightly/cpu", "torch", nightly("2.15.0", days_ago), files=files)
        project.invoke(*["bench", "--env=nightly-cpu"] * runs).expect(0)

    def triage():
        [incident] = project.invoke("triage", f"--source=torch={torch.repo}", "--notify=github", "--json").json[
            "incidents"
        ]
        return incident["bisect"], github.ours()[0]["title"]

    torch.commit("Add torch", {"torch/__init__.py": "", "torch/optim.py": "COST = 10\n", "torch/other.py": ""})
    night(1, runs=6)
    torch.harmless(2, "torch/optim.py")
    guilty = torch.commit("Slow the optimizer", {"torch/optim.py": "COST = 30\n"})
    torch.harmless(1, "torch/other.py")
    night(0, runs=1)
    with mock.patch.object(CommitSearch, "_finish", side_effect=OutOfTime):
        found, title = triage()
    assert (found["finished"], found["culprit"]["files"], "from torch" in title) == (False, ["torch/optim.py"], True)
    found, title = triage()
    assert (found["finished"], found["culprit"]["commit"], found["subject"]) == (True, guilty, "Slow the optimizer")
    assert f"the commit {guilty[:10]} of torch" in title
    with report_in_browser(project) as page:
        assert f"the commit {guilty[:10]} of torch: Slow the optimizer · in torch/optim.py" in page.inner_text(
            ".incident"
        )
        assert page.inner_text(".incident h3 a").lower() in title.lower()


def test_bad_sources_and_refs_are_named(project, suite):
    toy = Toy(project.folder)
    source = f"--source=toy={toy.repo}"
    for flags, words in [
        (["--good=toy:main", "--bad=toy:main"], "--source toy=REPOSITORY"),
        (["--good=toy:main", "--bad=toy:main", "--source=toy"], "PACKAGE=REPOSITORY"),
        (["--good=toy:main", "--bad=toy:main", "--source=toy=nowhere"], "is no git repository"),
        (["--good=toy:main", "--bad=toy:--all", source], "no such branch"),
        (["--good=toy:main", "--bad=toy:main", source], "has no commit that"),
        (["--good=toy:main", "--bad=git:HEAD", source], "commits of one package"),
    ]:
        project.invoke("bisect", *flags, *suite).expect(2, words)
    project.write("envspecs/x.toml", {"torch": "torch", "source": {"toy": {"build": "pip install ."}}})
    project.invoke("bisect", "--env=x", "--good=toy:a", "--bad=toy:b", *suite).expect(2, "would change the environment")


@pytest.mark.parametrize(("error", "likely"), [("", ["helper.py"]), ("cannot import name 'x' from 'helper'", [])])
def test_files_that_do_not_run_together_are_tried_as_far_as_they_do(error, likely):
    def trial(names):
        if "broken.py" in names or ("slow.py" in names and "helper.py" not in names):
            return Trial(mark=Mark.SKIPPED, reason=error)
        return Trial(mark=Mark.BAD if "slow.py" in names else Mark.GOOD, reason="")

    changed = ["slow.py", "broken.py", "helper.py"]
    assert sorted(_bringing_the_change(["slow.py", "broken.py", *likely], changed, trial)) == ["helper.py", "slow.py"]
    assert _bringing_the_change(["broken.py", "helper.py"], changed, trial) == []


def test_the_likeliest_commit_shares_a_rare_word_with_what_the_case_runs():
    commits = {
        "other": ("Tidy the loops", ["aten/src/ATen/native/Sorting.cpp"]),
        "gpu": ("Speed up tril", ["aten/src/ATen/native/cuda/TriangularOps.cu"]),
        "cpu": ("Speed up tril", ["aten/src/ATen/native/TriangularOps.cpp"]),
    }
    assert likeliest_first(commits, ["aten::tril", "apply_triu_tril"], on_cpu=True) == ["cpu", "other", "gpu"]
