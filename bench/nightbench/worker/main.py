"""The worker's entry point: `python main.py REQUEST.json [FOLDER]`. The folder has the pipes for taking turns.

`python main.py --template MODULE...` imports those, and forks a worker whenever the host asks.
"""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    folder = os.path.dirname(os.path.realpath(__file__))
    # Our modules must not shadow the user's, so they are loaded as a package, not from sys.path.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    sys.modules["nightbench_worker"] = package = types.ModuleType("nightbench_worker")
    package.__path__ = [folder]
    importlib.import_module("nightbench_worker.startup.sitecustomize")  # in case that Python did not run it
    if sys.argv[1] == "--template":
        importlib.import_module("nightbench_worker.template").serve(sys.argv[2:])
    importlib.import_module("nightbench_worker.protocol").answer(*sys.argv[1:3])
