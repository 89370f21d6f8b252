import os
import re
import shutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT / "bench"))

import nightbench  # noqa: E402
from nightbench.cli.host import python_with  # noqa: E402

nightbench.register_sessions(ROOT)

# One more than the cores, as many tests wait for a server or a signal.
PYTEST = ("-m", "pytest", f"--numprocesses={(os.cpu_count() or 1) + 1}", "--dist=loadgroup")
LINT_IMPORTS = "from importlinter.cli import lint_imports_command; lint_imports_command()"  # it has no `-m`


def dev_python() -> str:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # uv leaves it to the first import to write the bytecode
    return python_with("dev")


@nox.session(venv_backend="none", default=False)
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments go to pytest: `-- -m "not slow"` is the quick subset."""
    session.run(dev_python(), *PYTEST, *session.posargs)


@nox.session(venv_backend="venv", default=False)
def lowest(session: nox.Session) -> None:
    """Run the tests on the lowest versions that pyproject.toml allows."""
    declared = nox.project.load_toml(ROOT / "pyproject.toml")
    lines = [*declared["project"]["dependencies"], *declared["project"]["optional-dependencies"]["slurm"]]
    # GuideLLM needs newer ones.
    tools = [line for line in declared["dependency-groups"]["dev"] if not line.startswith("guidellm")]
    session.install(*(re.sub(r">=([^,]+).*", r"==\1", line) for line in lines), *tools)
    session.run("python", *PYTEST, "--ignore=tests/workloads/test_serving.py", *session.posargs)


@nox.session(name="newest-torch", venv_backend="venv", default=False)
def newest_torch(session: nox.Session) -> None:
    """Run the workloads' tests on PyPI's newest torch, which brings its own Triton."""
    declared = nox.project.load_toml(ROOT / "pyproject.toml")
    unpinned = (line for line in declared["dependency-groups"]["dev"] if not line.startswith(("torch=", "triton=")))
    session.install("--upgrade", "torch", *declared["project"]["dependencies"], *unpinned)
    session.run("python", *PYTEST, *(session.posargs or ("tests/worker", "tests/workloads")))


@nox.session(name="oldest-torch", venv_backend="venv", default=False)
def oldest_torch(session: nox.Session) -> None:
    """Run the workloads on the oldest torch that we claim. It needs Python 3.12 or older."""
    session.install("torch==2.2.2", "numpy<2", "setuptools")
    worker = {"WORKER_PYTHON": str(Path(session.bin, "python").absolute())}
    tests = "tests/workloads/test_other_torch.py"
    session.run(dev_python(), *PYTEST, tests, *session.posargs, env=worker, external=True)


@nox.session(venv_backend="none", default=False)
def lint(session: nox.Session) -> None:
    """Run ruff on everything, and import-linter and mypy on the source."""
    python = dev_python()
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    session.run(python, "-c", LINT_IMPORTS, env={"PYTHONPATH": str(ROOT / "bench")})
    session.run(python, "-m", "mypy")


@nox.session(name="lint-page", venv_backend="none", default=False)
def lint_page(session: nox.Session) -> None:
    """Run Biome, from conda-forge, on the report's script and styles."""
    biome = shutil.which("biome", path=ROOT / ".nox/tools/bin") or "biome"
    with session.chdir(ROOT / "bench/nightbench/report/assets"):
        session.run(biome, "ci", "--error-on-warnings", external=True)


@nox.session(venv_backend="none", default=False)
def reference(session: nox.Session) -> None:
    """Write docs/reference.md from the code."""
    session.run(dev_python(), "-P", "tests/support/reference.py", env={"PYTHONPATH": str(ROOT / "bench")})


@nox.session(venv_backend="none", default=False, allow_parallel=False)
def perf(session: nox.Session) -> None:
    """Measure nightbench itself. Arguments name the benchmarks to run."""
    session.run(dev_python(), "tests/perf", *session.posargs)
