"""An earlier release, taken from the project's own history, for benchmarks that run beside it."""

import compileall
import subprocess

from support.project import REPOSITORY

RELEASE = "12bf035"


def unpack_release(folder, commit=RELEASE):
    """Returns the folder that holds that release's `nightbench` package. A shallow clone lacks it."""
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True, check=False)
    if archive.returncode:
        raise RuntimeError(f"this clone lacks the commit {commit}. Run `git fetch --unshallow`")
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder / "bench", quiet=1)
    return folder / "bench"


def on_release(project, commit=RELEASE):
    """Makes the project's `invoke` and `nox` run the earlier release, and returns the project."""
    package = unpack_release(project.folder / commit, commit)
    for name in ("noxfile.py", "tasks.py"):
        path = project.root / name
        path.write_text(path.read_text().replace(str(REPOSITORY / "bench"), str(package)))
    return project
