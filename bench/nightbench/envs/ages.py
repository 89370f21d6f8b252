"""How old an installed build is. Its version says so, wherever it came from."""

from datetime import date

from packaging.version import InvalidVersion, Version

from nightbench.base.console import Console
from nightbench.base.errors import EnvironmentFailure
from nightbench.envs.index import nightly_date
from nightbench.envs.nightlies import is_pinned, today
from nightbench.specs.envspec import MAX_AGE_DAYS, EnvSpec


def day_of(version: str) -> date | None:
    try:
        return nightly_date(Version(version))
    except InvalidVersion:
        return None


def describe_age(name: str, version: str, day: date) -> str:
    days = (today() - day).days
    return f"{name} {version} was built on {day}, {days} day{'s' * (days != 1)} ago"


def is_old(day: date, spec: EnvSpec | None) -> bool:
    return (today() - day).days > (spec.file.max_age_days if spec else MAX_AGE_DAYS)


def staleness(name: str, version: str, spec: EnvSpec | None) -> str | None:
    day = day_of(version)
    return f"the nightly is stale: {describe_age(name, version, day)}" if day and is_old(day, spec) else None


def refusal(problem: str, spec: EnvSpec) -> EnvironmentFailure:
    return EnvironmentFailure(f'{problem}. To measure it anyway, set stale = "warn" in {spec.path}')


def check_given_torch(version: str, spec: EnvSpec | None, resolved: bool, console: Console) -> None:
    """For a torch that no index chose today: a wheel, a clone, an image, `--python` or an offline run."""
    wanted = spec.torch.named().get("torch") if spec and spec.torch else None
    if (spec and spec.file.lock) or (wanted and not wanted.url and (resolved or is_pinned(wanted))):
        return
    if problem := staleness("torch", version, spec):
        if spec and resolved and "stale" in spec.file.model_fields_set and spec.file.stale == "fail":
            raise refusal(problem, spec)
        console.warn(problem)
