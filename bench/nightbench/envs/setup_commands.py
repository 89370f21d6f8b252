"""Runs a checkout's set-up command, with the installers' configuration and with torch held."""

from pathlib import Path

from nightbench.base.errors import EnvironmentFailure
from nightbench.envs.installer import Installer, real_url


def run_setup(command: list[str], folder: Path, installer: Installer, held: list[str], extra_index: str | None) -> None:
    runtime, interpreter = installer.runtime, installer.interpreter
    runtime.console.say(f"running {' '.join(command)}")
    constraints = runtime.guard.scratch_folder("setup") / "constraints.txt"
    constraints.write_text("".join(f"{line}\n" for line in held), "utf-8")
    config = installer.config.adding("constraint", constraints.as_uri())
    if extra_index:
        config = config.adding("extra-index-url", real_url(extra_index, runtime.settings))
    variables = config.for_pip() | config.for_uv() | {"UV_CONSTRAINT": str(constraints)}
    argv = [word.replace("{python}", interpreter.python).replace("{checkout}", str(folder)) for word in command]
    if argv[0] == "python":
        argv[0] = interpreter.python
    finished = interpreter.run(runtime.guard, argv, variables, folder, log=installer.log)
    if not finished.ok:
        raise EnvironmentFailure(
            f"the set-up command `{' '.join(command)}` {finished.ending}:\n{finished.last_lines(25)}"
        )
