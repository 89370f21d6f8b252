"""The words and figures of verdicts, which the terminal, the page and the messages share, and their table."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from nightbench.base.console import Console
from nightbench.base.masking import mask
from nightbench.base.words import amount, listed
from nightbench.model.bisection import ExplainedCase
from nightbench.model.metrics import OUTPUT
from nightbench.model.verdict import CauseKind, Doubt, Outcome, Verdict, package_rank, percent, worsening_of
from nightbench.report import markdown
from nightbench.specs.documents import as_text
from nightbench.stats.comparison import MUCH_WORSE

WIDTH = 100
_MOST_QUIET_ROWS, _MOST_PACKAGES, _MOST_CAUSES = 20, 8, 10
_MOST_NAMED = 5
_OWN_LINES = (CauseKind.OUTPUT, CauseKind.MEMORY, CauseKind.COMPILE)


def package_changes(packages: Mapping[str, list[str | None]]) -> list[str]:
    ordered = sorted(packages.items(), key=lambda item: package_rank(item[0]))  # a stored note may have another order
    return [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in ordered]


def describe_packages(packages: Mapping[str, list[str | None]]) -> str:
    return listed(package_changes(packages), _MOST_PACKAGES)


def title(verdict: Verdict) -> str:
    own = ", ".join(f"{key}={as_text(value)}" for key, value in verdict.differs_in.items())
    return f"{verdict.title} ({own})" if own else verdict.title


def levels(found: Verdict | ExplainedCase) -> list[str]:
    """The base's and the head's. They agree with the ratio, also where a stored verdict has two separate medians."""
    head = found.base * found.ratio if found.base and found.ratio else found.head
    return [amount(found.base, found.unit), amount(head, found.unit)]


def direction(verdict: Verdict, is_worse: bool) -> str:
    """As in `slower` or `less memory`."""
    word = worsening_of(verdict)
    return word if is_worse else {"slower": "faster", "worse": "better"}.get(word, word.replace("more", "less", 1))


def change_of(verdict: Verdict) -> str:
    """Where higher is better, the sign alone would mislead."""
    if verdict.ratio and verdict.better == "higher" and (verdict.verdict.is_news or looks_of(verdict)):
        return f"{percent(verdict.ratio)} ({direction(verdict, verdict.worsening > 0)})"
    return percent(verdict.ratio)


def size_of(verdict: Verdict) -> str:
    """For a heading. It names the metric where `news_word` and a percentage would leave that open."""
    if not verdict.ratio:
        return (
            "" if None in (verdict.base, verdict.head) else "{} from {} to {}".format(verdict.metric, *levels(verdict))
        )
    is_plain = verdict.better == "lower" and worsening_of(verdict) != "worse"
    return percent(verdict.ratio) if is_plain else f"{verdict.metric} {percent(verdict.ratio)}"


def interval_of(verdict: Verdict) -> str:
    return " to ".join(map(percent, verdict.interval)) if verdict.interval and not verdict.exact else ""


def news_word(verdict: Verdict) -> str:
    """What has happened: `slower` for a time that has regressed."""
    if verdict.verdict in (Outcome.REGRESSED, Outcome.IMPROVED):
        return direction(verdict, verdict.verdict is Outcome.REGRESSED)
    return f"undecided, and {looks}" if (looks := looks_of(verdict)) else verdict.verdict


def looks_of(verdict: Verdict) -> str | None:
    """What an undecided verdict's figures suggest, where that is more than noise usually is."""
    if verdict.looks_worse:
        return verdict.doubt
    if verdict.doubt is Doubt.FLAGGED and verdict.worsening > 0:
        return "looks worse in a flagged run"
    is_gain = verdict.verdict is Outcome.INCONCLUSIVE and not verdict.doubt and verdict.worsening <= -MUCH_WORSE
    return "looks much better" if is_gain else None


def sight(verdict: Verdict) -> str:
    """What the history of a series can see."""
    if verdict.visible is None:
        return "too few runs to see any change"
    return f"sees a slowdown from {percent(1 + verdict.visible).removeprefix('+')}"


def _is_loud(verdict: Verdict) -> bool:
    return verdict.verdict.is_news or bool(verdict.error) or verdict.doubt not in (None, Doubt.NO_BASE)


def in_order(verdicts: Sequence[Verdict]) -> list[Verdict]:
    def rank(verdict: Verdict) -> tuple[float, ...]:
        has_size = verdict.verdict.is_news or (verdict.ratio and verdict.verdict is Outcome.INCONCLUSIVE)
        size = verdict.severity if has_size else 0
        if verdict.verdict is Outcome.INCONCLUSIVE and verdict.worsening <= 0 and not looks_of(verdict):
            size = -size  # it looks a little better
        outcome = Outcome.IMPROVED.rank - 0.5 if verdict.looks_worse else verdict.verdict.rank
        is_derived = verdict.metric == "speedup"  # from two times, which say more
        return not _is_loud(verdict), verdict.muted, outcome, is_derived, -size

    return sorted(verdicts, key=rank)


def tally(verdicts: Sequence[Verdict]) -> str:
    counts = Counter(verdict.verdict for verdict in verdicts)
    muted = Counter(verdict.verdict for verdict in verdicts if verdict.muted and verdict.verdict.is_news)
    notes = {word: f" ({count} muted)" for word, count in muted.items()}
    if worse := sum(verdict.looks_worse for verdict in verdicts):
        notes[Outcome.INCONCLUSIVE] = f" ({worse} {'looks' if worse == 1 else 'look'} worse)"
    return ", ".join(f"{counts[word]} {word}{notes.get(word, '')}" for word in Outcome if word in counts)


def wrapped(text: str, indent: int = 0, hanging: int = 2) -> str:
    """Masked first, as a secret that is cut in two would not be found."""
    first, rest = " " * indent, " " * (indent + hanging)
    return textwrap.fill(mask(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def verdict_word(verdict: Verdict) -> str:
    return f"{verdict.verdict} (muted)" if verdict.muted and verdict.verdict.is_news else verdict.verdict


def _figures(verdict: Verdict) -> list[str]:
    return [*levels(verdict), change_of(verdict), interval_of(verdict) or "-"]


def _reason(verdict: Verdict) -> str:
    return verdict.reason + "".join(f" [{flag}]" for flag in verdict.flags)


def _shown_and_left_out(verdicts: Sequence[Verdict], quiet_rows: int) -> tuple[list[Verdict], list[Verdict]]:
    ordered, count = in_order(verdicts), sum(map(_is_loud, verdicts)) + quiet_rows
    return ordered[:count], ordered[count:]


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
    return " ".join((f"{title(verdict)}: {verdict.metric}" if verdict.metric else title(verdict)).split())


def verdict_lines(
    verdicts: Sequence[Verdict], with_series: bool = False, quiet_rows: int = _MOST_QUIET_ROWS
) -> Iterator[str]:
    """Each reason stands below the last of the rows that share it."""
    shown, left_out = _shown_and_left_out(verdicts, quiet_rows)
    rows = [[verdict_word(verdict), name_of(verdict), *_figures(verdict)] for verdict in shown]
    header, *lines = aligned([["verdict", "case: metric", "base", "head", "change", "interval"], *rows], name_at=1)
    notes = [f"{_reason(v)} ({v.where})" if with_series and v.where else _reason(v) for v in shown]
    yield header
    for line, note, following in zip(lines, notes, [*notes[1:], None], strict=False):
        yield line
        if note != following:
            yield wrapped(note, 4)
    if left_out:
        yield f"Not shown: {tally(left_out)}. --json has them all."


def verdicts_table(verdicts: Sequence[Verdict], with_series: bool, room: int) -> str:
    shown, left_out = _shown_and_left_out(verdicts, _MOST_QUIET_ROWS)
    rows = [["verdict", "case", "metric", "base", "head", "change", "interval", "reason", "where"]]
    rows += [[verdict_word(v), title(v), v.metric or "-", *_figures(v), _reason(v), v.where] for v in shown]
    header, *rows = rows if with_series else [row[:-1] for row in rows]
    table = markdown.table(header, rows, room - 100)
    return f"{table}\n\nNot shown: {tally(left_out)}." if left_out else table


def causes(verdicts: Sequence[Verdict]) -> list[str]:
    """One line for each of the worst cases whose cause is known."""
    lines: dict[object, str] = {}
    for verdict in verdicts:
        text = "the generated code is unchanged" if verdict.same_code else ""
        if verdict.cause:
            text = f"{verdict.cause.text} ({text})" if text else verdict.cause.text
        if text and not (verdict.cause and verdict.cause.name == OUTPUT):  # that one only repeats the reason
            kind = verdict.cause.kind if verdict.cause and verdict.cause.kind in _OWN_LINES else None
            lines.setdefault((title(verdict), kind), f"{title(verdict)}: {text}")
    return list(lines.values())[:_MOST_CAUSES]


def describe_change(verdict: Verdict) -> str:
    """As in `slower: time from 10 ms to 12 ms (+20.0%)`."""
    if verdict.head is None:
        return f"{verdict.verdict}: {verdict.reason}"
    text = "{}: {} from {} to {}".format(news_word(verdict), verdict.metric, *levels(verdict))
    return f"{text} ({percent(verdict.ratio)})" if verdict.ratio else text


def worst_of(verdicts: Sequence[Verdict]) -> Verdict | None:
    """The bad news that a comparison leads with."""
    return next((v for v in in_order(verdicts) if (v.verdict.is_bad or v.looks_worse) and not v.muted), None)


def _notes(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """What stands above the table of a comparison."""
    if (worst := worst_of(verdicts)) and worst.verdict not in (Outcome.FAILED, Outcome.MISSING):
        yield f"The worst is {title(worst)}, {describe_change(worst)}"
    yield from causes(in_order(verdicts))
    yield from caveats(verdicts)
    if verdicts and verdicts[0].packages:
        yield f"Packages that differ: {describe_packages(verdicts[0].packages)}"


def caveats(verdicts: Sequence[Verdict]) -> Iterator[str]:
    if differing := sorted({name for verdict in verdicts for name in verdict.benchmark_differs}):
        yield f"The benchmark itself differs, so the sides may not do the same work: {listed(differing, _MOST_NAMED)}"


def verdicts_markdown(verdicts: Sequence[Verdict]) -> str:
    """Of a comparison. It fits a comment on GitHub."""
    notes = "\n".join(f"- {markdown.escape(markdown.shortened(mask(note), 600))}" for note in _notes(verdicts))
    top = f"### nightbench: {tally(verdicts) or 'nothing to judge'}\n\n{notes}".strip()
    return f"{top}\n\n{verdicts_table(verdicts, False, markdown.LONGEST - markdown.size(top))}\n"


def show_verdicts(verdicts: Sequence[Verdict], console: Console) -> None:
    top = map(wrapped, [tally(verdicts), *_notes(verdicts)])
    console.line("\n".join(["", *top, "", *verdict_lines(verdicts)]))
    console.summarise(verdicts_markdown(verdicts))


def uncompared(verdicts: Sequence[Verdict]) -> list[str]:
    """Why cases that work on the head were not compared. One that is simply new is no cause for a warning."""
    doubted = [v for v in verdicts if v.verdict is Outcome.INCONCLUSIVE and not v.has_compared]
    of_cases = [f"{v.title} is not compared: {v.reason}" for v in doubted if v.error or v.doubt is Doubt.NO_WORK]
    of_sides = [verdict.reason for verdict in doubted if verdict.doubt is Doubt.NOT_COMPARABLE]
    return [*dict.fromkeys(of_sides), *list(dict.fromkeys(of_cases))[:_MOST_NAMED]]


def warnings_for(verdicts: Sequence[Verdict]) -> list[str]:
    """One for each undecided case, on the first of its metrics that looks worse."""
    firsts = {verdict.title: verdict for verdict in reversed(verdicts) if verdict.looks_worse}
    worse = sorted(firsts.values(), key=lambda verdict: verdict.severity, reverse=True)
    lines = [f"undecided: {verdict.title} ({verdict.metric}) {verdict.advice}" for verdict in worse[:_MOST_NAMED]]
    if len(worse) > _MOST_NAMED:
        lines.append(f"undecided: {len(worse) - _MOST_NAMED} more cases look worse")
    return lines
