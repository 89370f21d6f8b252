"""Decides which servers are up: one for each side where both fit, and only the one that is asked is awake."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from nightbench.measure.sides import Side
from nightbench.workloads.base import Case
from nightbench.workloads.load_generator import LoadGenerator
from nightbench.workloads.placeholders import placeholders_in
from nightbench.workloads.server import Server, server_key
from nightbench.workloads.serving import ServingWorkload

# Beside the other side's server it may wait for a lock for ever. After so long it is tried alone.
_TIMES_THE_OTHER, _SPARE_SECONDS = 3, 10
Item = TypeVar("Item")


def by_server(items: Iterable[Item], key_of: Callable[[Item], object]) -> list[list[Item]]:
    """Groups the cases that share a server. One without a key is a group of its own."""
    groups: dict[object, list[Item]] = {}
    for index, item in enumerate(items):
        groups.setdefault(key_of(item) or index, []).append(item)
    return list(groups.values())


class Servers:
    """Of all sides. A side is known by its run's folder."""

    def __init__(self, sides: Sequence[Side] = ()) -> None:
        self.load_generators = {  # by suite, from the first side that has it
            case.suite.name: _load_generator(side, case)
            for side in reversed(sides)
            for case in side.plan.runnable
            if isinstance(case.workload, ServingWorkload)
        }
        self._up: dict[Path, Server] = {}
        self._settled: set[object] = set()  # the keys whose failures are known not to come from the other side's server
        self._apart: dict[object, str] = {}  # by key, why the sides' servers cannot both be up
        self.start_seconds = 0.0  # of all starts so far
        self.sweeps_per_start: dict[object, float] = {}  # by both sides' keys: how many take as long as their start

    def why_apart(self, case: Case) -> str | None:
        return self._apart.get(server_key(case))

    def is_up(self, side: Path) -> bool:
        return side in self._up

    def for_case(self, side: Path, case: Case, new_server: Callable[[], Server]) -> Server | None:
        """The case's server, which is ready or has a `failure`. None if the case needs none."""
        key = server_key(case)
        for place, server in list(self._up.items()):
            if server.failure or (place == side and server.key != key):
                self._up.pop(place).stop()
            elif place != side:
                server.suspend()
        if key and side not in self._up:
            self._start(side, key, new_server)
        elif key:
            self._up[side].resume()
        return self._up.get(side)

    def _start(self, side: Path, key: object, new_server: Callable[[], Server]) -> None:
        """A failure beside the other side's server is blamed on that only if it comes again, and not when alone."""
        other, refusal = next(iter(self._up.values()), None), None
        if other and not other.leaves_room_for_another:
            self._apart.setdefault(key, "both servers do not fit in memory")
        if other and key not in self._apart:
            seconds = math.inf if key in self._settled else _TIMES_THE_OTHER * other.start_seconds + _SPARE_SECONDS
            first = self._started(side, new_server(), seconds)
            if not first.failure or key in self._settled or self._fails_by_chance(side, first, new_server, seconds):
                self._settled.add(key)
                return
            refusal = str(first.failure.error).partition("\n")[0][:200]
        self.stop()
        if self._started(side, new_server()).failure:
            self._settled.add(key)
        elif refusal:
            self._apart[key] = f"the second server does not start beside the first ({refusal})"

    def _fails_by_chance(self, side: Path, failed: Server, new_server: Callable[[], Server], seconds: float) -> bool:
        """Then its failure stands. One that ran out of the shortened time is tried alone."""
        failed.stop()
        if failed.start_seconds >= seconds or (again := self._started(side, new_server(), seconds)).failure:
            return False
        again.stop()
        self._up[side] = failed
        return True

    def _started(self, side: Path, server: Server, most_seconds: float = math.inf) -> Server:
        self._up[side] = server
        server.start(min(server.patience, most_seconds))
        self.start_seconds += server.start_seconds
        return server

    def makes_room_for(self, server: Server) -> bool:
        """After a case. If the other side's server may have cost this one its life, the two alternate from now on."""
        if was_crowded := len(self._up) > 1 and server.may_have_lacked_memory:
            self._apart[server.key] = "a server runs out of memory while both are up"
            self.stop()
        return was_crowded

    def stop(self) -> None:
        while self._up:
            self._up.popitem()[1].stop()

    def close(self) -> None:
        self.stop()
        for generator in self.load_generators.values():
            generator.close()


def _load_generator(side: Side, case: Case) -> LoadGenerator:
    """Of the suite's variables, it gets those that are the same for all cases."""
    variables = {name: text for name, text in case.workload.variables(case).items() if not placeholders_in([text])}
    return LoadGenerator(side.interpreter_for(case, variables))
