"""Resolves a spec's `torch` line to one consistent set of versions: torch, and the packages built against it."""

import os
import re
import sys
from dataclasses import dataclass, field, replace
from datetime import date

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightbench.base.errors import BadInput, EnvironmentFailure, IndexUnreachable
from nightbench.envs.installer import Installer, InstallerError, Pins, real_url
from nightbench.envs.nightlies import Channel, check_age
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import SOURCE_OPTIONS, Requirements, as_extra_indexes, is_pinned
from nightbench.specs.settings import OFFICIAL_TORCH_INDEX

_FAMILY = re.compile(r"torch(vision|audio|rec|ao|text|codec)?|(pytorch-)?triton(-nightly|-rocm|-xpu)?|fbgemm-gpu")
_CPU_INDEX = f"{OFFICIAL_TORCH_INDEX}/cpu"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, AMD


def is_family(name: str) -> bool:
    return bool(_FAMILY.fullmatch(canonicalize_name(name)))


@dataclass(frozen=True)
class Family:
    pins: Pins = field(default_factory=dict)
    # Whether the spec's index lacks some ordinary dependency. They then all come from the usual sources too.
    borrows: bool = False

    def version(self, name: str) -> str:
        return self.pins.get(name, "").partition("==")[2]

    def install(self, torch: Requirements, installer: Installer) -> None:
        members = (pin.replace("==", " ") for name, pin in self.pins.items() if is_family(name))
        installer.runtime.console.say(f"installing {', '.join(members)}")
        own = [pin for name, pin in self.pins.items() if not self.borrows or is_family(name) or name in torch.named()]
        installer.install(torch.only(own).with_options("--no-deps"))
        if borrowed := [pin for pin in self.pins.values() if pin not in own]:
            installer.install(_with_usual_sources(torch).only(borrowed).with_options("--no-deps"))


def check_date_applies(spec: EnvSpec | None, day: date | None) -> None:
    if day and not (spec and spec.torch and spec.torch.index_url and "torch" in spec.torch.named()):
        name = f"'{spec.name}'" if spec else "--python"
        raise BadInput(f"--date needs an env spec that takes torch from a nightly --index-url, and {name} does not")


def with_cpu_builds(spec: EnvSpec, uses_gpu: bool, python: str, installer: Installer) -> tuple[EnvSpec, Installer]:
    """Where it helps, adds PyTorch's CPU index beside PyPI, so that a `+cpu` version outranks the plain one.

    On Linux, PyPI's torch brings 2 GB of CUDA libraries. The index stays for every later install, since PyPI's
    torchvision does not load beside a CPU build of torch.
    """
    torch, runtime = spec.torch, installer.runtime
    if not (torch and (wanted := torch.named().get("torch"))) or wanted.url or installer.interpreter.container:
        return spec, installer
    names_sources = installer.config.names_sources or any(map(torch.has, SOURCE_OPTIONS))
    may_choose = not (spec.file.lock or uses_gpu or any(map(os.path.exists, _GPU_DEVICES)))
    if sys.platform != "linux" or names_sources or not (may_choose or "+cpu" in str(wanted.specifier)):
        return spec, installer
    index, offered = installer.index(_CPU_INDEX), []
    try:
        offered = list(wanted.specifier.filter(wheel.version for wheel in index.wheels("torch") if wheel.fits(python)))
    except IndexUnreachable:
        runtime.console.say(f"{index.url} is unreachable, so torch comes from PyPI, with its CUDA libraries")
    if not offered:
        return spec, installer
    config = installer.config.with_option("extra-index-url", real_url(_CPU_INDEX, runtime.settings))
    # The bound keeps out a release that PyPI has and the CPU index has not yet.
    return replace(spec, torch=torch.within([f"torch<={max(offered).public}"])), replace(installer, config=config)


def resolve_family(
    spec: EnvSpec, packages: list[str], day: date | None, python: str, installer: Installer
) -> tuple[EnvSpec, Family]:
    """Pin the torch family. Also returns the spec, whose `torch` line has gained the suites' family members."""
    if (torch := spec.torch) is None:
        return spec, Family()
    own = torch.named()
    channel = Channel(installer.index(torch.index_url), python) if torch.index_url else None
    if channel:
        torch = replace(torch, lines=[*torch.lines, *_companions(spec, packages, channel)])
    spec = replace(spec, torch=torch)
    if torch.projects or not (torch.lines or torch.archives):
        return spec, Family()  # a source folder's dependencies are known only once it is built
    named = {name: requirement for name, requirement in torch.named().items() if not requirement.url}
    if channel and "torch" in named and _takes_nightly(channel, torch, day):
        family = _resolve_nightly(channel, named, day, torch.within(spec.locked), installer)
    else:
        family = _resolve(torch.within(spec.locked), installer)
    if "torch" in named and not (day or spec.file.lock or is_pinned(named["torch"])):
        unpinned = (name for name in named if not is_pinned(named[name]))
        for name in sorted(unpinned, key=lambda name: (name != "torch", name not in own)):
            refuse = spec.file.stale == "fail" and name in own  # what only a suite added must not lose the night
            if check_age(name, family.version(name), spec, refuse, installer.runtime.console, channel):
                break
    return spec, family


def _companions(spec: EnvSpec, packages: list[str], channel: Channel) -> list[str]:
    """A suite's torchao or torchvision joins the `torch` line, if the spec's index has it and the user has none."""
    own = {name for entry in (spec.torch, *spec.install) if entry for name in entry.named()}
    wanted = {canonicalize_name(Requirement(line).name): line for line in packages}
    members = (name for name in wanted if is_family(name) and name not in own)
    return [wanted[name] for name in members if any(wheel.fits(channel.python) for wheel in channel.index.wheels(name))]


def _takes_nightly(channel: Channel, torch: Requirements, day: date | None) -> bool:
    channel.require_torch()
    if day and not channel.builds("torch"):
        raise EnvironmentFailure(f"{channel.index.url} has no dated builds of torch, so --date cannot apply")
    asks = day or torch.has("--pre") or torch.named()["torch"].specifier.prereleases
    return bool((asks or "nightly" in str(torch.index_url)) and channel.builds("torch"))


def _resolve_nightly(
    channel: Channel, named: dict[str, Requirement], day: date | None, torch: Requirements, installer: Installer
) -> Family:
    first_reason = ""
    for constraints in channel.attempts(named, day):
        try:
            family = _resolve(torch.within(constraints), installer)
        except InstallerError as error:
            if not error.unsolvable:  # an index that is down must not make an older day pass for the newest
                raise
            first_reason = first_reason or f"\n{error.said}"
            continue
        *_, newest = channel.allowed("torch", named["torch"])
        if not day and family.version("torch") != str(newest):
            installer.runtime.console.say(f"torch {newest} has no matching set on the index yet")
        return family
    days = sorted(set(map(str, channel.builds("torch").values())))[-7:]
    raise EnvironmentFailure(
        f"{channel.index.url} has no consistent set of {', '.join(named)}{f' for {day}' if day else ''}. "
        f"Its newest dates of torch: {', '.join(days)}{first_reason}"
    )


def _resolve(torch: Requirements, installer: Installer) -> Family:
    try:
        return Family(installer.resolve(torch))
    except InstallerError as error:
        if error.transient or not torch.is_exclusive:
            raise
        try:
            # The spec's index chooses what the line names, and must have every other member of the family.
            alone = installer.resolve(torch.with_options("--no-deps"))
            pins = installer.resolve(_with_usual_sources(torch).within(alone.values()))
            if members := [pin for name, pin in pins.items() if is_family(name) and name not in alone]:
                installer.resolve(torch.only(members).with_options("--no-deps"))
        except InstallerError as second:
            raise (second if second.transient else error) from None
    return Family(pins, borrows=True)


def _with_usual_sources(torch: Requirements) -> Requirements:
    """Open the line to the usual indexes. `--pre` goes: it would take a candidate of numpy, and pins need none."""
    return replace(torch, options=[option for option in as_extra_indexes(torch.options) if option != ("--pre",)])
