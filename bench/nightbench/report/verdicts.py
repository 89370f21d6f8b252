"""Verdicts as a table, the worst first: for the terminal and as Markdown."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from nightbench.base.console import Console
from nightbench.base.masking import mask
from nightbench.model.summary import figure
from nightbench.model.verdict import Doubt, Outcome, Verdict, worsening_of
from nightbench.report import markdown
from nightbench.specs.documents import as_text

WIDTH = 100
_MOST_QUIET_ROWS, _MOST_PACKAGES, _MOST_CAUSES = 20, 8, 10


def describe_packages(packages: Mapping[str, list[str | None]]) -> str:
    shown = [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in packages.items()]
    more = len(shown) - _MOST_PACKAGES
    return ", ".join(shown[:_MOST_PACKAGES]) + (f", and {more} more" if more > 0 else "")


def title(verdict: Verdict) -> str:
    own = ", ".join(f"{key}={as_text(value)}" for key, value in verdict.differs_in.items())
    return f"{verdict.title} ({own})" if own else verdict.title


def amount(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{figure(value)} {unit}".strip()


def percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio - 1:+.1%}" if ratio < 11 else f"{figure(ratio)}x"


def _is_loud(verdict: Verdict) -> bool:
    return verdict.verdict.is_news or verdict.doubt not in (None, Doubt.NO_BASE)


def in_order(verdicts: Sequence[Verdict]) -> list[Verdict]:
    def rank(verdict: Verdict) -> tuple[bool, bool, int, float]:
        size = (
            verdict.severity
            if verdict.verdict.is_news or (verdict.ratio and verdict.verdict is not Outcome.SAME)
            else 0
        )
        if verdict.verdict is Outcome.INCONCLUSIVE and ((verdict.ratio or 1) > 1) != (verdict.better == "lower"):
            size = -size  # it looks better
        return not _is_loud(verdict), verdict.muted, verdict.verdict.rank, -size

    return sorted(verdicts, key=rank)


def tally(verdicts: Sequence[Verdict]) -> str:
    counts = Counter(verdict.verdict for verdict in verdicts)
    muted = Counter(verdict.verdict for verdict in verdicts if verdict.muted and verdict.verdict.is_news)
    return ", ".join(f"{counts[w]} {w}" + f" ({muted[w]} muted)" * (w in muted) for w in Outcome if w in counts)


def wrapped(text: str, indent: int = 0, hanging: int = 2) -> str:
    """Masked first, as a secret that is cut in two would not be found."""
    first, rest = " " * indent, " " * (indent + hanging)
    return textwrap.fill(mask(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def _word(verdict: Verdict) -> str:
    return verdict.verdict + " (muted)" * (verdict.muted and verdict.verdict.is_news)


def _figures(verdict: Verdict) -> list[str]:
    interval = " to ".join(map(percent, verdict.interval)) if verdict.interval else "-"
    return [amount(verdict.base, verdict.unit), amount(verdict.head, verdict.unit), percent(verdict.ratio), interval]


def _reason(verdict: Verdict) -> str:
    return verdict.reason + "".join(f" [{flag}]" for flag in verdict.flags)


def _shown(verdicts: Sequence[Verdict], quiet_rows: int = _MOST_QUIET_ROWS) -> list[Verdict]:
    ordered = in_order(verdicts)
    return ordered[: sum(map(_is_loud, ordered)) + quiet_rows]


def aligned(rows: Sequence[Sequence[str]], name_at: int, indent: int = 0) -> Iterator[str]:
    """One text for each row. A name that is too long for its column gets a line of its own, and is never cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = WIDTH - indent - sum(width + 2 for width in widths) + widths[name_at] + 2
    widths[name_at] = max((len(row[name_at]) for row in rows if len(row[name_at]) <= room), default=0)
    for row in rows:
        cells, above = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)], ""
        if len(row[name_at]) > room:
            above = wrapped("  ".join(cells[: name_at + 1]), indent) + "\n"
            cells[: name_at + 1] = (" " * width for width in widths[: name_at + 1])
        line = (" " * indent + "  ".join(cells)).rstrip()
        yield (above + (line if len(line) <= WIDTH else wrapped(" ".join(line.split()), indent + 2))).rstrip()


def name_of(verdict: Verdict) -> str:
    return " ".join(f"{title(verdict)}{f': {verdict.metric}' * bool(verdict.metric)}".split())


def verdict_lines(
    verdicts: Sequence[Verdict], with_series: bool = False, quiet_rows: int = _MOST_QUIET_ROWS
) -> Iterator[str]:
    """Each reason stands below the last of the rows that share it."""
    shown = _shown(verdicts, quiet_rows)
    rows = [[_word(verdict), name_of(verdict), *_figures(verdict)] for verdict in shown]
    header, *lines = aligned([["verdict", "case: metric", "base", "head", "change", "interval"], *rows], name_at=1)
    notes = [_reason(v) + f" ({v.where})" * (with_series and bool(v.where)) for v in shown]
    yield header
    for line, note, following in zip(lines, notes, [*notes[1:], None], strict=False):
        yield line
        if note != following:
            yield wrapped(note, 4)
    if left_out := in_order(verdicts)[len(shown) :]:
        yield f"Not shown: {tally(left_out)}. --json has them all."


def verdicts_table(verdicts: Sequence[Verdict], with_series: bool, room: int) -> str:
    shown = _shown(verdicts)
    rows = [[_word(v), title(v), v.metric or "-", *_figures(v), _reason(v), *[v.where] * with_series] for v in shown]
    header = ["verdict", "case", "metric", "base", "head", "change", "interval", "reason", *["where"] * with_series]
    left_out = tally(in_order(verdicts)[len(shown) :])
    return markdown.table(header, rows, room - 100) + f"\n\nNot shown: {left_out}." * bool(left_out)


def causes(verdicts: Sequence[Verdict]) -> list[str]:
    """One line for each of the worst cases whose cause is known."""
    lines: dict[str, str] = {}
    for verdict in verdicts:
        unchanged = "the generated code is unchanged"
        text = f"{verdict.cause.text}{f' ({unchanged})' * bool(verdict.same_code)}" if verdict.cause else unchanged
        if verdict.cause or verdict.same_code:
            lines.setdefault(title(verdict), f"{title(verdict)}: {text}")
    return list(lines.values())[:_MOST_CAUSES]


def _notes(verdicts: Sequence[Verdict]) -> list[str]:
    ordered = in_order(verdicts)
    changes = {(v.since, describe_packages(v.packages)): None for v in ordered if not v.since or v.verdict.is_news}
    lines = [
        ". ".join(filter(None, (since and f"Since the run {since}", packages and f"Packages that differ: {packages}")))
        for since, packages in changes
    ]
    return causes(ordered) + list(filter(None, lines))[:_MOST_CAUSES]


def describe_change(verdict: Verdict) -> str:
    """As in `slower: time from 10 ms to 12 ms (+20.0%)`."""
    word = worsening_of(verdict) if verdict.verdict is Outcome.REGRESSED else verdict.verdict
    values = f"from {amount(verdict.base, verdict.unit)} to {amount(verdict.head, verdict.unit)}"
    return f"{word}: {verdict.metric} {values}" + f" ({percent(verdict.ratio)})" * bool(verdict.ratio)


def _worst(verdicts: Sequence[Verdict]) -> list[str]:
    worst = [v for v in in_order(verdicts)[:1] if v.verdict is Outcome.REGRESSED and not v.muted]
    return [f"The worst is {title(verdict)}, {describe_change(verdict)}" for verdict in worst]


def verdicts_markdown(verdicts: Sequence[Verdict], with_series: bool = False) -> str:
    """It fits a comment on GitHub."""
    notes = "\n".join(
        f"- {markdown.escape(markdown.shortened(mask(n), 600))}" for n in _worst(verdicts) + _notes(verdicts)
    )
    top = "\n\n".join(filter(None, (f"### nightbench: {tally(verdicts) or 'nothing to judge'}", notes)))
    apart = with_series and len({verdict.where for verdict in verdicts}) > 1
    return f"{top}\n\n{verdicts_table(verdicts, apart, markdown.LONGEST - markdown.size(top))}\n"


def show_verdicts(verdicts: Sequence[Verdict], console: Console) -> None:
    top = map(wrapped, [tally(verdicts), *_worst(verdicts), *_notes(verdicts)])
    console.line("\n".join(["", *top, "", *verdict_lines(verdicts)]))
    console.summarise(verdicts_markdown(verdicts))
