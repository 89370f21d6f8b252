"""Where a history is blind, `triage` compares tonight's build with earlier ones, side by side on this machine."""

import dataclasses
import math
from collections.abc import Callable

from nightbench.base.errors import CleanupIncomplete, Failure, GuardianLost, UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import IncidentNotes
from nightbench.investigate.comparing import compare_cases
from nightbench.investigate.confirming import require_own_pool, stored_sides, this_cpu
from nightbench.investigate.sides import OtherHardware
from nightbench.judge.night import Night
from nightbench.judge.watch import Due, due_series
from nightbench.measure.upload import send_unsent
from nightbench.model.series import RunRef
from nightbench.model.verdict import Outcome, Verdict
from nightbench.report.triage import Paired

_MOST_CASES = 8  # in one comparison. With more, a short budget would settle none of them, night after night


class Watch:
    def __init__(self, night: Night, notes: IncidentNotes, runtime: Runtime) -> None:
        self._night, self._notes, self._runtime = night, notes, runtime
        self.measured: list[Paired] = []
        self.not_judged: dict[str, str] = {}  # by series, why
        self.has_news = False  # for the incidents
        self._watchlist, self._failed_at = self._notes.watchlist(), dict[Due, float]()
        self.due = due_series(self._night, self._watchlist)

    def run(self, seconds_left: Callable[[], float]) -> None:
        waiting = list(self.due)
        try:
            while waiting and (seconds := seconds_left()) > 0:
                batch = self._next_batch(waiting)
                settled = self._judge(batch, seconds if batch == waiting else seconds / 2)
                waiting = [due for due in waiting if due not in batch or (due in settled and due.base)]
        finally:
            self._notes.save_watchlist(self._watchlist, self._night.histories.by_id)
        self.not_judged |= {due.own.series: "the budget did not reach it" for due in waiting}
        send_unsent(self._runtime)

    def _next_batch(self, waiting: list[Due]) -> list[Due]:
        def sides(due: Due) -> tuple[str, str]:
            return due.tonight.id, due.base.id if due.base else ""

        first = sides(waiting[0])
        alike = [due for due in waiting if sides(due) == first]
        cases = list(dict.fromkeys(due.own.title for due in alike))[:_MOST_CASES]
        return [due for due in alike if due.own.title in cases]

    def _judge(self, batch: list[Due], seconds: float) -> list[Due]:
        """Returns those that may go on to their next base."""
        base, head, settled = batch[0].base, batch[0].tonight, []
        assert base
        try:
            verdicts, why = self._compare(base, batch, self._runtime.with_settings(budget=seconds)), ""
        except (CleanupIncomplete, GuardianLost, UploadFailure):
            raise
        except OtherHardware as failure:
            self.not_judged |= {due.own.series: str(failure) for due in batch}
            return []
        except Failure as failure:
            verdicts, why = [], str(failure).partition("\n")[0]
        finally:
            self._runtime.guard.end_task()  # frees the environments
        for due in batch:
            of_case = [v for v in verdicts if v.title == due.own.title and v.metric in (None, due.own.metric)]
            verdict = next(iter(of_case), None)
            if not (verdict and verdict.has_compared and verdict.verdict is not Outcome.MISSING):
                reason = verdict.reason if verdict else why or "the case did not run on both sides"
                self.not_judged[due.own.series] = f"it could not be compared with the run {base.id}: {reason}"
                self._failed_at.setdefault(due, base.time)
                is_settled = due.note_failure()
            elif is_settled := due.answer(verdict, this_cpu(head)):
                if verdict.verdict is Outcome.INCONCLUSIVE:
                    verdict = verdict.held_back("no slowdown that matters is shown, and a larger one is ruled out")
                if base.time <= self._failed_at.get(due, math.inf):  # an older build has stood in, so nothing is lost
                    self.not_judged.pop(due.own.series, None)
                self.measured.append((base, head, dataclasses.replace(verdict, series=due.own.series)))
            else:
                self.not_judged[due.own.series] = f"against the run {base.id}, {verdict.reason}"
            if is_settled:
                settled.append(due)
        self.has_news |= self._notes.save_changed(self._night.incidents, with_findings=True)
        return settled

    def _compare(self, base: RunRef, batch: list[Due], runtime: Runtime) -> list[Verdict]:
        head, wanted = batch[0].tonight, {(due.own.title, due.own.metric): due for due in batch}
        require_own_pool(head, self._night)
        requests = stored_sides(base, head, runtime)
        runtime.console.step(f"The history is blind, so {head.id} is measured against {base.id}")

        def is_clear(verdicts: list[Verdict]) -> bool:
            return all(due.is_clear(v) for v in verdicts if (due := wanted.get((v.title, v.metric))))

        found = compare_cases(requests, requests[1].stored_run, [due.own for due in batch], runtime, is_clear)
        return [found.with_cause(verdict, runtime) for verdict in found.verdicts]
