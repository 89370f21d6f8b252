"""Verdicts on two runs: from their pairs where they have them, else allowing for the noise between processes."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nightbench.analysis.finding import error_shares, worsening
from nightbench.analysis.paired import judge_pairs
from nightbench.analysis.unpaired import judge_runs
from nightbench.analysis.verdict import Verdict, differing_packages
from nightbench.results.record import FAILED_STATUSES, CaseRecord, RunRecord, case_key, comes_and_goes, title_of
from nightbench.results.series import hardware_of, series_name, setting_of

# A case's key and a metric give the series' noise between runs, and from how many runs it is known.
NoiseOf = Callable[[str, str], tuple[float, int]]


def entries_by_case(cases: list[CaseRecord]) -> dict[str, list[CaseRecord]]:
    found: dict[str, list[CaseRecord]] = {}
    for case in cases:
        found.setdefault(case_key(case), []).append(case)
    return found


@dataclass(frozen=True)
class Judge:
    base: RunRecord
    head: RunRecord
    min_change: float
    cases: int  # how many share the error rate
    noise_of: NoiseOf = lambda key, metric: (0.0, 0)

    def entries(self, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[list[Verdict]]:
        """The verdicts of each case, its main metric first."""
        sides = entries_by_case(base), entries_by_case(head)
        for key in sides[0] | sides[1]:
            yield list(self._case(key, sides[0].get(key, []), sides[1].get(key, [])))

    def _blank(
        self, key: str, entries: list[CaseRecord], metric: str | None, word: str = "", reason: str = ""
    ) -> Verdict:
        case = entries[-1]
        series = series_name(setting_of(self.head, case), title_of(case), key, case.get("workload_version", 0), metric)
        packages = differing_packages(self.base["environment"]["packages"], self.head["environment"]["packages"])
        flags = {name: text for entry in entries for name, text in entry.get("flags", {}).items()}
        return Verdict(series, case["suite"], case["name"], metric, word, reason, packages=packages, flags=flags)

    def _case(self, key: str, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Verdict]:
        good = [[entry for entry in side if entry["status"] == "ok"] for side in (base, head)]
        broken = [next((entry for entry in side if entry["status"] in FAILED_STATUSES), None) for side in (base, head)]
        if broken[1]:
            reason = f"{'both sides fail' if broken[0] else broken[1]['status']}: {(broken[1]['error'] or '')[:200]}"
            yield self._blank(key, head, None, "failed", reason.partition("\n")[0])
        elif good[0] and not good[1]:
            reason = (
                f"on the head it is {head[0]['status']}: {head[0]['error']}" if head else "the head lacks this case"
            )
            yield self._blank(key, base, None, "missing", reason.removesuffix(": None"))
        elif good[1] and not good[0]:
            yield self._blank(
                key, head, None, "inconclusive", f"on the base it is {base[0]['status'] if base else 'absent'}"
            )
        elif good[1]:
            if all(any("pair" in entry for entry in side) for side in good):
                good = [[entry for entry in side if "pair" in entry] for side in good]
            yield from self._metrics(key, *good)

    def _metrics(self, key: str, base: list[CaseRecord], head: list[CaseRecord]) -> Iterator[Verdict]:
        metrics = {name: metric for entry in (*head, *base) for name, metric in entry["metrics"].items()}
        directed = [name for name, metric in metrics.items() if metric["better"]]
        steady = [name for name in directed if not comes_and_goes(name)]
        # Both compile times count from the start, so that no share of the error rate changes on the way.
        shares = error_shares(self.cases, len(steady) + 2 * (len(steady) < len(directed))) if directed else []
        for name, share in zip(directed, shares, strict=False):
            sides = [[entry for entry in side if name in entry["metrics"]] for side in (base, head)]
            if all(sides):
                yield self._metric(self._blank(key, [*base, *head], name), key, name, sides, share)
            elif sides[0] and not comes_and_goes(name):
                yield self._blank(key, base, name, "missing", "the head lacks this metric")

    def _metric(
        self, verdict: Verdict, key: str, name: str, sides: list[list[CaseRecord]], error_rate: float
    ) -> Verdict:
        about = sides[1][-1]["metrics"][name]
        better, min_change = str(about["better"]), about.get("min_change", self.min_change)
        samples = [[entry["metrics"][name]["samples"] for entry in side] for side in sides]
        medians = [list(map(statistics.median, side)) for side in samples]
        base, head = map(statistics.median, medians)
        verdict = dataclasses.replace(verdict, unit=about["unit"], better=better, base=base, head=head)
        if difference := self._incomparable(sides[0][-1], sides[1][-1], name):
            return verdict.held_back(f"not comparable: {difference}")
        by_pair = [
            {e["pair"]: value for e, value in zip(*side, strict=True) if "pair" in e}
            for side in zip(sides, medians, strict=True)
        ]
        if self.base["group"] == self.head["group"] and (pairs := sorted(by_pair[0].keys() & by_pair[1].keys())):
            differences = [worsening(by_pair[0][pair], by_pair[1][pair], better) for pair in pairs]
            return verdict.found(judge_pairs(differences, error_rate, min_change), min(base, head) > 0)
        verdict = verdict.found(
            judge_runs(samples, better, self.noise_of(key, name), error_rate, min_change), min(base, head) > 0
        )
        if self.base["group"] == self.head["group"] and self.base["variant"] != self.head["variant"]:
            return dataclasses.replace(verdict, interval=None).held_back(
                "no pairs were measured, and the first pass ran on cold caches"
            )
        slower = {"regressed": sides[1], "improved": sides[0]}.get(verdict.verdict)
        if slower and all(entry.get("flags") for entry in slower):
            return verdict.held_back(
                f"it looks {verdict.verdict}, but the slower side was flagged ({', '.join(verdict.flags)})"
            )
        return verdict

    def _incomparable(self, base: CaseRecord, head: CaseRecord, metric: str) -> str | None:
        facts = {
            "the hardware": (hardware_of(self.base, base), hardware_of(self.head, head)),
            "the workload's version": (base.get("workload_version"), head.get("workload_version")),
            "the unit": (base["metrics"][metric]["unit"], head["metrics"][metric]["unit"]),
        }
        return next(
            (
                f"{what} is {old or 'unknown'} against {new or 'unknown'}"
                for what, (old, new) in facts.items()
                if old != new
            ),
            None,
        )


def compare_runs(base: RunRecord, head: RunRecord, min_change: float, noise_of: NoiseOf | None = None) -> list[Verdict]:
    count = len(entries_by_case([case for case in (*base["cases"], *head["cases"]) if case["status"] == "ok"])) or 1
    judge = Judge(base, head, min_change, count, *([noise_of] if noise_of else []))
    return [verdict for verdicts in judge.entries(base["cases"], head["cases"]) for verdict in verdicts]
