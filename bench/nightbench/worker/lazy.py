"""Results that stand for work still to be done: coroutines, futures, generators and other iterators."""

from __future__ import annotations

import collections
import functools
import inspect
import io
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

Keep = Callable[[Any], list[Any]]
# By module and class: the method that waits for the work, and the one that says whether it is done.
_FUTURES = {
    ("concurrent.futures", "Future"): ("result", "done"),
    ("multiprocessing.pool", "ApplyResult"): ("get", "ready"),
    ("torch._C", "Future"): ("wait", "done"),
    ("torch._C._distributed_c10d", "Work"): ("wait", "is_completed"),
}


def has_not_run(result: object) -> bool:
    """Whether the call that returned this has not even begun its work."""
    return inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)


def is_unfinished(value: Any) -> bool:
    """For one value among several. Another kind of iterator may be there as state, and not as work."""
    is_done = _method(value, 1) or (inspect.isawaitable(value) and getattr(value, "done", None))
    return not is_done() if is_done else has_not_run(value) or isinstance(value, (map, filter))


def is_lazy(result: object) -> bool:
    return (
        inspect.isawaitable(result) or isinstance(result, AsyncIterator) or bool(_yields(result) or _method(result, 0))
    )


def _yields(result: object) -> bool:
    return isinstance(result, Iterator) and not isinstance(result, io.IOBase)


def _method(result: object, which: int) -> Callable[[], Any] | None:
    for (module, name), methods in _FUTURES.items():
        if isinstance(result, getattr(sys.modules.get(module), name, ())):
            return getattr(result, methods[which])  # type: ignore[no-any-return]
    return None


class Dropped(list[Any]):
    """Stands for the items of an iterator, which were not kept."""


def _as_it_is(item: Any) -> list[Any]:
    return [item]


def finished(result: Any, keep: Keep | None = _as_it_is) -> Any:
    """Does the work. An iterator gives a list, with what `keep` makes of each of its items."""
    if inspect.isawaitable(result):
        loop = result.get_loop() if hasattr(result, "get_loop") else _loop()
        return finished(loop.run_until_complete(result), keep)
    if isinstance(result, AsyncIterator):
        return finished(_drained(result, keep), keep)
    if _yields(result):
        return [kept for item in result for kept in keep(item)] if keep else Dropped(collections.deque(result, 0))
    return finished(wait(), keep) if (wait := _method(result, 0)) else result


async def _drained(items: AsyncIterator[Any], keep: Keep | None) -> list[Any]:
    found = [kept async for item in items if keep for kept in keep(item)]
    return found if keep else Dropped()


@functools.cache
def _loop() -> Any:
    """One for the set-up and all calls, since a client or a queue belongs to the loop that it was made in."""
    import asyncio

    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop
