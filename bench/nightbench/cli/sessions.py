"""One nox session per env spec. Imports only nox and the standard library.

They use no virtualenv of nox's: `nox -R` would reuse a half-built one, and nox skips a missing Python without failing.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import nox

from nightbench.base.errors import EnvironmentFailure, Interrupted, RunFailure
from nightbench.base.launch import LIFELINE_VARIABLE, UNFIT_NOTE_VARIABLE, module_command, shipped_envspecs
from nightbench.base.signals import ending_signals

_codes: list[int | None] = []  # of the entries so far. None is one that was skipped


def _exit_with_the_right_code() -> None:
    """nox reduces every exit code to 1, and exits 0 when all sessions were skipped."""
    if set(_codes) == {None}:
        print("error: no entry ran: this machine can run none of them", file=sys.stderr)
        _exit_now(RunFailure.exit_code)
    if code := next(filter(None, _codes), None):
        _exit_now(code)


def _exit_now(code: int) -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def register(root: str | os.PathLike[str]) -> None:
    root = Path(root).absolute()
    folder = root / "envspecs"
    by_session: dict[str, dict[str, str]] = defaultdict(dict)
    for path in sorted((folder if folder.is_dir() else shipped_envspecs()).glob("[!.]*.toml")):
        session, _, entry = path.stem.partition("-")
        by_session[session][entry] = path.stem
    for session, entries in by_session.items():
        _register_session(f"bench-{session}", entries, root)
    atexit.register(_exit_with_the_right_code)


def _register_session(name: str, entries: dict[str, str], root: Path) -> None:
    def bench(session: nox.Session, spec: str = entries.get("", "")) -> None:
        _run_entry(session, spec, root, may_skip=len(entries) > 1 and not _named_in_full(session))

    files = f"{name.removeprefix('bench-')}-*" if any(entries) else entries[""]
    bench.__doc__ = f"Benchmark in the environment of envspecs/{files}.toml"
    if any(entries):
        nox.parametrize("spec", [nox.param(spec, id=entry or "default") for entry, spec in entries.items()])(bench)
    # Benchmarks must not run side by side, nor merely because `nox` was typed.
    nox.session(name=name, venv_backend="none", default=False, allow_parallel=False)(bench)


def _named_in_full(session: nox.Session) -> bool:
    # Only a private attribute shows how a session was asked for.
    try:
        asked = session._runner.global_config.sessions or []
    except AttributeError:
        asked = [word.rpartition("=")[2] for word in sys.argv]
    return session.name in (name.replace(" ", "") for name in asked)


def _run_entry(session: nox.Session, spec: str, root: Path, may_skip: bool) -> None:
    from nightbench.cli.host import python_with

    try:
        python = python_with()
    except EnvironmentFailure as failure:
        _codes.append(failure.exit_code)
        session.error(str(failure))
    own_environment = any(word.partition("=")[0] in ("--env", "--python") for word in session.posargs)
    argv = module_command(python, "nightbench.cli.program", "bench", *([] if own_environment else ["--env", spec]))
    with tempfile.TemporaryFile() as note:
        code = _run_task([*argv, *session.posargs], root, {UNFIT_NOTE_VARIABLE: note.fileno()} if may_skip else {})
        note.seek(0)
        if why_unfit := note.read().decode():
            _codes.append(None)
            session.skip(why_unfit)
    if code > 128:
        _exit_now(code)  # a signal ends the whole matrix, not one entry
    _codes.append(code)
    if code:
        session.error(f"exit code {code}")


def _run_task(argv: list[str], root: Path, descriptors: dict[str, int]) -> int:
    """`session.run` would not forward a signal sent to nox alone, and kills its child within a second of Ctrl-C."""
    ours, theirs = socket.socketpair()
    passed = descriptors | {LIFELINE_VARIABLE: theirs.fileno()}
    received: list[int] = []
    task = None

    def forward(number: int, _: object) -> None:
        received.append(number)
        if task:
            task.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in ending_signals()}
    with ours:
        with theirs:
            variables = os.environ | {name: str(descriptor) for name, descriptor in passed.items()}
            task = subprocess.Popen(argv, cwd=root, env=variables, pass_fds=list(passed.values()))
        if received:
            task.send_signal(received[0])
        code = task.wait()
        ours.recv(1)  # returns when the guardian has gone too
    if received and code in (0, 1):
        return Interrupted(received[0]).exit_code
    if received and 0 < code <= 128:
        _exit_now(code)
    for number, handler in previous.items():
        signal.signal(number, handler)
    return 128 - code if code < 0 else code
