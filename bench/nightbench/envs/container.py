"""One container per environment: started once, entered for each process, removed by the cleanup."""

import dataclasses
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nightbench.errors import EnvironmentFailure
from nightbench.guard import signals
from nightbench.guard.client import Guard
from nightbench.guard.command import Command, Finished
from nightbench.masking import is_secret, public_variables
from nightbench.specs.envspec import ContainerOptions

_ROOT = "0:0"


@dataclass(frozen=True)
class Container:
    engine: str
    name: str
    image_id: str = ""
    user: str = _ROOT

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
        return dataclasses.replace(self, user=user)

    def as_root(self) -> Self:
        return dataclasses.replace(self, user=_ROOT)


def find_engine(options: ContainerOptions) -> str:
    candidates = [options.engine] if options.engine else ["docker", "podman"]
    for name in candidates:
        if found := shutil.which(name):
            return found
    raise EnvironmentFailure(f"the spec names an image, and {' or '.join(candidates)} is not on the PATH. Install it")


def start_arguments(
    engine: str, image: str, options: ContainerOptions, gpus: Sequence[str], shared: Iterable[Path], root: Path
) -> list[str]:
    arguments = ["--detach", "--user", _ROOT]
    if options.gpus and gpus and Path(engine).name == "podman":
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


def start_container(engine: str, arguments: list[str], written: list[Path], guard: Guard, log: Path) -> Container:
    """`written` are our own folders, in which the container's root may leave files."""
    name = f"nightbench-{uuid.uuid4().hex[:12]}"
    entry = guard.record("container", engine=engine, name=name, written=[str(path) for path in written])
    finished = guard.run(Command([engine, "run", "--name", name, *arguments]), log=log)
    if not finished.ok:
        # With no daemon to reach, nothing was created, and nothing could be removed.
        if guard.run_briefly([engine, "version"])[0]:
            entry.finish()
        raise EnvironmentFailure(f"the container did not start:\n{finished.last_lines()}")
    code, image_id = guard.run_briefly([engine, "inspect", "--format", "{{.Image}}", name])
    return Container(engine, name, "" if code else image_id.strip())
