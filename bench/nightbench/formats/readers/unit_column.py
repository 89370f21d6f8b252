"""A column that gives the unit of the results in its row, as in `name,mean,std,unit`."""

import dataclasses
import re
from collections.abc import Sequence

from nightbench.formats.readers.numerals import is_number
from nightbench.formats.readers.tables import Table
from nightbench.formats.readers.units import is_duration, is_memory, is_throughput, unit_in, words_in
from nightbench.model.units import factor, is_rate, is_size, is_time

UNIT = ("unit", "units", "metric_unit", "time_unit")
_STATISTIC = re.compile(r"result|mean|median|avg|average|min|max|std|stdev|stddev|p\d+")


def with_units_in_cells(table: Table, keys: Sequence[str]) -> Table:
    """Units of several kinds, or with no result that they plainly belong to, stay a part of the name."""
    own = next((key for key in UNIT if key in table.columns and key not in keys), None)
    if own is None or not (unit := next(filter(None, table.columns[own]), "")):
        return table
    results = [key for key, title in table.titles.items() if key not in keys and _may_be_in(title, unit)]
    if not results or not all(factor(other, unit) for other in set(table.columns[own]) if other):
        return table
    columns = {key: cells for key, cells in table.columns.items() if key != own}
    for key in results:
        rows = zip(columns[key], table.columns[own], strict=True)
        columns[key] = [f"{cell} {beside}" if beside and is_number(cell) else cell for cell, beside in rows]
    return dataclasses.replace(table, titles={key: table.titles[key] for key in columns}, columns=columns)


def _may_be_in(title: str, unit: str) -> bool:
    if unit_in(title) or not (is_time(unit) or is_size(unit) or is_rate(unit)):
        return False
    if _STATISTIC.fullmatch(words_in(title)):
        return True
    if is_rate(unit):
        return is_throughput(title)
    if is_size(unit):
        return is_memory(title)
    return is_duration(title, "")
