"""One container per environment: started once, entered for each process, removed by the cleanup."""

import dataclasses
import shutil
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nightbench.base import signals
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import is_secret, public_variables
from nightbench.envs.container_removal import hand_back
from nightbench.guard.client import Guard
from nightbench.guard.command import Command, Finished
from nightbench.specs.envspec import ContainerOptions

_ROOT = "0:0"


@dataclass(frozen=True)
class Container:
    engine: str
    name: str
    image_id: str = ""
    user: str = _ROOT
    projects: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by folder, when it was mounted

    def run(
        self,
        guard: Guard,
        argv: Sequence[str],
        variables: Mapping[str, str],
        secrets: Mapping[str, str],
        cwd: Path,
        **options: Any,
    ) -> Finished:
        hidden = {name: value for name, value in variables.items() if is_secret(name, value)} | dict(secrets)
        shown = [f"{name}={value}" for name, value in variables.items() if name not in hidden]
        # Given a bare name, the engine takes the value from its own environment, off the command line.
        flags = [word for setting in (*shown, *hidden) for word in ("--env", setting)]
        line = [self.engine, "exec", "--user", self.user, "--workdir", str(cwd), *flags, self.name, *argv]
        finished = None
        try:
            finished = guard.run(Command(line, public_variables() | hidden), **options)
            return finished
        finally:
            if finished is None or finished.timed_out:
                # Ending the client leaves the process inside running. A restart keeps the files.
                with signals.deferred():
                    guard.run_briefly([self.engine, "restart", "-t", "0", self.name])

    def as_owner_of(self, folder: Path, guard: Guard) -> Self:
        """Hand `folder` back to its owner, and run as that user from now on, so that results are not root's."""
        code, output = guard.run_briefly([self.engine, "exec", self.name, "stat", "-c", "%u:%g", str(folder)])
        if code:
            raise EnvironmentFailure(f"the container cannot see {folder}: {output.strip()}")
        user = output.split()[-1]
        guard.run_briefly([self.engine, "exec", "--user", _ROOT, self.name, "chown", "-hR", user, str(folder)])
        hand_back(self.engine, self.name, self.projects, guard.run_briefly)
        return dataclasses.replace(self, user=user)

    def as_root(self) -> Self:
        return dataclasses.replace(self, user=_ROOT)


def find_engine(options: ContainerOptions) -> str:
    candidates = [options.engine] if options.engine else ["docker", "podman"]
    for name in candidates:
        if found := shutil.which(name):
            return found
    raise EnvironmentFailure(f"the spec names an image, and {' or '.join(candidates)} is not on the PATH. Install it")


def is_podman(engine: str, guard: Guard) -> bool:
    """Many systems install podman under the name `docker`."""
    return Path(engine).name == "podman" or "podman" in guard.run_briefly([engine, "--version"])[1].lower()


def start_arguments(
    podman: bool, image: str, options: ContainerOptions, gpus: Sequence[str], shared: Iterable[Path], root: Path
) -> list[str]:
    # SELinux denies unlabelled mounts, and `:z` would relabel the user's files.
    arguments = ["--detach", "--user", _ROOT, "--security-opt", "label=disable"]
    if options.gpus and gpus and podman:
        arguments += [word for gpu in gpus for word in ("--device", f"nvidia.com/gpu={gpu}")]
    elif options.gpus and gpus:
        # docker reads this value as CSV, so a list of devices needs its own quotes.
        arguments += ["--gpus", f'"device={",".join(gpus)}"']
    if options.shm_size:
        arguments += ["--shm-size", options.shm_size]
    folders = set(shared)
    volumes = [f"{path}:{path}" for path in sorted(folders) if folders.isdisjoint(path.parents)]
    volumes += [_volume(mount, root) for mount in options.mounts]
    return [
        *arguments,
        *(word for volume in volumes for word in ("--volume", volume)),
        "--entrypoint",
        "sleep",
        image,
        "infinity",
    ]


def _volume(mount: str, root: Path) -> str:
    source, *rest = mount.split(":")
    path = root / Path(source).expanduser()
    # docker would create it, owned by root.
    if not path.exists():
        raise EnvironmentFailure(f"cannot mount {path} in the container: it does not exist")
    return ":".join([str(path), *([] if rest and rest[0].startswith("/") else [str(path)]), *rest])


def start_container(
    engine: str, arguments: list[str], written: list[Path], projects: list[Path], guard: Guard, log: Path
) -> Container:
    """The container's root may leave files in `written`, which are our own folders, and in the user's `projects`."""
    name = f"nightbench-{uuid.uuid4().hex[:12]}"
    theirs = dict.fromkeys(map(str, projects), time.time())
    entry = guard.record("container", engine=engine, name=name, written=list(map(str, written)), projects=theirs)
    finished = guard.run(Command([engine, "run", "--name", name, *arguments]), log=log)
    if not finished.ok:
        # With no daemon to reach, nothing was created, and nothing could be removed.
        if guard.run_briefly([engine, "version"])[0]:
            entry.finish()
        raise EnvironmentFailure(f"the container did not start:\n{finished.last_lines()}")
    code, image_id = guard.run_briefly([engine, "inspect", "--format", "{{.Image}}", name])
    return Container(engine, name, "" if code else image_id.strip().rpartition("\n")[2], projects=theirs)
