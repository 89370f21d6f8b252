"""How one part of nightbench starts another, whether the package is installed or a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A nox session hands its task a socket. The guardian ends the task if nox dies; nox waits for the guardian.
LIFELINE_VARIABLE = "NIGHTBENCH_LIFELINE"
# Names a file in which the task tells a nox session why this machine cannot run its entry.
UNFIT_NOTE_VARIABLE = "NIGHTBENCH_UNFIT_NOTE"

# PYTHONPATH would be simpler, but every child would inherit it, the environment under test too.
_LOADER = """\
import importlib, importlib.util, sys
spec = importlib.util.spec_from_file_location("nightbench", sys.argv.pop(1))
sys.modules["nightbench"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
importlib.import_module(sys.argv.pop(1)).main()"""


def module_command(python: str, module: str, *arguments: str) -> list[str]:
    """The command that calls `main()` of one of our modules."""
    one_line = _LOADER.replace("\n", "; ")
    return [python, "-P", "-c", one_line, str(PACKAGE / "__init__.py"), module, *arguments]


def shipped(in_wheel: str, in_checkout: str | None = None) -> Path:
    """A file or folder that lies at the repository's root, and is copied into the wheel."""
    return PACKAGE / in_wheel if (PACKAGE / in_wheel).exists() else PACKAGE.parents[1] / (in_checkout or in_wheel)


def shipped_envspecs() -> Path:
    return shipped("envspecs")
