"""A suite with a `baseline` as a table: a row for each size, and a column for each implementation."""

from collections.abc import Iterator

from nightbench.model.run import CaseRecord, Run, Status, without_repeats
from nightbench.model.summary import figure
from nightbench.specs.documents import as_text


def _cell(case: CaseRecord | None) -> str:
    if case is None or case.status is not Status.OK:
        return case.status if case else "-"
    time, speedup = case.metrics["time"], case.metrics.get("speedup")
    notes = [f"{speedup.median:.2f}x"] if speedup else []
    notes += case.flags
    return f"{figure(time.median)} {time.unit}" + (f" ({', '.join(notes)})" if notes else "")


def sweep_tables(run: Run) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Each with its suite's name."""
    cases = without_repeats(run.cases)
    baselines = {case.suite: found for case in cases if (found := case.details.get("baseline"))}
    for suite, baseline in baselines.items():
        own = [case for case in cases if case.suite == suite]
        texts = [{key: as_text(value) for key, value in case.params.items()} for case in own]
        swept = [key for key in texts[0] if key not in baseline and len({text[key] for text in texts}) > 1]
        grid = {
            (tuple(text[key] for key in swept), ",".join(text[key] for key in baseline)): case
            for text, case in zip(texts, own, strict=True)
        }
        first = ",".join(map(as_text, baseline.values()))
        columns = sorted(dict.fromkeys(column for _, column in grid), key=lambda column: column != first)
        rows = [
            [suite, *row, *(_cell(grid.get((row, column))) for column in columns)]
            for row in dict.fromkeys(row for row, _ in grid)
        ]
        yield suite, ["suite", *swept, *(f"{name} (baseline)" if name == first else name for name in columns)], rows
