"""Resolves a spec's `torch` line to one consistent set of versions, and installs exactly that set."""

import dataclasses
import os
import re
import sys
from dataclasses import dataclass, field
from datetime import date

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightbench.base.errors import BadInput, EnvironmentFailure, IndexUnreachable
from nightbench.envs import ages
from nightbench.envs.index import Index, nightly_date
from nightbench.envs.installer import SOURCE_OPTIONS, Installer, InstallerError, Pins, Request, real_url
from nightbench.envs.nightlies import Channel, is_pinned
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import Requirements
from nightbench.specs.settings import OFFICIAL_TORCH_INDEX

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


def torch_request(torch: Requirements, constraints: list[str]) -> Request:
    lines = [*torch.lines, *(archive.as_uri() for archive in torch.archives)]
    exclusive = torch.index_url is not None
    return Request(repr(torch.text), lines, torch.options, [*torch.constraints, *constraints], exclusive)


def _with_usual_sources(request: Request) -> Request:
    """Without `--pre`, which would take a release candidate of numpy. The family's exact pins need none."""
    options = [("--extra-index-url", *o[1:]) if o[0] == "--index-url" else o for o in request.options]
    return dataclasses.replace(request, options=[o for o in options if o != ("--pre",)], only_named_sources=False)


def _with_companions(spec: EnvSpec, torch: Requirements, packages: list[str], channel: Channel) -> Requirements:
    """A suite's torchao or torchvision joins the `torch` line, if the spec's index has it and the user has none."""
    own = {name for entry in (torch, *spec.install) for name in entry.named()}
    wanted = {canonicalize_name(Requirement(line).name): line for line in packages}
    lines = [
        line
        for name, line in wanted.items()
        if is_family(name) and name not in own and any(w.fits(channel.python) for w in channel.index.wheels(name))
    ]
    return dataclasses.replace(torch, lines=[*torch.lines, *lines])


def resolve_family(
    spec: EnvSpec, packages: list[str], day: date | None, python: str, installer: Installer, locked: list[str]
) -> tuple[EnvSpec, Family]:
    """Also returns the spec, with those of the suites' `packages` that have joined its `torch` line."""
    if (torch := spec.torch) is None:
        return spec, Family()
    channel, own = None, set(torch.named())
    if torch.index_url:
        channel = Channel(Index(real_url(torch.index_url, installer.runtime.settings), installer.config), python)
        torch = _with_companions(spec, torch, packages, channel)
    spec = dataclasses.replace(spec, torch=torch)
    if torch.projects or not (torch.lines or torch.archives):
        return spec, Family()  # a source folder's dependencies are known only once it is built
    named = {name: requirement for name, requirement in torch.named().items() if not requirement.url}
    if channel and "torch" in named and _takes_nightly(channel, named["torch"], torch, day):
        family = _resolve_nightly(channel, named, day, torch, installer, locked)
    else:
        family = _resolve(torch_request(torch, locked), installer)
    if "torch" in named and not (day or spec.file.lock or is_pinned(named["torch"])):
        unpinned = [name for name in named if not is_pinned(named[name])]
        _check_ages(family, unpinned, own, channel, spec, installer)
    return spec, family


def _takes_nightly(channel: Channel, wanted: Requirement, torch: Requirements, day: date | None) -> bool:
    channel.require_offer("torch")
    if day and not channel.builds("torch"):
        raise EnvironmentFailure(f"{channel.index.url} has no dated builds of torch, so --date cannot apply")
    asks = day or torch.has("--pre") or wanted.specifier.prereleases or "nightly" in str(torch.index_url)
    return bool(asks and channel.builds("torch"))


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
            family = _resolve(torch_request(torch, [*constraints, *locked]), installer)
        except InstallerError as error:
            # An index that is down must not make an older day pass for the newest.
            if not error.unsolvable:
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


def _resolve(request: Request, installer: Installer) -> Family:
    try:
        return Family(installer.resolve(request))
    except InstallerError as error:
        if error.transient or not request.only_named_sources:
            raise
        try:
            return Family(_borrowing(request, installer), borrows=True)
        except InstallerError as second:
            raise (second if second.transient else error) from None


def _borrowing(request: Request, installer: Installer) -> Pins:
    """The spec's index chooses what the line names, and must have every other member of the family."""
    alone = installer.resolve(request.without_dependencies())
    wider = dataclasses.replace(_with_usual_sources(request), constraints=[*request.constraints, *alone.values()])
    pins = installer.resolve(wider)
    if members := [pin for name, pin in pins.items() if is_family(name) and name not in alone]:
        installer.resolve(dataclasses.replace(request.without_dependencies(), lines=members))
    return pins


def _check_ages(
    family: Family, names: list[str], own: set[str], channel: Channel | None, spec: EnvSpec, installer: Installer
) -> None:
    """A package that only a suite added is no reason to lose the night."""
    for name in sorted(names, key=lambda name: (name != "torch", name not in own)):
        if problem := ages.staleness(name, family.version(name) or "", spec):
            problem += f". {channel.alternatives(name, spec.file.max_age_days)}" if channel else ""
            if spec.file.stale == "fail" and name in own:
                raise ages.refusal(problem, spec)
            installer.runtime.console.warn(problem)
            return


def install_family(family: Family, torch: Requirements, installer: Installer) -> None:
    request = torch_request(torch, []).without_dependencies()
    own = {name for name in family.pins if not family.borrows or is_family(name) or name in torch.named()}
    installer.install(dataclasses.replace(request, lines=[family.pins[name] for name in sorted(own)]))
    if borrowed := [pin for name, pin in family.pins.items() if name not in own]:
        installer.install(dataclasses.replace(_with_usual_sources(request), lines=borrowed))


CPU_INDEX = f"{OFFICIAL_TORCH_INDEX}/cpu"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, AMD


def with_cpu_builds(spec: EnvSpec, uses_gpu: bool, python: str, installer: Installer) -> EnvSpec | None:
    """The spec with the CPU index beside PyPI, where a `+cpu` version outranks the plain one. None if it has no use."""
    torch = spec.torch
    wanted = torch.named().get("torch") if torch else None
    if not (torch and wanted) or wanted.url or sys.platform != "linux" or installer.interpreter.container:
        return None
    if installer.config.names_sources or any(map(torch.has, SOURCE_OPTIONS)):
        return None
    may_choose = not (spec.file.lock or uses_gpu or any(map(os.path.exists, _GPU_DEVICES)))
    if not (may_choose or "+cpu" in str(wanted.specifier)):
        return None
    say, index = installer.runtime.console.say, Index(real_url(CPU_INDEX, installer.runtime.settings), installer.config)
    try:
        offered = list(wanted.specifier.filter(wheel.version for wheel in index.wheels("torch") if wheel.fits(python)))
    except IndexUnreachable:
        say(f"{index.url} is unreachable, so torch comes from PyPI, with its CUDA libraries")
        return None
    if not offered:
        return None
    # The bound keeps out a release that PyPI has and the CPU index has not yet.
    constraints = [*torch.constraints, f"torch<={max(offered).public}"]
    options = [*torch.options, ("--extra-index-url", CPU_INDEX)]
    return dataclasses.replace(spec, torch=dataclasses.replace(torch, options=options, constraints=constraints))
