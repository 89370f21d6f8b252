"""Learns the variables that a script or a conda environment sets, without adopting them ourselves."""

from collections.abc import Sequence

from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import declare_secrets_in, is_secret
from nightbench.envs.interpreter import Interpreter
from nightbench.guard.runtime import Runtime

_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD", "NIGHTBENCH_OWNER")
_END_OF_CHATTER = "\0nightbench\0"
_PRINT_VARIABLES = r"printf '\0nightbench\0' && env -0"
_SECONDS = 1800


def sourcing(script: str) -> list[str]:
    # The path is an argument, never part of the shell's text; the script itself sees no arguments.
    return ["bash", "-c", f'nightbench_script=$1; shift; . "$nightbench_script" && {_PRINT_VARIABLES}', "bash", script]


def inside(launcher: Sequence[str]) -> list[str]:
    return [*launcher, "bash", "-c", _PRINT_VARIABLES]


def activated(interpreter: Interpreter, argv: Sequence[str], what: str, runtime: Runtime) -> Interpreter:
    def variables_after(command: Sequence[str]) -> dict[str, str]:
        finished = interpreter.run(
            runtime.guard, command, {}, runtime.settings.root, capture_stdout=True, timeout=_SECONDS
        )
        if not finished.ok or _END_OF_CHATTER not in finished.stdout:
            raise EnvironmentFailure(f"cannot activate {what}: it {finished.ending}\n{finished.last_lines()}")
        pairs = (line.partition("=") for line in finished.stdout.partition(_END_OF_CHATTER)[2].split("\0"))
        return {name: value for name, equals, value in pairs if equals and name not in _SHELLS_OWN}

    before, after = variables_after(inside([])), variables_after(argv)
    changed = {name: value for name, value in after.items() if before.get(name) != value}
    declare_secrets_in(changed)
    return interpreter.with_variables(
        {name: value for name, value in changed.items() if name in interpreter.secrets or not is_secret(name, value)}
    )
