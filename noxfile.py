import re
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT / "bench"))

import nightbench  # noqa: E402
from nightbench.cli.host import python_with  # noqa: E402

nightbench.register_sessions(ROOT)

PYTEST = ("-m", "pytest", "--numprocesses=auto", "--dist=loadgroup")


@nox.session(venv_backend="none", default=False)
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments go to pytest: `-- -m "not slow"` is the quick subset."""
    session.run(python_with(["dev"]), *PYTEST, *session.posargs)


@nox.session(venv_backend="venv", default=False)
def lowest(session: nox.Session) -> None:
    """Run the tests on the lowest versions that pyproject.toml allows."""
    declared = nox.project.load_toml(ROOT / "pyproject.toml")
    lines = [*declared["project"]["dependencies"], *declared["project"]["optional-dependencies"]["slurm"]]
    session.install(*(re.sub(r">=([^,]+).*", r"==\1", line) for line in lines), *declared["dependency-groups"]["dev"])
    session.run("python", *PYTEST, *session.posargs)


@nox.session(venv_backend="none", default=False)
def lint(session: nox.Session) -> None:
    """Run ruff on everything, and mypy on the source."""
    python = python_with(["dev"])
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    session.run(python, "-m", "mypy")


@nox.session(venv_backend="none", default=False, allow_parallel=False)
def perf(session: nox.Session) -> None:
    """Measure nightbench itself. Arguments name the benchmarks to run."""
    session.run(python_with(["dev"]), "tests/perf", *session.posargs)
