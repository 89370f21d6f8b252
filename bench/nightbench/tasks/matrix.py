"""The `matrix` task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightbench.tasks.options import Repeated
from nightbench.tasks.shared import Cells

if TYPE_CHECKING:
    from nightbench.tasks.chain import Call


class Machines(Cells):
    machine: Repeated = Repeated("A machine of the settings, or a runner's label.")


class Matrix(Machines):
    """List the cells, as strategy.matrix takes them.

    Example: matrix --env nightly --json
    """

    changes_nothing = True
    json_indent = None  # on one line, as $GITHUB_OUTPUT wants it


def matrix(options: Matrix, call: Call) -> object:
    from nightbench.ci.cells import MOST_CELLS

    console, cells = call.runtime.console, options.cells(options.machine, call.runtime.settings)
    if len(cells) > MOST_CELLS:
        console.warn(f"the matrix has {len(cells)} cells, and GitHub Actions takes {MOST_CELLS}")
    rows = [[cell.name, cell.env, cell.suite, cell.machine, cell.shard] for cell in cells]
    console.table(["cell", "env", "suite", "machine", "shard"], rows)
    return {"include": [cell.for_actions() for cell in cells]}
