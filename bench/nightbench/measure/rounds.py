"""Measures two sides in rounds of pairs, the suspects first, until each case is clear or the budget is spent."""

import math
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from nightbench.base.errors import Interrupted
from nightbench.base.words import duration
from nightbench.judge.judging import Judge, entries_of
from nightbench.judge.pairs import MOST_FOR_COMPILING, Need
from nightbench.measure.cases import CaseRunner
from nightbench.measure.own_code.check import OwnCodeCheck
from nightbench.measure.pairs import SharedCase, measure_on_new_servers
from nightbench.measure.servers import by_server
from nightbench.model.run import CaseRecord, Run, Status
from nightbench.model.verdict import IsClear, Outcome, Verdict
from nightbench.report.verdicts import warnings_for
from nightbench.stats.comparison import MOST_PAIRS

_USUAL_PAIRS, _FEWEST_TO_GO = 15, 3  # for a verdict on a suspect
_PAIRS_OF_A_SUSPECT = 30  # after these it waits its turn, so that one near the margin cannot starve the others
_MOST_IN_OVERTIME = 20
_PROGRESS_SECONDS = 10


def next_round(waiting: Sequence[SharedCase], seconds_left: float, import_seconds: float) -> list[SharedCase]:
    """As many suspects as the time can bring to a verdict, the worst first. Then those with the fewest pairs.

    Each round pays for one import, so even beside a suspect the others get as much time as that takes.
    """
    waiting = [case for case in waiting if case.seconds + import_seconds < seconds_left]
    suspects = [case for case in waiting if case.suspicion and case.pairs < _PAIRS_OF_A_SUSPECT]
    others = sorted((case for case in waiting if case not in suspects), key=lambda case: case.pairs)
    chosen, rounds, needed = list[SharedCase](), 0, 0.0
    for case in sorted(suspects, key=lambda case: -case.suspicion):
        more = max(_FEWEST_TO_GO, _USUAL_PAIRS - case.pairs)
        rounds, needed = max(rounds, more), needed + more * case.seconds
        if chosen and needed + rounds * import_seconds > seconds_left:
            break
        chosen.append(case)
    is_tight, room = needed + 2 * rounds * import_seconds > seconds_left, import_seconds if chosen else math.inf
    for case in others:
        if room > 0 and not (is_tight and case.pairs > 1):  # one glance may have missed a suspect
            chosen.append(case)
            room -= case.seconds
    return chosen


def _by_server(cases: Iterable[SharedCase]) -> list[list[SharedCase]]:
    return by_server(cases, lambda case: case.server_keys)


def _by_title_of_whole(run: Run) -> dict[str, list[CaseRecord]]:
    found: dict[str, list[CaseRecord]] = {}
    for index, entry in enumerate(entries_of(run)):
        found.setdefault(run.cases[entry.whole_index(index)].title, []).append(entry)
    return found


class Pairing:
    def __init__(self, runners: Sequence[CaseRunner], is_clear: IsClear | None) -> None:
        self._runners, self._runtime, self._is_clear = runners, runners[1].side.runtime, is_clear
        base, head = (runner.side.plan.cases for runner in runners)
        on_base = {case.title: place for place, case in enumerate(base)}
        places = [(on_base[case.title], place) for place, case in enumerate(head) if case.title in on_base]
        self._records = [runner.run.record for runner in runners]
        entries = list(map(_by_title_of_whole, self._records))
        self._cases = self._waiting = [SharedCase(runners, both, entries) for both in places]
        self._start = self._last_line = time.monotonic()
        self._said_apart: set[str] = set()
        self._own_code = OwnCodeCheck([runner.witness for runner in self._runners])
        self._forks = self._runtime.guard.forks
        # Bisect and triage take an undecided case for what it is, and keep to their time.
        self._is_a_search = bool(is_clear) or self._records[1].purpose == "bisect"
        self._is_a_gate = Outcome.REGRESSED in self._runtime.settings.fail_on and not self._is_a_search

    def compare(self) -> list[Verdict]:
        try:
            self._begin()
            return self._go_on()
        except Interrupted:
            self._offer_to_resume("Finish it", self._runtime.console.line)
            raise

    def _begin(self) -> None:
        if self._records[1].purpose:
            # Every case gets one pair, whatever the budget. One that a side lacks runs once.
            is_a_glance = len(self._cases) > 1 and self._runtime.settings.budget > 0
            for group in _by_server(c for c in self._cases if any(status.is_unfinished for status in c.statuses())):
                for case in group:
                    self._runtime.console.say(f"[{self._cases.index(case) + 1}/{len(self._cases)}] {case.case().title}")
                self._pair(group, len(self._cases), is_first=True, is_a_glance=is_a_glance)
            for runner in self._runners:
                runner.run_unfinished()
        else:  # a swap's first pass ran one side after the other, on cold caches, so it counts as no pair
            self._runtime.console.step("Comparison")
        self._own_code.verify()

    def _pair(
        self,
        group: list[SharedCase],
        among: int,
        is_first: bool = False,
        is_a_glance: bool = False,
        is_cold: bool = False,
    ) -> None:
        """`among` is the number of cases that share the round's import."""
        if (case := group[0]).server_keys:
            measure_on_new_servers(group, self._runners, is_first, is_cold)
        else:
            case.measure_pair(self._forks.seconds_per_generation / among, is_first, is_a_glance, is_cold)
        if case.why_apart and case.statuses() == {Status.OK}:
            text = f"{case.case().suite.name}: the sides run one after the other, not in turns,\n  as {case.why_apart}"
            if text not in self._said_apart:
                self._said_apart.add(text)
                self._runtime.console.say(text)

    def _go_on(self) -> list[Verdict]:
        settings, (base, head) = self._runtime.settings, self._records
        judge = Judge(base, head, settings.min_change, metrics=settings.judged_metrics)
        judge.require_metrics()
        self._assess(self._cases, judge)
        for chosen, is_overtime in self._rounds():
            self._forks.renew()
            measured, families = list[SharedCase](), self._with_baselines(self._with_their_servers_cases(chosen))
            for group in _by_server(families):
                if is_overtime or not measured or sum(case.seconds for case in group) < self._seconds_left():
                    self._pair(group, len(families))
                    measured += group
                    self._show_progress(is_overtime)
            self._own_code.verify()
            self._assess(measured, judge)
        self._compile_cold(judge)
        verdicts = judge.verdicts(hides_gains=not self._is_clear)
        if self._waiting:
            self._say_what_is_open(verdicts)
        return verdicts

    def _rounds(self) -> Iterator[tuple[list[SharedCase], bool]]:
        """The cases of each round, and whether it lies beyond the budget."""
        while chosen := next_round(self._affordable(), self._seconds_left(), self._forks.seconds_per_generation):
            yield chosen, False
        for number in range(_MOST_IN_OVERTIME):
            slower = [case for case in self._waiting if self._is_a_gate and case.may_be_much_worse]
            if not (chosen := [case for case in self._waiting if case in slower or Need.PAIR in case.needs]):
                return
            if not number:
                doubt = "a large slowdown" if slower else "a changed output"
                self._runtime.console.say(f"the time is up, but {doubt} is not ruled out, so measuring goes on")
            yield chosen, True

    def _compile_cold(self, judge: Judge) -> None:
        """After all else, as these pairs are dear."""
        for _ in range(MOST_FOR_COMPILING):
            if not (chosen := [case for case in self._cases if Need.COLD_PAIR in case.needs]):
                return
            self._forks.renew()
            for case in chosen:
                self._runtime.console.say(f"{case.case().title}: compiling both sides with empty caches")
                self._pair([case], len(chosen), is_a_glance=True, is_cold=True)
            self._assess(chosen, judge)

    def _below_the_limit(self) -> list[SharedCase]:
        return [case for case in self._waiting if case.pairs - case.earlier_pairs < MOST_PAIRS]

    def _affordable(self) -> list[SharedCase]:
        groups, left = _by_server(self._below_the_limit()), self._seconds_left()
        return [case for group in groups if sum(case.seconds for case in group) < left for case in group]

    def _with_their_servers_cases(self, chosen: list[SharedCase]) -> list[SharedCase]:
        """A start is dear, so it serves all its cases that are still open."""
        keys = {case.server_keys for case in chosen if case.server_keys}
        return [*chosen, *(case for case in self._below_the_limit() if case.server_keys in keys)]

    def _with_baselines(self, chosen: list[SharedCase]) -> list[SharedCase]:
        """A case that is measured against a baseline needs that baseline measured again, before it."""
        ordered = []
        for case in chosen:
            if params := case.case().workload.baseline_of(case.case()):
                ordered += [other for other in self._cases if other.case().params == params]
            ordered.append(case)
        return list(dict.fromkeys(ordered))

    def _seconds_left(self) -> float:
        return self._runtime.settings.budget - (time.monotonic() - self._start)

    def _assess(self, cases: list[SharedCase], judge: Judge) -> None:
        entries = list(map(_by_title_of_whole, self._records))
        for case in cases:
            case.assess(entries, judge, self._is_clear)
        self._waiting = [case for case in self._cases if case.is_open]

    def _seconds_needed(self) -> float:
        """Likely, to decide all that is open or to reach its limit of pairs."""
        more = {case: case.pairs_to_settle() for case in self._waiting}
        seconds = sum(count * case.seconds + case.seconds_owed for case, count in more.items())
        return seconds + (1 + max(more.values())) * self._forks.seconds_per_generation

    def _show_progress(self, is_overtime: bool) -> None:
        if time.monotonic() - self._last_line >= _PROGRESS_SECONDS:
            self._last_line = time.monotonic()
            text = f"after {duration(self._last_line - self._start)}, "
            text += f"{len(self._cases) - len(self._waiting)} of {len(self._cases)} cases are clear"
            if regressed := sum(case.has_regressed for case in self._cases):
                text += f"; {regressed} regressed so far"
            if not is_overtime:
                needed, left = self._seconds_needed(), max(0.0, self._seconds_left())
                text += f"; about {duration(needed)} to go" if needed < left else f"; at most {duration(left)} to go"
            self._runtime.console.say(text)

    def _say_what_is_open(self, verdicts: list[Verdict]) -> None:
        console = self._runtime.console
        limit = "the budget is spent" if self._below_the_limit() else f"{MOST_PAIRS} pairs are the limit"
        console.say(f"{limit}, with {len(self._waiting)} of {len(self._cases)} cases not yet clear")
        if self._is_clear:  # the caller has asked another question, and tells its answer itself
            return
        for warning in (warnings := warnings_for(verdicts)):
            console.warn(warning)
        self._offer_to_resume("add pairs", console.warn if warnings else console.say)

    def _offer_to_resume(self, what: str, tell: Callable[[str], None]) -> None:
        if not self._is_a_search:
            command = shlex.join(["compare", "--resume", self._records[1].id, *self._runtime.settings.results_as_flag])
            tell(f"{what} with `{command}`")
