"""Imports run one way."""

import ast
import graphlib
import sys

from support.project import REPOSITORY

SOURCE = REPOSITORY / "bench"
MODULES = {
    ".".join(p.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): p for p in SOURCE.rglob("*.py")
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def all_imports(prefix, outside=None):
    chosen = (path for name, path in MODULES.items() if name.startswith(prefix) and not name.startswith(outside or " "))
    return {name for path in chosen for name in imports(ast.walk(ast.parse(path.read_text())))}


def test_no_modules_load_each_other():
    graph = {name: set(imports(ast.parse(path.read_text()).body)) & MODULES.keys() for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_host_the_worker_and_the_statistics_keep_apart():
    def foreign(names):
        return {name.partition(".")[0] for name in names} - sys.stdlib_module_names

    host = all_imports("nightbench", outside="nightbench.worker")
    assert not {name for name in host if name.startswith(("torch", "nightbench.worker"))}
    assert foreign(all_imports("nightbench.worker")) == {"torch", "transformers"}
    assert foreign(name for name in all_imports("nightbench.analysis") if ".analysis" not in name) == {"numpy"}
    below = all_imports("nightbench.", outside="nightbench.cli")
    assert {name for name in below if name.startswith("nightbench.cli")} == {"nightbench.cli.program"}  # in __main__
