"""The `matrix` task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightbench.tasks.options import Repeated
from nightbench.tasks.shared import Cells

if TYPE_CHECKING:
    from nightbench.ci.cells import Cell
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Machines(Cells):
    machine: Repeated = Repeated("A machine of the settings, or a runner's label.")


class Matrix(Machines):
    """List the cells, as strategy.matrix takes them.

    Example: matrix --env nightly --json
    """

    changes_nothing = True
    json_indent = None  # on one line, as $GITHUB_OUTPUT wants it


def chosen_cells(options: Machines, settings: Settings) -> list[Cell]:
    from nightbench.ci.cells import chosen_machines, list_cells

    machines = chosen_machines(options.machine, settings)
    return list_cells(options.env, options.suite, options.set, options.shards or 1, machines, settings.root)


def matrix(options: Matrix, call: Call) -> object:
    from nightbench.ci.cells import MOST_CELLS

    console, cells = call.runtime.console, chosen_cells(options, call.runtime.settings)
    if len(cells) > MOST_CELLS:
        console.warn(f"the matrix has {len(cells)} cells, and GitHub Actions takes {MOST_CELLS}")
    rows = [[cell.name, cell.env, cell.suite, cell.machine, cell.shard] for cell in cells]
    console.table(["cell", "env", "suite", "machine", "shard"], rows)
    return {"include": [cell.model_dump(by_alias=True) for cell in cells]}
