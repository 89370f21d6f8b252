"""Markdown for a job summary or a pull request. Every name stays text."""

import re
from collections.abc import Sequence

from nightbench.base.masking import mask
from nightbench.model.run import Run, Status
from nightbench.report.table import run_label, table_of

LONGEST = 60_000  # bytes. GitHub takes a comment of 65,536 characters, and whoever posts it adds a few lines
_LONGEST_CELL = 300
_MARKUP = re.compile(r"[^\w .,;:%+=/()'-]|(?<![^\W_])_|_(?![^\W_])|:\w+:|^[-+] |^\d+[.)] ")
_LINK = re.compile(r"://|www\.|\bgh-\d|(?<![\w.-])(?=\d*[a-f])[\da-f]{7,40}\b", re.IGNORECASE)


def escape(text: str) -> str:
    """Text that could format, mention or link goes in a code span: on GitHub, a backslash stops no mention."""
    text = " ".join(mask(text).split())
    if not (_MARKUP.search(text) or _LINK.search(text)):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def shortened(text: str, most: int = _LONGEST_CELL) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def size(text: str) -> int:
    return len(text.encode(errors="replace"))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], room: int = LONGEST) -> str:
    """As many of the first rows as fit in `room` bytes, and a count of the others."""
    lines = [_row(header), "|" + "---|" * len(header)]
    room -= size("".join(lines)) + 50
    for line in map(_row, rows):
        if (room := room - size(line) - 1) < 0:
            break
        lines.append(line)
    left_out = len(rows) + 2 - len(lines)
    return "\n".join(lines) + (f"\n\nAnd {left_out:,} more rows, left out." if left_out else "")


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(escape(shortened(mask(cell))).replace("|", "\\|") for cell in cells) + " |"


def runs_summary(runs: list[Run]) -> str:
    header, rows = table_of(runs)
    parts = [f"### {escape(' and '.join(map(run_label, runs)))}", table(header, rows)]
    problems = [
        [case.name, run.variant or "", case.status, case.error.partition("\n")[0]]
        for run in runs
        for case in run.cases
        if case.error and case.status is not Status.SKIPPED
    ]
    if problems:
        parts.append(table(["case", "variant", "status", "reason"], problems))
    parts += [f"Warning: {escape(text)}" for text in dict.fromkeys(text for run in runs for text in run.warnings)]
    return "\n\n".join([*parts, escape("Run " + ", ".join(run.id for run in runs))]) + "\n"
