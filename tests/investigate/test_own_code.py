"""Each side of a comparison runs its own code, or the comparison is refused. The head always costs three times more."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.needs import program
from support.project import commit_all, git, wait_until
from support.quick_sides import use_small_torch

pytestmark = pytest.mark.in_process

KEYS = {"stdout": {"time_ms": r"cost (\d+)"}, "metrics": {"wall time": {"better": "none"}}}
EXTENSION = """
    #include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_fast"};
    PyMODINIT_FUNC PyInit__fast(void) {
        PyObject *module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "COST", %d);
        return module;
    }
"""
BUILD = ["gcc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "fast.c", "-o", "lib/_fast.so"]
ONE_PAIR = ["--fail-on=failed,missing", "--json"]
PROGRAM = '#include <stdio.h>\nint main() { puts("cost %d"); }'


class Sides:
    """A project with a venv in its working tree, as many have."""

    def __init__(self, project):
        self.project = project
        venv.create(project.root / ".venv", symlinks=True)
        self.python, self.site = project.root / ".venv/bin/python", next(project.root.glob(".venv/lib/*/site-packages"))
        project.write(".gitignore", ".venv\n*.so\nbuild\n_version.py\n*.dat\n__pycache__")

    def install(self, name, text):
        self.project.write(self.site / name, text)

    def script(self, imports="from lib import COST", **keys):
        self.project.script_suite("cost", f"{imports}\nprint('cost', COST)", **KEYS | keys)

    def command(self, *run, **keys):
        self.project.write("suites/cost.toml", {"workload": "command", "run": list(map(str, run)), **KEYS | keys})

    def change(self, name, text="COST = %d"):
        self.project.write(name, text % 10)
        commit_all(self.project.root)
        self.project.write(name, text % 30)

    def run(self, *argv):
        subprocess.run(argv, cwd=self.project.root, check=True)

    def compare(self, *flags):
        return self.project.invoke(
            "compare", "--python", self.python, "--base=git:main", "--suite=cost", *ONE_PAIR, *flags
        )

    def costs(self, *flags):
        verdict = self.compare(*flags).expect(0).json["verdicts"][0]
        return verdict["base"], verdict["head"]


@pytest.fixture
def sides(project):
    return Sides(project)


@pytest.mark.parametrize(
    ("folder", "installed"),
    [(".", "released"), ("src", "released"), ("src", "not"), ("deep/er", "by a .pth file"), ("python", "by a link")],
)
def test_a_script_imports_each_sides_own_package(project, sides, folder, installed):
    sides.script("from mine.core import COST")
    project.write(f"{folder}/mine/__init__.py", "")
    sides.change(f"{folder}/mine/core.py")
    if installed == "released":
        sides.install("mine/__init__.py", "")
        sides.install("mine/core.py", "COST = 7")
    elif installed == "by a .pth file":
        sides.install("mine.pth", str(project.root / folder))
    elif installed == "by a link":
        (sides.site / "mine").symlink_to(project.root / folder / "mine")
    assert sides.costs() == (10, 30)
    origins = [run["cases"][0]["code"]["origins"] for run in project.runs()]
    assert origins == [{"mine": str(Path(folder, "mine/__init__.py"))}] * 2


def test_a_function_and_its_subprocess_import_their_own_package_before_an_installed_one(project, sides):
    use_small_torch(project)
    script = """
        import subprocess, sys, kernels
        def setup(params, device):
            cost = subprocess.check_output([sys.executable, "-c", "import kernels; print(kernels.COST)"])
            return {"run": int, "metrics": lambda: {"own_ms": kernels.COST + int(cost)}}
    """
    project.write("suites/cost.py", script)
    keys = {"entry": f"{project.root}/suites/cost.py:setup", "params": {"max_seconds": 0.01}}
    project.write("suites/cost.toml", {"workload": "function", **keys})
    sides.install("kernels/__init__.py", "COST = 7")
    sides.change("kernels/__init__.py")
    assert sides.costs("--metric=own_ms") == (20, 60)
    project.invoke("bench", "--python", sides.python, "--suite=cost").expect(0, "the installed kernels is measured")


@pytest.mark.parametrize("is_a_package", [False, True])
def test_a_folder_that_is_no_package_is_put_right_or_refused(project, sides, is_a_package):
    sides.script("from kernels.mm import COST")
    sides.install("kernels/mm.py", "COST = 7")
    sides.change("kernels/mm.py")
    if is_a_package:
        sides.install("kernels/__init__.py", "")
        sides.compare().expect(2, "kernels/mm.py differs", "takes kernels.mm from")
    else:
        assert sides.costs() == (10, 30)


def test_a_package_in_an_unusual_folder_is_refused_until_the_suite_names_that(project, sides):
    sides.script("from mine import COST")
    sides.install("mine/__init__.py", "COST = 7")
    sides.change("packages/mine/mine/__init__.py")
    sides.compare().expect(2, "takes mine from", "PYTHONPATH")
    sides.script("from mine import COST", env={"PYTHONPATH": "{project}/packages/mine"})
    assert sides.costs() == (10, 30)


@pytest.mark.parametrize(
    ("changed", "installed"),
    [
        ("libs/core/acme/core/__init__.py", "acme/core"),
        ("libs/core/acme/tune.json", "acme"),
        ("src/__init__.py", "acme"),
    ],
    ids=["in a namespace", "by its data", "under another name"],
)
def test_an_installed_copy_of_a_package_that_differs_is_refused(project, sides, changed, installed):
    sides.script(f"from {installed.replace('/', '.')} import COST")
    sides.install(f"{installed}/__init__.py", "COST = 7")
    project.write(Path(changed).with_name("__init__.py"), "")
    if changed.startswith("src"):
        project.write("setup.py", "setup(name='Acme', package_dir={'acme': 'src'})")
        sides.install("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
        sides.install("acme-1.dist-info/RECORD", "acme/__init__.py,,\n")
    sides.change(changed)
    sides.compare().expect(2, "takes acme")


def test_a_dependency_that_only_shares_a_name_or_a_folder_with_the_project_stays(project, sides):
    sides.install("datasets/__init__.py", "ROWS = 1")
    sides.install("datasets-1.dist-info/METADATA", "Name: datasets\nVersion: 1\n")
    project.write("build/dep/dep.py", "")
    commit_all(project.root / "build/dep")
    sides.install("dep.pth", str(project.root / "build/dep"))
    sides.script("import dep; from src.datasets import COST")
    sides.change("src/datasets.py", "from datasets import ROWS; COST = %d")
    assert sides.costs() == (10, 30)
    project.write("datasets/__init__.py", "")
    sides.compare().expect(9, "datasets came from the project", "`packages`")
    shutil.rmtree(project.root / "src")
    git(project.root, "checkout", "src")
    commit_all(project.root)
    sides.script("from src.datasets import COST", packages=["datasets"])
    assert sides.costs() == (10, 10)


def test_a_child_that_cannot_be_watched_is_refused_if_the_interpreter_has_a_copy(project, sides):
    child = "[sys.executable, '-c', 'import mine; print(mine.COST)'], env={}, text=True"
    sides.script(f"import subprocess, sys; COST = subprocess.check_output({child})")
    sides.change("mine/__init__.py")
    sides.install("mine/__init__.py", "COST = 7")
    sides.compare().expect(2, "cannot be watched")


def test_data_that_only_the_working_tree_has_or_that_both_read_from_it_is_refused(project, sides):
    project.write("tuned.dat", "2")
    sides.script("import os; COST = open('../tuned.dat').read() if os.path.exists('../tuned.dat') else 50")
    commit_all(project.root)
    sides.compare().expect(2, "tuned.dat, which git:main lacks")
    sides.script(f"COST = open({str(project.root / 'conf')!r} + '/cost.txt').read()")
    sides.change("conf/cost.txt", "%d")
    sides.compare().expect(2, "cost.txt, of the working tree")
    sides.command("sh", "-c", 'echo cost $(cat "$0/cost.txt")', project.root / "conf")
    assert sides.costs() == (10, 30)


def test_a_wrapper_that_goes_to_the_working_tree_is_refused(project, sides):
    project.write("run.sh", f"cd '{project.root}'; sh cost.sh")
    sides.command("sh", "../run.sh")
    sides.change("cost.sh", "echo cost %d")
    sides.compare().expect(2, "my project, of the working tree")


def test_a_build_must_stay_inside_its_side(project, sides):
    sides.command("bench", build=["gcc", "bench.c", "-o", str(project.bin / "bench")])
    sides.change("bench.c", PROGRAM)
    sides.compare().expect(2, "bin/bench, and not a build of their own")
    sides.command("bench", build=["gcc", "bench.c", "-o", "bench"])
    sides.compare().expect(2, "bin/bench, and not a build of their own")
    sides.command("bench", build=["{python}", "-m", "pip", "install", "-e", "."])
    sides.compare().expect(2, "'build' must not install")


def test_a_python_that_cannot_be_watched_is_refused_if_it_has_a_copy(project, sides):
    sides.command("{python}", "-I", "-c", "import sys; sys.path += ['..']; import mine; print('cost', mine.COST)")
    sides.change("mine/__init__.py")
    assert sides.costs() == (10, 30)
    sides.install("mine/__init__.py", "COST = 7")
    sides.compare().expect(2, "cannot be watched")


@pytest.mark.parametrize("how", ["word", "shell", "cwd", "in the script"])
def test_a_full_path_into_the_working_tree_means_each_sides_own(project, sides, how):
    project.write("cost.py", "import lib; print('cost', lib.COST)")
    if how == "word":
        sides.command("{python}", project.root / "cost.py")
    elif how == "shell":
        sides.command("sh", "-c", f"python '{project.root}/cost.py'")
    elif how == "cwd":
        sides.command("{python}", "cost.py", cwd=str(project.root))
    else:
        sides.script(f"import sys; sys.path.insert(0, {str(project.root / 'deep/er')!r}); from lib import COST")
    sides.change("deep/er/lib.py" if how == "in the script" else "lib.py")
    assert sides.costs() == (10, 30)


@pytest.mark.parametrize("how", ["relative", "full", "wrapped", "on the PATH", "installed"])
def test_a_program_that_was_built_once_is_refused_and_a_build_gives_each_side_its_own(project, sides, how):
    built, build = project.root / "build/bench", [["mkdir", "-p", "build"], ["gcc", "bench.c", "-o", "build/bench"]]
    project.write("run.sh", f"'{built}'")
    project.env["PATH"] += f":{built.parent}"
    words = {"relative": ["./build/bench"], "full": [built], "wrapped": ["sh", "run.sh"]}.get(how, ["bench"])
    sides.command(*words, cwd="{project}")
    sides.change("bench.c", PROGRAM)
    for command in build:
        sides.run(*command)
    if how == "installed":
        shutil.move(built, project.bin)
    sides.compare().expect(2, "bench.c differs" if how == "installed" else "build/bench", "`build = ")
    if how in ("relative", "full", "on the PATH"):
        before = built.stat().st_mtime_ns
        sides.command(*words, cwd="{project}", build=build)
        assert (sides.costs(), built.stat().st_mtime_ns, project.leftovers()) == ((10, 30), before, [])


def test_bench_builds_in_the_working_tree_and_a_build_that_fails_is_shown(project, sides):
    sides.command("../bench", build=["gcc", "bench.c", "-o", "{project}/bench"])
    project.write("bench.c", PROGRAM % 10)
    project.invoke("bench", "--python", sides.python, "--suite=cost").expect(0, "10 ms")
    project.write("bench.c", "no C at all")
    project.invoke("bench", "--python", sides.python, "--suite=cost").expect(3, "the build `gcc", "bench.c:1")


WITH_A_FALLBACK = (
    "try:\n    from ._fast import COST\nexcept ImportError:\n    COST = 50\nfrom ._version import VERSION\n"
)


@pytest.mark.parametrize("where", ["in place", "installed", "nowhere"])
def test_one_build_of_an_extension_serves_both_sides_only_while_python_alone_differs(project, sides, where):
    sides.script(imports := "from lib import COST; from lib.scale import SCALE; COST *= SCALE")
    for name, text in {"lib/__init__.py": WITH_A_FALLBACK, "lib/_version.py": "VERSION = 1", "setup.py": ""}.items():
        project.write(name, text)
    project.write("fast.c", EXTENSION % 2)
    project.write("lib/_fast/__init__.pyi", "COST: int")
    sides.change("lib/scale.py", "SCALE = %d")
    if where != "nowhere":
        sides.run(*BUILD)
    if where == "installed":
        shutil.copytree(project.root / "lib", sides.site / "lib")
        git(project.root, "clean", "-Xf", "lib")
    assert sides.costs() == ((500, 1500) if where == "nowhere" else (20, 60))
    commit_all(project.root)
    if where != "nowhere":
        project.write("setup.py", "FLAGS = '-O0'")
        sides.compare().expect(2, "setup.py differs", "_fast.so, which it did not build")
    project.write("fast.c", EXTENSION % 6)
    sides.compare().expect(2, "fast.c differs")
    sides.script(imports, build=[BUILD, ["sh", "-c", "echo VERSION = 1 > lib/_version.py"]])
    assert sides.costs() == (60, 180)


def test_a_library_that_only_the_working_tree_has_is_refused(project, sides):
    loads = "import ctypes, os\nCOST = ctypes.CDLL('../k.so').cost() if os.path.exists('../k.so') else 150"
    sides.script(loads)
    sides.change("k.c", "int cost() { return %d; }")
    sides.run("gcc", "-shared", "k.c", "-o", "k.so")
    sides.compare().expect(2, "k.so, which git:main lacks")


def test_a_source_that_the_case_compiles_itself_needs_no_build_nor_does_one_that_is_declared_idle(project, sides):
    sides.command("sh", "-c", "gcc ../bench.c -o '{out}/bench' && '{out}/bench'")
    sides.change("bench.c", PROGRAM)
    assert sides.costs() == (10, 30)
    sides.command("echo", "cost 5")
    sides.compare().expect(2, "bench.c differs, and nothing builds it", "`build = []`")
    sides.command("echo", "cost 5", build=[])
    assert sides.costs() == (5, 5)


def test_a_comparison_that_compared_nothing_fails_with_the_bases_error(project, sides):
    project.write("cost.dat", "10")
    sides.script("COST = open('../cost.dat').read()")
    commit_all(project.root)
    sides.compare().expect(6, "nothing was compared", "FileNotFoundError", "cost.dat")
    project.script_suite("other", "print('cost 1')", **KEYS)
    sides.compare("--suite=other").expect(0, "warning: cost is not compared", "FileNotFoundError")
    sides.script(f"COST = open({str(project.root / 'cost.dat')!r}).read()")
    commit_all(project.root)
    assert sides.costs() == (10, 10)


@pytest.mark.parametrize("name", ["suites/cost.py", "suites/sizes.py", "lib.py"])
def test_a_benchmark_that_differs_is_named_beside_the_verdict(project, sides, name):
    sides.script("import sizes, lib; COST = 10")
    for module in ("suites/sizes.py", "lib.py"):
        project.write(module, "")
    commit_all(project.root)
    project.write(name, (project.root / name).read_text() + "\n# edited")
    result, differing = sides.compare().expect(0), [] if name == "lib.py" else [name]
    assert result.json["verdicts"][0]["benchmark_differs"] == differing
    stored = ["compare", "--base", result.json["base"], "--head", result.json["head"], "--format=markdown"]
    assert (f"differs: {name}" in project.invoke(*stored).stdout) == bool(differing)


def test_a_project_that_hides_the_package_in_which_two_interpreters_differ_is_refused(project, sides):
    sides.script("import sys; sys.path.insert(0, '..'); from mine import COST")
    project.write("mine/__init__.py", "COST = 1")
    venv.create(other := project.folder / "other", symlinks=True)
    for version, site in enumerate([sides.site, *other.glob("lib/*/site-packages")]):
        project.write(site / "mine/__init__.py", f"COST = {version + 1}0")
        project.write(site / f"mine-{version}.dist-info/METADATA", f"Name: mine\nVersion: {version}\n")
        project.write(site / f"mine-{version}.dist-info/RECORD", "mine/__init__.py,,\n")
    flags = ["compare", "--base", sides.python, "--head", other, "--suite=cost", "--json"]
    project.invoke(*flags).expect(2, "differ in the installed mine")
    sides.script("from mine import COST")
    assert project.invoke(*flags, "--fail-on=none").expect(0).json["verdicts"][0]["ratio"] == pytest.approx(2)


def test_files_in_git_lfs_are_each_sides_own(project, sides, monkeypatch):
    project.env["PATH"] += f":{Path(program('git-lfs')).parent}"
    monkeypatch.setenv("PATH", project.env["PATH"])
    commit_all(project.root)
    for words in (["install", "--local"], ["track", "*.bin"]):
        git(project.root, "lfs", *words)
    git(project.root, "clone", "--bare", ".", remote := project.folder / "remote.git")
    git(project.root, "remote", "add", "origin", remote.as_uri())
    sides.script("COST = open('../cost.bin').read()")
    sides.change("cost.bin", "%d")
    assert sides.costs() == (10, 30)
    git(project.root, "push", "origin", "main")
    shutil.rmtree(project.root / ".git/lfs/objects")  # as in a clone that has fetched only its own commit's
    assert sides.costs() == (10, 30)
    for store in (project.root / ".git", remote):
        shutil.rmtree(store / "lfs/objects")
    sides.compare().expect(3, "Git LFS cannot give cost.bin", "git lfs fetch")


SERVER = """
    import http.server, lib
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % lib.COST)
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    open("port.dat", "w").write(str(server.server_port))
    server.serve_forever()
"""
CHAIN = """
    import os, sys, time, nightbench
    with nightbench.chain() as night:
        night.start([sys.executable, "serve.py"])
        while not os.path.exists("port.dat"):
            time.sleep(0.01)
        night.compare(python=".venv/bin/python", base="git:main", suite="cost")
"""


@pytest.mark.slow
def test_one_server_for_both_sides_is_refused_whoever_started_it(project, sides):
    port = project.root / "port.dat"
    url = f"'http://127.0.0.1:' + open({str(port)!r}).read()"
    client = f"from urllib.request import *; COST = build_opener(ProxyHandler({{}})).open({url}).read().decode()"
    project.write("serve.py", SERVER)
    sides.script(client)
    project.write("night.py", CHAIN)
    sides.change("lib.py")
    variables = project.env | {"PYTHONPATH": str(Path(__file__).parents[2] / "bench")}
    chain = subprocess.run(
        [sys.executable, "night.py"], cwd=project.root, env=variables, capture_output=True, text=True
    )
    assert (chain.returncode, "serve.py for both sides" in chain.stderr) == (1, True)
    port.unlink()
    with subprocess.Popen([sys.executable, "-m", "serve"], cwd=project.root, env=project.env) as server:
        try:
            wait_until(lambda: port.exists() and port.read_text())
            sides.compare().expect(2, f"one server (pid {server.pid})")
            sides.script(client, shared_server=True)
            assert sides.costs() == (30, 30)
            sides.script()
            commit_all(project.root)
            assert sides.costs() == (30, 30)  # nothing connects to it
        finally:
            server.kill()


def nights(project, sides, count=6):
    project.invoke(*["bench", "--python", sides.python, "--suite=cost"] * count).expect(0)


def triaged(project, code):
    document = project.invoke("triage", "--budget=5m", "--json").expect(code).json
    return [incident["status"] for incident in document["incidents"]], json.dumps(document)


@pytest.mark.slow
def test_triage_finds_the_commit_although_a_wheel_is_installed_anew_each_night(project, sides, few_pairs):
    sides.script("from mine import COST")
    for cost, count in ((10, 6), (30, 1)):
        for name in ("src/mine.py", sides.site / "mine.py"):
            project.write(name, f"COST = {cost}  # {'x' * cost}")
        commit_all(project.root)
        nights(project, sides, count)
    assert triaged(project, 9)[0] == ["explained"]


@pytest.mark.slow
@pytest.mark.parametrize(("cases", "slowed", "code"), [("a", "a", 9), ("ab", "a", 9), ("ab", "ab", 0)])
def test_triage_dismisses_a_slower_good_side_only_if_the_other_cases_are_slower_too(
    project, sides, few_pairs, cases, slowed, code
):
    imports = "import os, sys; COST = 30 if sys.argv[1] in os.environ.get('SLOWED', '') else 10"
    sides.script(imports, arguments=["{name}"], matrix={"name": list(cases)})
    commit_all(project.root)
    nights(project, sides)
    project.env["SLOWED"] = slowed
    nights(project, sides, 1)
    states, text = triaged(project, code)
    assert (states, "gives 30 ms where it stored 10 ms" in text) == (["unconfirmed"] if code else [], bool(code))
