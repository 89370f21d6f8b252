"""`[stdout]`: the numbers that a program prints."""

import re
from collections.abc import Mapping

from nightbench.base.masking import mask
from nightbench.formats.readers.report import add, fail
from nightbench.formats.readers.tables import parse_quantity
from nightbench.guard.command import Finished
from nightbench.model.run import Reading

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_WHOLE_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][+-]?\d+)?")


def read_printed(patterns: Mapping[str, str], finished: Finished) -> Reading:
    """Each match is a sample. A pattern that gives no number, or only a part of one, fails the case."""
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
