"""A run's lock: an env spec in which every version is fixed."""

import shlex
from pathlib import Path

import tomli_w
from packaging.utils import canonicalize_name

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import is_secret, mask, without_url_credentials
from nightbench.envs.environment import Environment, Inventory
from nightbench.specs.envspec import LOCK_FORMAT, EnvSpec
from nightbench.specs.requirements import Requirements, parse_requirement


def lock_text(environment: Environment, swap: Environment | None, root: Path) -> str:
    """The lock of an unswapped `environment`, as TOML. With `swap`, the lock rebuilds both variants."""
    inventory, spec = environment.inventory, environment.spec
    # What came from a folder, a file or a URL is named by the lines that install it.
    packages = {name: version for name, version in inventory.packages.items() if name not in inventory.origins}
    content: dict[str, object] = {"torch": f"torch=={packages['torch']}"} if "torch" in packages else {}
    if spec:
        content = _pinned_spec(spec, environment, swap, root)
    free_threaded = "t" if spec and (spec.file.python or "").endswith("t") else ""
    content["python"] = ".".join(inventory.python.split(".")[:2]) + free_threaded
    content["lock"] = lock = {
        "format": LOCK_FORMAT,
        "name": environment.name,
        "commits": {checkout.spec.label: checkout.commit for checkout in environment.checkouts},
        "packages": packages,
    }
    if spec and (digests := _archive_digests(spec)):
        lock["archives"] = digests
    if environment.overlay and (package := environment.overlay.package):
        lock["package"] = package.model_dump(mode="json", exclude_defaults=True)
    text = without_url_credentials(tomli_w.dumps(content))
    return "\n".join(line if "${" in line else mask(line) for line in text.split("\n"))


def _archive_digests(spec: EnvSpec) -> dict[str, str]:
    return {path.name: files.sha256_of(path) for entry in spec.entries for path in entry.archives if path.is_file()}


def require_locked_archives(spec: EnvSpec) -> None:
    """Refuse a local wheel that differs from the lock's: one that is built each night may keep its name."""
    if spec.file.lock and (locked := spec.file.lock.archives):
        for name, digest in _archive_digests(spec).items():
            if locked.get(name, digest) != digest:
                raise EnvironmentFailure(f"{name} has changed since {spec.path} was written, so it is another build")


def _pinned_spec(spec: EnvSpec, environment: Environment, swap: Environment | None, root: Path) -> dict[str, object]:
    content = spec.file.model_dump(by_alias=True, exclude_defaults=True, exclude={"lock"})
    hidden = [name for name, value in spec.file.env.items() if name in spec.file.secrets or is_secret(name, value)]
    content["env"] = {name: value for name, value in spec.file.env.items() if name not in hidden}
    content["secrets"] = sorted({*spec.file.secrets, *hidden})
    if spec.torch:
        content["torch"] = _pinned(spec.torch, environment, root)
    content["install"] = [line for entry in spec.install if (line := _pinned(entry, environment, root))]
    if swap and spec.swap_install:
        content["swap"]["install"] = _pinned(spec.swap_install, swap, root)
    return content


def _pinned(entry: Requirements, environment: Environment, root: Path) -> str:
    """The entry with its requirements files written out, since they may change."""

    def path(target: Path) -> str:
        return f"./{target.relative_to(root)}".removesuffix("/.") if target.is_relative_to(root) else str(target)

    lines = entry.for_python(environment.inventory.python).lines
    words = [word for line in lines for word in _pinned_line(line, environment.inventory)]
    words += map(path, entry.archives)
    for project in entry.projects:
        target = path(project.folder) + project.extras
        words += ["-e", target] if project.editable else [target]
    options = [word for option in entry.options if option[0] != "--require-hashes" for word in option]
    return shlex.join([*words, *options]) if words else ""


def _pinned_line(line: str, inventory: Inventory) -> list[str]:
    if line.startswith("-"):
        return line.split(" ", 1)
    for name, origin in inventory.origins.items():
        if "vcs_info" in origin and origin["url"].removesuffix(".git") in without_url_credentials(line):
            fragment = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
            return [f"{name} @ {origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}{fragment}"]
    if (requirement := parse_requirement(line)) is None or requirement.url:
        return [line]
    version = inventory.packages.get(canonicalize_name(requirement.name))
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return [f"{requirement.name}{extras}=={version}"] if version else []
