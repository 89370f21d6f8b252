"""The kills of `kills`, on a Python chain that tunes, starts a server and defers a command."""

from perf import kills


def measure(new_project):
    return kills.measure(new_project, (("chain", "group"), ("chain", "chain")))
