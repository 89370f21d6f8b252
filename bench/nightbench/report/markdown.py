"""Markdown for a job summary or a pull request. Every name stays text."""

import re
from collections.abc import Sequence

from nightbench.results.record import RunRecord
from nightbench.results.table import run_label, table_of

_MOST_ROWS = 500  # GitHub drops a summary of over 1 MiB


def escape(text: str) -> str:
    """An underscore inside a word means nothing to Markdown. An invisible space keeps GitHub from a mention."""
    text = re.sub(r"[\\`*\[\]~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[<>|&]", lambda found: f"&#{ord(found[0])};", text).replace("@", "@&#8203;")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(escape(cell[:300]) for cell in row)} |" for row in (header, *rows[:_MOST_ROWS])]
    lines.insert(1, "|" + "---|" * len(header))
    more = f"\n\nAnd {len(rows) - _MOST_ROWS:,} more rows." if len(rows) > _MOST_ROWS else ""
    return "\n".join(lines) + more


def runs_summary(runs: list[RunRecord]) -> str:
    header, rows = table_of(runs)
    parts = [f"### {escape(' and '.join(map(run_label, runs)))}", table(header, rows)]
    problems = [
        [case["name"], run["variant"] or "", case["status"], case["error"].partition("\n")[0]]
        for run in runs
        for case in run["cases"]
        if case["error"] and case["status"] != "skipped"
    ]
    if problems:
        parts.append(table(["case", "variant", "status", "reason"], problems))
    parts += [f"Warning: {escape(text)}" for text in dict.fromkeys(text for run in runs for text in run["warnings"])]
    return "\n\n".join([*parts, escape("Run " + ", ".join(run["id"] for run in runs))]) + "\n"
