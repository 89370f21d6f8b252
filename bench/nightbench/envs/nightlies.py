"""What a nightly channel offers: which builds to try, and whether a build is too old."""

import itertools
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from packaging.requirements import Requirement
from packaging.version import Version

from nightbench.base.console import Console
from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.base.words import counted
from nightbench.envs.index import Index, nightly_date
from nightbench.specs.envspec import MAX_AGE_DAYS, EnvSpec
from nightbench.specs.requirements import TORCH_BACKEND, is_pinned

_USUAL_CHANNELS = ("cpu", "cu126", "cu128", "cu130", "cu132", "cu134")
_DAYS_TRIED = 7
_COMPANION_BUILDS_TRIED = 5


def today() -> date:
    return datetime.now(UTC).date()


def parse_day(text: str) -> date:
    try:
        return {"today": today(), "yesterday": today() - timedelta(1)}.get(text) or date.fromisoformat(text)
    except ValueError:
        raise BadInput(f"--date takes a day such as {today()}, or `yesterday`, not {text!r}") from None


def describe_age(name: str, version: str, day: date) -> str:
    return f"{name} {version} was built on {day}, {counted((today() - day).days, 'day')} ago"


def is_stale(day: date | None, spec: EnvSpec | None) -> bool:
    return day is not None and (today() - day).days > (spec.file.max_age_days if spec else MAX_AGE_DAYS)


def check_age(
    name: str, version: str, spec: EnvSpec | None, refuse: bool, console: Console, channel: "Channel | None" = None
) -> bool:
    """Warn of a stale nightly, or refuse it. Returns whether it is stale."""
    if not (day := nightly_date(version)) or not is_stale(day, spec):
        return False
    problem = f"the nightly is stale: {describe_age(name, version, day)}"
    if channel:
        problem += f". {channel.alternatives(name, spec)}"
    if spec and refuse:
        raise EnvironmentFailure(f'{problem}. To measure it anyway, set stale = "warn" in {spec.path}')
    console.warn(problem)
    return True


@dataclass(frozen=True)
class Channel:
    index: Index
    python: str

    def builds(self, package: str) -> dict[Version, date]:
        """Dated builds for this Python and platform, oldest first."""
        wheels = self.index.wheels(package)
        dated = sorted((wheel.day, wheel.version) for wheel in wheels if wheel.day and wheel.fits(self.python))
        return {version: day for day, version in dated}

    def require_torch(self) -> None:
        if not (wheels := self.index.wheels("torch")):
            raise EnvironmentFailure(f"{self.index.url} has no torch. Check the channel's name and the package's")
        if not any(wheel.fits(self.python) for wheel in wheels):
            pythons = sorted({tag.interpreter for wheel in wheels for tag in wheel.tags})
            raise EnvironmentFailure(
                f"{self.index.url} has no torch for Python {self.python} on this platform. "
                f"It has builds for {', '.join(pythons)}: set `python` in the spec"
            )

    def allowed(self, name: str, requirement: Requirement, day: date | None = None) -> dict[Version, date]:
        """The builds that fit the requirement and the day. It is an error if there are builds, and none fits."""
        builds, specifier = self.builds(name), requirement.specifier
        allowed = {v: d for v, d in builds.items() if day in (None, d) and specifier.contains(v, prereleases=True)}
        if builds and not allowed:
            near = day or nightly_date(str(specifier)) or today()
            nearest = sorted(set(builds.values()), key=lambda offered: abs(offered - near))[:4]
            raise EnvironmentFailure(
                f"{self.index.url} has no {requirement}{f' of {day}' if day else ''} for Python {self.python}; an "
                f"index drops its old builds. The nearest dates on offer: {', '.join(sorted(map(str, nearest)))}"
            )
        return allowed

    def attempts(self, named: Mapping[str, Requirement], day: date | None) -> Iterator[list[str]]:
        """Constraints to try in turn, newest first. The resolver then follows the metadata within them."""
        torches = self.allowed("torch", named["torch"], day)
        others = {name: self.allowed(name, named[name]) for name in named if name != "torch"}
        companions = {name: builds for name, builds in others.items() if builds and not is_pinned(named[name])}
        for torch, built in reversed(list(torches.items())[-_DAYS_TRIED:]):
            # A companion built on day N may need the torch of day N-1. Same-day builds are tried first.
            next_day = built + timedelta(days=1)
            late = [name for name, builds in companions.items() if next_day in builds.values()]
            for chosen in itertools.chain.from_iterable(itertools.combinations(late, n) for n in range(len(late) + 1)):
                windows = [_window(name, of, next_day if name in chosen else built) for name, of in companions.items()]
                if all(windows):
                    yield [f"torch=={torch}", *windows]

    def newest(self, name: str, wanted: Requirement, day: date | None) -> str:
        """The version that was built last, up to `day`. Those with a `+git<hash>` do not sort by age."""
        fitting, url = (wheel for wheel in self.index.wheels(name) if wheel.fits(self.python)), self.index.url
        wheels = {w.version: w for w in fitting if wanted.specifier.contains(w.version, prereleases=True)}
        if not wheels:
            raise EnvironmentFailure(f"{url} has no {wanted} for Python {self.python} on this platform")
        with ThreadPoolExecutor(8) as pool:
            moments = pool.map(self.index.built_at, wheels.values())
        built = [(moment, version) for moment, version in zip(moments, wheels, strict=True) if moment]
        if dated := [(moment, version) for moment, version in built if not day or moment.date() <= day]:
            return str(max(dated)[1])
        if days := sorted({str(moment.date()) for moment, _ in built}):
            raise EnvironmentFailure(f"{url} has no {name} of {day} or before. Its first dates: {', '.join(days[:4])}")
        if len(highest := [str(version) for version in wheels if version.public == max(wheels).public]) > 1:
            raise EnvironmentFailure(f"{url} does not say which is newest of {', '.join(highest)}. Pin one in [swap]")
        return highest[0]

    def alternatives(self, name: str, spec: EnvSpec | None) -> str:
        """What to tell someone whose newest build of `name` is stale."""

        def is_live(channel: str) -> bool:
            with suppress(EnvironmentFailure):
                days = Channel(self.index.sibling(channel), self.python).builds("torch").values()
                return not all(is_stale(day, spec) for day in days)
            return False

        names = set(_USUAL_CHANNELS)
        with suppress(EnvironmentFailure):
            names.update(folder for folder in self.index.sibling("").folders() if re.fullmatch(TORCH_BACKEND, folder))
        with ThreadPoolExecutor(8) as pool:
            live = ", ".join(itertools.compress(sorted(names), pool.map(is_live, sorted(names))))
        text, ours = f"Live channels: {live or 'none found'}", self.builds(name).values()
        if ours and (newest := max(wheel.day for wheel in self.index.wheels(name) if wheel.day)) > max(ours):
            return f"The channel has builds up to {newest}, but not for Python {self.python} on this platform. {text}"
        return text


def _window(name: str, builds: Mapping[Version, date], last_day: date) -> str:
    """A constraint to the last few builds up to `last_day`. Ancient releases stay out, as they accept any torch."""
    recent = [version for version, day in builds.items() if day <= last_day][-_COMPANION_BUILDS_TRIED:]
    return f"{name}>={min(recent).public},<={recent[-1].public}" if recent else ""
