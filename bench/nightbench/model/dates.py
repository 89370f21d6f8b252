"""When runs started, and which is the newest."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

DAY, CLOCK_ERROR = 86400, 3600  # in seconds
_MINUTE = "%Y%m%dT%H%M"
_DATED = re.compile(r"\d{8}T\d{4}")


def moment(started: str) -> datetime:
    """A date that cannot be read comes before all others."""
    try:
        found = datetime.fromisoformat(started)
        return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return datetime.fromtimestamp(0, UTC)


def is_future(started: str) -> bool:
    return moment(started) > datetime.now(UTC) + timedelta(seconds=CLOCK_ERROR)


def time_in_name(name: str) -> float | None:
    """A run's id begins with its start."""
    found = re.match(r"\d{8}T\d{4}(\d\d)?", name)
    return moment(found[0]).timestamp() if found else None


def newest_first(names: Iterable[str]) -> list[str]:
    """Of the names that begin with a time, as a run's id does, those whose time has come."""
    now = f"{datetime.now(UTC) + timedelta(seconds=CLOCK_ERROR):{_MINUTE}}"
    return sorted((name for name in names if _DATED.match(name) and name[: len(now)] <= now), reverse=True)


def newest_run(names: Iterable[str], started: Callable[[str], str | None]) -> str | None:
    """A run that is dated in the future counts only if there is no other.

    `started` reads a record, and gives None where there is none. It is asked only about names that could win.
    """
    names, dates = set(names), {}
    best: tuple[datetime, str] | None = None
    for name in [*(name for name in names if not _DATED.match(name)), *newest_first(names)]:
        if best and (minute := _DATED.match(name)) and minute[0] < f"{best[0]:{_MINUTE}}":
            break
        dates[name] = date = started(name)
        if date is not None and not is_future(date):
            best = max(filter(None, (best, (moment(date), name))))
    if best:
        return best[1]
    dates |= {name: started(name) for name in names - dates.keys()}
    dated = [(not is_future(date), moment(date), name) for name, date in dates.items() if date is not None]
    return max(dated)[2] if dated else None
