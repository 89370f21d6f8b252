"""The `bisect` task."""

import math

from nightbench.base import files
from nightbench.base.errors import RunFailure, failing_as
from nightbench.base.masking import mask_document
from nightbench.history import access, store, upgrade
from nightbench.investigate.bisection import candidates, search, trials
from nightbench.model.bisection import Progress
from nightbench.report.bisections import describe_bisection
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Bisect


def bisect(options: Bisect, call: Call) -> object:
    runtime, request, results = call.runtime, options.request(), call.runtime.settings.results
    good, bad = (str(call.with_latest(word)) for word in (options.good, options.bad))
    access.fetch_named([good, bad], runtime)
    between = candidates.list_candidates(good, bad, request, runtime)
    first, *_, last = names = [candidate.label for candidate in between]
    path = results / ".bisections" / f"{files.short_digest([first, last, request.as_asked(), *options.metric])}.json"
    progress = upgrade.read(Progress, path).resumed()
    if options.plan:
        steps = math.ceil(math.log2(len(between) - 1))
        lines = [f"{name}: {progress.marks[name]}" if name in progress.marks else name for name in names]
        below = ["swap the packages that differ", "set changed defaults back", "explain the difference"]
        return call.show_plan({f"build the two ends, then about {steps} of the others": lines, "then": below})

    def save(now: Progress) -> None:
        with failing_as(RunFailure, f"write {path}"):
            store.make_results_folder(results)
            path.parent.mkdir(exist_ok=True)
            files.write_json(path, mask_document(now.as_json()))

    if progress.target:
        runtime.console.say(f"going on from {path}, with {len(progress.marks)} candidates known")
    found = search.Search(between, trials.Tracer(progress, save, runtime, math.inf)).run()
    runtime.console.line("\n".join(["", *describe_bisection(found, runtime.settings.results_as_flag)]))
    path.unlink()
    return found.as_json()
