"""Twenty nights of `init`'s workflow, with a slow nightly, a broken one, a noisy night and a slow commit."""

import time

from support.github import GitHub
from support.rehearsal import rehearse
from support.servers import PackageIndex


def measure(new_project):
    project, github = new_project(), GitHub()
    index = PackageIndex(project.folder / "index")
    project.use_index(index)
    project.env |= github.variables()
    start = time.monotonic()
    rehearse(project, index, github, quiet=2)
    for issue in github.ours():
        yield f"{issue['state']}: {issue['title']}", None
    seconds = time.monotonic() - start
    yield (
        f"20 nights in {seconds:.0f} s, with {len(github.writes)} writes to GitHub",
        not github.fired + github.broken_rules,
    )
