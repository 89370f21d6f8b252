"""`compare --notify`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nightbench.tasks.options import Options, Repeated

if TYPE_CHECKING:
    from nightbench.model.run import Run
    from nightbench.model.verdict import Verdict


class Notifying(Options):
    notify: Repeated = Repeated("`github` keeps one comment on the pull request. An Apprise URL gets only bad news.")

    def check_targets(self) -> None:
        from nightbench.notify import open_target

        for word in self.notify:
            if open_target(word).name == "GitHub":
                from nightbench.notify.github import pull_request_number

                pull_request_number()

    def send(self, verdicts: Sequence[Verdict], head: Run) -> None:
        from nightbench.base import files
        from nightbench.base.errors import UploadFailure
        from nightbench.judge.checked import ALERTS
        from nightbench.notify import open_target
        from nightbench.notify.github import GitHub
        from nightbench.notify.message import Message
        from nightbench.report.verdicts import describe_change, in_order, tally, title, verdicts_markdown

        bad = [verdict for verdict in in_order(verdicts) if verdict.verdict in ALERTS and not verdict.muted]
        # Jobs that compare other suites or environments on one pull request each keep their own comment.
        asked, suites = head.request, sorted({case.suite for case in head.cases})
        topic = files.short_digest([head.environment.name, suites, asked.assignments, asked.only])
        problems = []
        for target in map(open_target, self.notify):
            try:
                if isinstance(target, GitHub):
                    target.comment(verdicts_markdown(verdicts), topic)
                elif bad:
                    text = "\n".join(
                        f"{title(v)}, {describe_change(v) if v.head is not None else v.reason}" for v in bad
                    )
                    target.open(Message(topic, f"nightbench compare: {tally(verdicts)}", text), None)
            except UploadFailure as failure:
                problems.append(str(failure))
        if problems:
            raise UploadFailure("\n".join(problems))
