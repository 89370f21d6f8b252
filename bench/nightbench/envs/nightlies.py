"""What a nightly channel offers: which builds to try, and whether they are too old."""

import itertools
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from packaging.requirements import Requirement
from packaging.version import Version

from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.envs.index import Index, nightly_date

_USUAL_CHANNELS = ("cpu", "cu126", "cu128", "cu130", "cu132")
_DAYS_TRIED = 7
_COMPANION_BUILDS_TRIED = 5


def today() -> date:
    return datetime.now(UTC).date()


def parse_day(text: str) -> date:
    if text in ("today", "yesterday"):
        return today() - timedelta(days=text == "yesterday")
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise BadInput(f"--date takes a day such as {today()}, or `yesterday`, not {text!r}") from None


def is_pinned(requirement: Requirement) -> bool:
    return any(part.operator in ("==", "===") and "*" not in part.version for part in requirement.specifier)


def _day(version: Version) -> date:
    day = nightly_date(version)
    assert day
    return day


@dataclass(frozen=True)
class Channel:
    index: Index
    python: str

    def builds(self, package: str) -> list[Version]:
        """Dated builds for this Python and platform, oldest first."""
        versions = {wheel.version for wheel in self.index.wheels(package) if wheel.day and wheel.fits(self.python)}
        return sorted(versions, key=lambda version: (_day(version), version))

    def require_offer(self, package: str) -> None:
        wheels = self.index.wheels(package)
        if not wheels:
            raise EnvironmentFailure(f"{self.index.url} has no {package}. Check the channel's name and the package's")
        if not any(wheel.fits(self.python) for wheel in wheels):
            pythons = sorted({tag.interpreter for wheel in wheels for tag in wheel.tags})
            raise EnvironmentFailure(
                f"{self.index.url} has no {package} for Python {self.python} on this platform. "
                f"It has builds for {', '.join(pythons)}: set `python` in the spec"
            )

    def allowed(self, name: str, requirement: Requirement) -> list[Version]:
        builds = self.builds(name)
        allowed = [version for version in builds if requirement.specifier.contains(version, prereleases=True)]
        if builds and not allowed:
            pinned_days = (
                nightly_date(Version(part.version)) for part in requirement.specifier if "*" not in part.version
            )
            raise self._not_on_offer(str(requirement), builds, next(filter(None, pinned_days), today()))
        return allowed

    def _not_on_offer(self, what: str, builds: list[Version], near: date) -> EnvironmentFailure:
        nearest = sorted({_day(version) for version in builds}, key=lambda day: abs(day - near))[:4]
        return EnvironmentFailure(
            f"{self.index.url} has no {what} for Python {self.python}; an index keeps only its newest builds. "
            f"The nearest dates on offer: {', '.join(map(str, sorted(nearest)))}"
        )

    def attempts(self, requirements: Mapping[str, Requirement], day: date | None) -> Iterator[list[str]]:
        """Constraints to try in turn. The resolver then follows the metadata within them."""
        allowed = {name: self.allowed(name, requirement) for name, requirement in requirements.items()}
        torches = allowed.pop("torch")
        if day and not (torches := [version for version in torches if _day(version) == day]):
            raise self._not_on_offer(f"torch of {day}", self.builds("torch"), day)
        companions = {name: builds for name, builds in allowed.items() if builds and not is_pinned(requirements[name])}
        for torch in reversed(torches[-_DAYS_TRIED:]):
            # A companion built on day N may need the torch of day N-1. Same-day builds are tried first.
            next_day = _day(torch) + timedelta(days=1)
            late = [name for name, builds in companions.items() if any(_day(build) == next_day for build in builds)]
            for chosen in itertools.chain.from_iterable(itertools.combinations(late, n) for n in range(len(late) + 1)):
                windows = [
                    _window(name, builds, next_day if name in chosen else _day(torch))
                    for name, builds in companions.items()
                ]
                if all(windows):
                    yield [f"torch=={torch}", *windows]

    def alternatives(self, name: str, max_age_days: int) -> str:
        """What to tell someone whose newest build of `name` is stale."""
        text = f"Live channels: {', '.join(self._live_channels(max_age_days)) or 'none found'}"
        days, ours = [wheel.day for wheel in self.index.wheels(name) if wheel.day], self.builds(name)
        if ours and (newest := max(days)) > _day(ours[-1]):
            return f"The channel has builds up to {newest}, but not for Python {self.python} on this platform. {text}"
        return text

    def _live_channels(self, max_age_days: int) -> list[str]:
        def is_live(name: str) -> bool:
            try:
                builds = Channel(self.index.sibling(name), self.python).builds("torch")
            except EnvironmentFailure:
                return False
            return bool(builds) and (today() - _day(builds[-1])).days <= max_age_days

        try:
            listed = [
                name for name in self.index.sibling("").folders() if re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", name)
            ]
        except EnvironmentFailure:
            listed = []
        names = sorted({*listed, *_USUAL_CHANNELS})
        with ThreadPoolExecutor(8) as pool:
            return list(itertools.compress(names, pool.map(is_live, names)))


def _window(name: str, builds: list[Version], last_day: date) -> str:
    """The lower bound keeps out ancient releases, which accept any torch."""
    recent = [version for version in builds if _day(version) <= last_day][-_COMPANION_BUILDS_TRIED:]
    return f"{name}>={min(recent).public},<={recent[-1].public}" if recent else ""
