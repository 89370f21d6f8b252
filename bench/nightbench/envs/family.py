"""Resolves a spec's `torch` line to one consistent set of versions, and installs exactly that set."""

import dataclasses
import re
from dataclasses import dataclass, field
from datetime import date

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from nightbench.envs.index import Index, nightly_date
from nightbench.envs.installer import Installer, InstallerError, Pins, Request, real_url
from nightbench.envs.nightlies import Channel, is_pinned
from nightbench.errors import BadInput, EnvironmentFailure
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import Requirements

_FAMILY = re.compile(r"torch(vision|audio|rec|ao|text|codec)?|(pytorch-)?triton(-nightly|-rocm|-xpu)?|fbgemm-gpu")


def is_family(name: str) -> bool:
    return bool(_FAMILY.fullmatch(name))


@dataclass(frozen=True)
class Family:
    pins: Pins = field(default_factory=dict)
    # Whether the spec's index lacks some ordinary dependency, which then comes from the usual sources.
    borrows: bool = False

    def version(self, name: str) -> str | None:
        return self.pins.get(name, "").partition("==")[2] or None

    def __str__(self) -> str:
        return ", ".join(pin.replace("==", " ") for name, pin in self.pins.items() if is_family(name))


def check_date_applies(spec: EnvSpec | None, day: date | None) -> None:
    if day and not (spec and spec.torch and spec.torch.index_url and "torch" in spec.torch.named()):
        name = f"'{spec.name}'" if spec else "--python"
        raise BadInput(f"--date needs an env spec that takes torch from a nightly --index-url, and {name} does not")


def _request(torch: Requirements, constraints: list[str]) -> Request:
    lines = [*torch.lines, *(archive.as_uri() for archive in torch.archives)]
    exclusive = torch.index_url is not None
    return Request(repr(torch.text), lines, torch.options, [*torch.constraints, *constraints], exclusive)


def _with_usual_sources(request: Request) -> Request:
    options = [("--extra-index-url", *o[1:]) if o[0] == "--index-url" else o for o in request.options]
    return dataclasses.replace(request, options=options, only_named_sources=False)


def with_companions(spec: EnvSpec, packages: list[str], python: str, installer: Installer) -> EnvSpec:
    """A suite's torchao or torchvision joins the `torch` line, if the spec's index has it and the user has none."""
    torch = spec.torch
    if torch is None or not torch.index_url:
        return spec
    own = {name for entry in (torch, *spec.install) for name in entry.named()}
    wanted = {canonicalize_name(Requirement(line).name): line for line in packages}
    index = Index(real_url(torch.index_url, installer.runtime.settings), installer.config)
    lines = [
        line
        for name, line in wanted.items()
        if is_family(name) and name not in own and any(wheel.fits(python) for wheel in index.wheels(name))
    ]
    return dataclasses.replace(spec, torch=dataclasses.replace(torch, lines=[*torch.lines, *lines]))


def resolve_family(spec: EnvSpec, day: date | None, python: str, installer: Installer, locked: list[str]) -> Family:
    torch = spec.torch
    if torch is None or torch.projects:
        return Family()  # a source folder's dependencies are known only once it is built
    named = {name: requirement for name, requirement in torch.named().items() if not requirement.url}
    if not torch.index_url or "torch" not in named:
        return _resolve(_request(torch, locked), torch, installer)
    channel = Channel(Index(real_url(torch.index_url, installer.runtime.settings), installer.config), python)
    channel.require_offer("torch")
    wants_nightly = torch.has("--pre") or named["torch"].specifier.prereleases or "nightly" in torch.index_url
    if not (channel.builds("torch") and (day or wants_nightly)):
        if day:
            raise EnvironmentFailure(f"{channel.index.url} has no dated builds of torch, so --date cannot apply")
        return _resolve(_request(torch, locked), torch, installer)
    family = _resolve_nightly(channel, named, day, torch, installer, locked)
    _check_age(family, channel, named, day, spec, installer)
    return family


def _resolve_nightly(
    channel: Channel,
    named: dict[str, Requirement],
    day: date | None,
    torch: Requirements,
    installer: Installer,
    locked: list[str],
) -> Family:
    first_error = None
    for constraints in channel.attempts(named, day):
        try:
            family = _resolve(_request(torch, [*constraints, *locked]), torch, installer)
        except InstallerError as error:
            # An index that is down must not make an older day pass for the newest.
            if error.transient or not re.search(r"No solution found|ResolutionImpossible|No matching dist", error.said):
                raise
            first_error = first_error or error
            continue
        newest = channel.allowed("torch", named["torch"])[-1]
        if not day and family.version("torch") != str(newest):
            installer.runtime.console.say(f"torch {newest} has no matching set on the index yet")
        return family
    days = sorted({str(nightly_date(version)) for version in channel.builds("torch")})[-7:]
    raise EnvironmentFailure(
        f"{channel.index.url} has no consistent set of {', '.join(named)}{f' for {day}' if day else ''}. "
        f"Its newest dates of torch: {', '.join(days)}" + (f"\n{first_error.said}" if first_error else "")
    )


def _resolve(request: Request, torch: Requirements, installer: Installer) -> Family:
    try:
        return Family(installer.resolve(request))
    except InstallerError as error:
        missing = error.missing_package
        if not request.only_named_sources or missing is None or is_family(missing) or missing in torch.named():
            raise
    alone = installer.resolve(request.without_dependencies())
    wider = dataclasses.replace(_with_usual_sources(request), constraints=[*request.constraints, *alone.values()])
    return Family(installer.resolve(wider), borrows=True)


def _check_age(
    family: Family,
    channel: Channel,
    named: dict[str, Requirement],
    day: date | None,
    spec: EnvSpec,
    installer: Installer,
) -> None:
    if day or is_pinned(named["torch"]):
        return
    for name in sorted(named, key=lambda name: name != "torch"):
        version = family.version(name)
        if version is None or is_pinned(named[name]):
            continue
        if problem := channel.staleness(name, Version(version), spec.file.max_age_days):
            if spec.file.stale == "fail":
                raise EnvironmentFailure(f'{problem}. To measure it anyway, set stale = "warn" in {spec.path}')
            installer.runtime.console.warn(problem)
            return


def install_family(family: Family, torch: Requirements, installer: Installer) -> None:
    request = _request(torch, []).without_dependencies()
    own = {name for name in family.pins if not family.borrows or is_family(name) or name in torch.named()}
    installer.install(dataclasses.replace(request, lines=[family.pins[name] for name in sorted(own)]))
    if borrowed := [pin for name, pin in family.pins.items() if name not in own]:
        installer.install(dataclasses.replace(_with_usual_sources(request), lines=borrowed))
