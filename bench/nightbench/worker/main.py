"""The worker's entry point: `python main.py REQUEST.json [FOLDER]`. The folder has the pipes for taking turns."""

import importlib
import importlib.util
import os
import sys


def main() -> None:
    folder = os.path.dirname(os.path.realpath(__file__))
    # Our modules must not shadow the user's, so they are loaded as a package, not from sys.path.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = importlib.util.spec_from_file_location("nightbench_worker", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module("nightbench_worker.protocol").answer(*sys.argv[1:3])


if __name__ == "__main__":
    main()
