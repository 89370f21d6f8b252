"""The `triage` task."""

import time

from nightbench.base.errors import BadInput, carrying
from nightbench.investigate import triage as triaging
from nightbench.investigate.announcing import Announcer
from nightbench.investigate.checking import add_causes
from nightbench.investigate.watching import Watch
from nightbench.judge.incidents import hold_back_dismissed
from nightbench.notify import open_target
from nightbench.report.incidents import check_markdown
from nightbench.report.triage import show_pairs, show_triage, triage_document
from nightbench.tasks.chain import Call
from nightbench.tasks.exit_codes import raise_for_verdicts
from nightbench.tasks.flags import Triage


def triage(options: Triage, call: Call) -> object:
    runtime, targets = call.runtime, list(map(open_target, call.runtime.settings.notify))
    found = options.judge(call)
    night, notes = found.night, found.notes
    assert notes
    if notes.damaged:
        raise BadInput(f"{notes.damaged[0]}. Without it, work and messages would be repeated")
    deadline = time.monotonic() + runtime.settings.budget
    work, watch = triaging.Triage(night, notes, runtime, deadline), Watch(night, notes, runtime)
    if options.plan:
        steps = {"confirm, and bisect if it holds": work.to_confirm(), "bisect": work.to_bisect()}
        named = {title: [incident.id for incident in incidents] for title, incidents in steps.items()}
        named["measure in pairs"] = [due.own.series for due in watch.due]
        return call.show_plan(named | {"notify": [target.name for target in targets]})
    watch.run(work.seconds_for_watching)
    if watch.has_news:  # the history's own findings are sorted anew around those of the pairs
        found = options.judge(call)
        assert found.notes
        night, notes = found.night, found.notes
        work = triaging.Triage(night, notes, runtime, deadline)
    announcer = Announcer(night, notes, runtime)
    add_causes(night, runtime)
    work.run()
    hold_back_dismissed(night)
    show_triage(night, runtime.settings.results_as_flag, runtime.console)
    show_pairs(night, watch.measured, watch.not_judged, runtime.console)
    if options.format == "markdown":
        runtime.console.text_document(check_markdown(night))
    with carrying(triage_document(night, watch.measured, watch.not_judged) | {"notified": announcer.sent}) as document:
        announcer.tell(targets)
        raise_for_verdicts(found.verdicts_to_answer_for, runtime.settings.fail_on)
        found.require_an_answer()
    return document
