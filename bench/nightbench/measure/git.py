"""Questions to the project's git repository."""

from nightbench.base.errors import BadInput
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime


def git(runtime: Runtime, *arguments: str) -> str | None:
    command = Command(["git", "--no-optional-locks", *arguments], cwd=runtime.settings.root)
    finished = runtime.guard.run(command, capture_stdout=True)
    return finished.stdout.strip() if finished.ok else None


def resolve_ref(ref: str, runtime: Runtime) -> str:
    # A CI checkout has the other branches only as origin's.
    for name in (ref, f"origin/{ref}"):
        if commit := git(runtime, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"):
            return commit
    raise BadInput(f"git:{ref}: {runtime.settings.root} has no such commit. In CI, check out with `fetch-depth: 0`")
