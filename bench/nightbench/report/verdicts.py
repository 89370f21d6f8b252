"""Verdicts as a table, what changed first: for the terminal and as Markdown."""

from collections import Counter
from collections.abc import Mapping, Sequence

from nightbench.analysis.verdict import ORDER, Verdict
from nightbench.console import Console
from nightbench.report import markdown
from nightbench.results.summary import figure
from nightbench.specs.documents import as_text

NEWS = ORDER[:4]
_MOST_QUIET_ROWS, _MOST_PACKAGES = 40, 8


def describe_packages(packages: Mapping[str, list[str | None]]) -> str:
    shown = [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in packages.items()]
    more = len(shown) - _MOST_PACKAGES
    return ", ".join(shown[:_MOST_PACKAGES]) + (f", and {more} more" if more > 0 else "")


def title(verdict: Verdict) -> str:
    name = verdict.case if verdict.suite in ("", verdict.case) else f"{verdict.suite}/{verdict.case}"
    own = ", ".join(f"{key}={as_text(value)}" for key, value in verdict.differs_in.items())
    return f"{name} ({own})" if own else name


def in_order(verdicts: Sequence[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda verdict: ORDER.index(verdict.verdict))


def tally(verdicts: Sequence[Verdict]) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(v.verdict for v in in_order(verdicts)).items())


def _setting(verdict: Verdict) -> str:
    head, separator, _ = verdict.series.partition(" | ")
    line = verdict.series.rpartition(" @ ")[2] if " @ " in verdict.series else ""
    return " @ ".join(filter(None, (head, line))) if separator and verdict.suite else ""


def _table(verdicts: Sequence[Verdict], with_series: bool) -> tuple[list[str], list[list[str]]]:
    shown = in_order(verdicts)
    if len(shown) > _MOST_QUIET_ROWS:
        shown = [
            verdict for index, verdict in enumerate(shown) if verdict.verdict in NEWS or index < _MOST_QUIET_ROWS // 2
        ]
    apart = with_series and len({_setting(verdict) for verdict in verdicts}) > 1
    rows = [
        [
            verdict.verdict,
            title(verdict),
            verdict.metric or "-",
            *(
                "-" if value is None else f"{figure(value)} {verdict.unit}".strip()
                for value in (verdict.base, verdict.head)
            ),
            "-" if verdict.ratio is None else f"{verdict.ratio:.3f}",
            "{:.3f} to {:.3f}".format(*verdict.interval) if verdict.interval else "-",
            verdict.reason + "".join(f" [{flag}]" for flag in verdict.flags),
            *[_setting(verdict)] * apart,
        ]
        for verdict in shown
    ]
    return ["verdict", "case", "metric", "base", "head", "ratio", "interval", "reason", *["where"] * apart], rows


def _causes(verdicts: Sequence[Verdict]) -> list[str]:
    """One line for all the verdicts that share a cause."""
    causes: dict[tuple[str | None, str], list[str]] = {}
    for verdict in verdicts:
        if verdict.since is None or verdict.verdict in NEWS:
            causes.setdefault((verdict.since, describe_packages(verdict.packages)), []).append(title(verdict))
    lines = []
    for (since, packages), titles in causes.items():
        names = list(dict.fromkeys(titles))
        which = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        if since:
            lines.append(f"{which}: since the run {since}" + (packages and f". Packages that differ: {packages}"))
        elif packages:
            lines.append(f"Packages that differ: {packages}")
    return lines


def verdicts_markdown(verdicts: Sequence[Verdict], with_series: bool = False) -> str:
    parts = [f"### nightbench: {tally(verdicts) or 'nothing to judge'}", markdown.table(*_table(verdicts, with_series))]
    return "\n\n".join([*parts, *(f"- {markdown.escape(line)}" for line in _causes(verdicts))]) + "\n"


def show_verdicts(verdicts: Sequence[Verdict], console: Console, with_series: bool = False) -> None:
    console.line()
    console.table(*_table(verdicts, with_series))
    console.line("\n".join(["", *_causes(verdicts), tally(verdicts)]))
    console.summarise(verdicts_markdown(verdicts, with_series))
