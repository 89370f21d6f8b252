"""Turns the result files that another program wrote, and what it printed, into a measurement."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from nightbench.base.masking import mask
from nightbench.formats.readers import read_files
from nightbench.formats.readers.report import Malformed, Quantity, add, fail
from nightbench.formats.readers.tables import parse_quantity
from nightbench.guard.command import MOST_LOG_BYTES, Finished
from nightbench.model.run import Metric, Reading, Status
from nightbench.model.work import as_output
from nightbench.workloads.base import CaseContext, Measurement

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_WHOLE_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][+-]?\d+)?")


def measurement_from_files(
    finished: Finished,
    paths: list[Path],
    expected: str | None,
    context: CaseContext,
    keys: Sequence[str] = ("none",),
    printed: Reading | None = None,
) -> Measurement:
    """`expected` describes the files that must be there. A bad file fails the case, and the good ones are kept.

    `keys` are a suite's `key`. The default suits a program whose files name their own cases.
    """
    readings = _read(paths, keys, context)
    parts, own = [r for r in readings if r.name], [r for r in readings if not r.name]
    if not finished.ok:
        ending = context.failure(finished)
        if ending.status is Status.FAILED and (ran_out := next((r for r in own if r.status is Status.OOM), None)):
            ending = Measurement(Status.OOM, f"{ending.error}; {ran_out.error}")
        return Measurement(ending.status, ending.error, parts=parts)
    if expected and not paths:
        said = (last := finished.last_lines(1)) and f". Its last line: {last}"
        return Measurement(Status.FAILED, f"it exited 0, but wrote no {expected}{said}")
    whole = _joined([printed, *own] if printed else own)
    if whole.status is not Status.SKIPPED:
        # A client's own time is mostly its start, and the pace at which it was told to send.
        wall_time = Metric(unit="s", better=None if context.server else "lower", samples=[finished.seconds])
        whole.metrics.setdefault("wall time", wall_time)
    details = {"unread": whole.unread} if whole.unread else {}
    return Measurement(whole.status, whole.error, whole.metrics, details, parts, output=as_output(whole.work))


def _read(paths: list[Path], keys: Sequence[str], context: CaseContext) -> list[Reading]:
    """A file that cannot be read gives a failed reading."""
    if not paths:
        return []
    # The files are one process's, so their formats do not keep their cases apart.
    files, problems = read_files({p: p.relative_to(context.out) for p in paths}, keys, "the suite's `key`", "command")
    readings = [Reading(status=Status.FAILED, error=problem) for problem in problems]
    for path, reports in files.items():
        for report in reports:
            readings += report.readings
            for note in report.notes:
                context.runtime.console.warn(f"{path.name}: {note}")
    return readings


def _joined(readings: list[Reading]) -> Reading:
    whole = Reading()
    problems = [reading for reading in readings if reading.status.has_failed]
    for reading in readings:
        whole.unread |= reading.unread
        whole.work |= reading.work
        for name, metric in reading.metrics.items():
            samples = (Quantity(sample, metric.unit) for sample in metric.samples)
            try:
                add(whole, name, samples, metric.unit, metric.better)
            except Malformed as error:
                problems.append(Reading(status=Status.FAILED, error=str(error)))
    if problems:
        whole.status = Status.OOM if any(problem.status is Status.OOM for problem in problems) else Status.FAILED
        whole.error = "; ".join(str(problem.error) for problem in problems)
    elif readings and all(reading.status is Status.SKIPPED for reading in readings):
        whole.status, whole.error = Status.SKIPPED, readings[0].error
    return whole


def read_printed(patterns: Mapping[str, str], finished: Finished) -> Reading:
    """Each match is a sample. A pattern that gives no number, or only a part of one, fails the case."""
    if len(os.fsencode(finished.stdout)) > MOST_LOG_BYTES:
        error = f"[stdout] searches at most {MOST_LOG_BYTES // 10**6} MB, and the program printed more. Use `results`"
        return Reading(status=Status.FAILED, error=error)
    reading, problems, text = Reading(), [], _plain(mask(finished.stdout))
    for name, pattern in patterns.items():
        if not (found := list(re.finditer(pattern, text, re.MULTILINE))):
            advice = _advice(pattern, finished)
            problems.append(f"the pattern of '{name}', {pattern}, matches nothing on stdout. {advice}")
            continue
        if cut := next(filter(None, map(_cut_number, found)), None):
            problems.append(f"the pattern of '{name}' takes only {cut}. Write its group as ([\\d,.e+-]+)")
            continue
        # `[\d.]+` also takes the full stop that ends a sentence.
        add(reading, name, (parse_quantity((match[1] or "").strip().rstrip(".,")) for match in found))
        if name in reading.unread:
            problems.append(f"the pattern of '{name}' found {reading.unread[name][:100]!r} where a number should be")
    if problems:
        fail(reading, "; ".join(problems))
    return reading


def _plain(output: str) -> str:
    return _COLOUR.sub("", output).replace("\r\n", "\n").replace("\r", "\n")


def _cut_number(match: re.Match[str]) -> str | None:
    """`[\\d.]+` takes 034.5 of 1,034.5, and 9.5 of 9.5e-05. A pattern that spells out the rest means to."""
    start, end = match.span(1)
    edges = {start, end}.intersection(match.span())
    for whole in _WHOLE_NUMBER.finditer(match.string, max(start - 40, 0), end + 40):
        if any(whole.start() < edge < whole.end() for edge in edges):
            return f"{match[1]} of {whole[0]}"
    return None


def _advice(pattern: str, finished: Finished) -> str:
    if re.search(pattern, _plain(finished.output), re.MULTILINE):
        return "The program prints it to stderr"
    return f"Its last line: {said}" if (said := finished.last_lines(1)) else "The program printed nothing"
