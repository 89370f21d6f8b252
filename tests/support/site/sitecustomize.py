"""Python imports this at the start of each process that a test starts, as conftest.py puts it on the PYTHONPATH.

Those processes live for seconds, and spend a third of that time on looking for garbage among the modules that they
import: again and again during the imports, and once more at the exit.
"""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)
