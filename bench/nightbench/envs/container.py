"""One container per environment: started once, entered for each process, removed by the cleanup."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from nightbench.base import files, signals
from nightbench.base.errors import CleanupIncomplete, EnvironmentFailure
from nightbench.base.masking import is_secret, public_variables
from nightbench.envs.jobs import WORKER
from nightbench.guard.client import Guard
from nightbench.guard.command import Command, Finished
from nightbench.guard.journal import RunCommand
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import ContainerOptions, EnvSpec

ROOT = "0:0"
_PATHS_PER_COMMAND = 200
_CLOCK_SLACK_SECONDS = 0.1  # the kernel stamps files with a coarse clock


@dataclass(frozen=True)
class Container:
    engine: str
    name: str
    projects: Mapping[str, float]  # the user's folders, with the time at which they were mounted
    image_id: str = ""
    user: str = ROOT

    def run(self, guard: Guard, command: Command, secrets: Mapping[str, str], **options: Any) -> Finished:
        hidden = {name: value for name, value in command.variables.items() if is_secret(name, value)} | dict(secrets)
        shown = [f"{name}={value}" for name, value in command.variables.items() if name not in hidden]
        # Given a bare name, the engine takes the value from its own environment, off the command line.
        flags = ["--user", self.user, "--workdir", str(command.cwd), *_each("--env", [*shown, *hidden])]
        argv, finished = [self.engine, "exec", *flags, self.name, *command.argv], None
        try:
            finished = guard.run(Command(argv, public_variables() | hidden), **options)
            return finished
        finally:
            if finished is None or finished.timed_out:
                # Ending the client leaves the process inside running. A restart keeps the files.
                with signals.deferred():
                    guard.run_briefly([self.engine, "restart", "-t", "0", self.name])

    def as_owner_of(self, folder: Path, run: RunCommand) -> Self:
        """Hand `folder` back to its owner, and run as that user from now on, so that results are not root's."""
        code, output = run([self.engine, "exec", self.name, "stat", "-c", "%u:%g", str(folder)])
        if code:
            raise EnvironmentFailure(f"the container cannot see {folder}: {output.strip()}")
        self.hand_back([str(folder)], run)
        return replace(self, user=output.split()[-1])

    def hand_back(self, ours: Iterable[str], run: RunCommand) -> None:
        """Give each folder's owner all that is in `ours`, and what root has made in the projects."""
        paths = {folder: [folder] for folder in ours}
        for folder, since in self.projects.items():
            if os.path.isdir(folder) and os.stat(folder).st_uid != 0:
                paths[folder] = list(_made_by_root(folder, since - _CLOCK_SLACK_SECONDS))
        for folder, found in paths.items():
            for start in range(0, len(found), _PATHS_PER_COMMAND):
                chown = ["chown", "-hR", f"--reference={folder}", *found[start : start + _PATHS_PER_COMMAND]]
                run([self.engine, "exec", "--user", ROOT, self.name, *chown])


def _each(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def _made_by_root(folder: str, since: float) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            found = entry.stat(follow_symlinks=False)
            if found.st_uid == 0 and found.st_ctime >= since:
                yield entry.path
            elif entry.is_dir(follow_symlinks=False):
                yield from _made_by_root(entry.path, since)


def start_command(spec: EnvSpec, gpus: Sequence[str], folders: Iterable[Path], runtime: Runtime) -> list[str]:
    """The engine's `run` line. The project and whatever the spec installs are mounted beside `folders`."""
    options, root = spec.file.container or ContainerOptions(), runtime.settings.root
    names = [options.engine] if options.engine else ["docker", "podman"]
    if not (engine := next(filter(None, map(shutil.which, names)), None)):
        raise EnvironmentFailure(f"the spec names an image, and {' or '.join(names)} is not on the PATH. Install it")
    # SELinux denies unlabelled mounts, and `:z` would relabel the user's files.
    argv = [engine, "run", "--detach", "--user", ROOT, "--security-opt", "label=disable"]
    if options.gpus and gpus:
        # Many systems install podman under the name `docker`.
        if Path(engine).name == "podman" or "podman" in runtime.guard.run_briefly([engine, "--version"])[1].lower():
            argv += _each("--device", (f"nvidia.com/gpu={gpu}" for gpu in gpus))
        else:
            argv += ["--gpus", f'"device={",".join(gpus)}"']  # docker reads CSV, so a list needs its own quotes
    if options.shm_size:
        argv += ["--shm-size", options.shm_size]
    shared = {root, WORKER, *folders, *spec.folders, *(a.parent for entry in spec.entries for a in entry.archives)}
    volumes = [f"{path}:{path}" for path in sorted(shared) if shared.isdisjoint(path.parents)]
    volumes += [_volume(mount, root) for mount in options.mounts]
    return [*argv, *_each("--volume", volumes), "--entrypoint", "sleep", spec.base[1], "infinity"]


def _volume(mount: str, root: Path) -> str:
    source, *rest = mount.split(":")
    path = root / Path(source).expanduser()
    if not path.exists():  # docker would create it, owned by root
        raise EnvironmentFailure(f"cannot mount {path} in the container: it does not exist")
    return ":".join([str(path), *([] if rest and rest[0].startswith("/") else [str(path)]), *rest])


def start_container(argv: list[str], ours: list[Path], projects: list[Path], guard: Guard, log: Path) -> Container:
    """Journal and start a container. The cleanup hands back what its root leaves in `ours` and in `projects`."""
    engine, name, theirs = argv[0], f"nightbench-{files.unique_id()}", dict.fromkeys(map(str, projects), time.time())
    entry = guard.record("container", engine=engine, name=name, written=list(map(str, ours)), projects=theirs)
    finished = guard.run(Command([*argv[:2], "--name", name, *argv[2:]]), log=log)
    if not finished.ok:
        # With no daemon to reach, nothing was created, and nothing could be removed.
        if guard.run_briefly([engine, "version"])[0]:
            entry.finish()
        raise EnvironmentFailure(f"the container did not start:\n{finished.last_lines()}")
    code, image_id = guard.run_briefly([engine, "inspect", "--format", "{{.Image}}", name])
    return Container(engine, name, theirs, "" if code else image_id.strip().rpartition("\n")[2])


def remove_container(entry: dict[str, Any], run: RunCommand) -> None:
    """The undo step for the journal's entry."""
    engine, name = entry["engine"], entry["name"]
    # Files that its root left in our folders could not be deleted from outside.
    Container(engine, name, entry.get("projects", {})).hand_back(entry["written"], run)
    run([engine, "kill", name])  # `podman rm --force` would first wait ten seconds for it to stop
    code, output = run([engine, "rm", "--force", "--volumes", name])
    if code and "no such container" not in output.lower():
        raise CleanupIncomplete(output.strip() or f"{engine} exited with code {code}")
