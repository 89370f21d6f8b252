"""Starts children, and suspends or ends whole process trees."""

import ctypes
import mmap
import os
import platform
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

OWNER_VARIABLE = "NIGHTBENCH_OWNER"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}.get(platform.machine())  # the system call's number
_MPOL_BIND, _MOST_NODES = 2, 1024
_GRACE_SECONDS = 0.3
# A process that frees tens of gigabytes of GPU memory takes seconds to die, even of SIGKILL.
_PATIENCE_SECONDS = 20.0
_LONGEST_STOP_SECONDS = 5.0


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Make double-forked descendants our children instead of init's, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _bind_memory(node: int) -> None:
    nodes = (1 << node).to_bytes(_MOST_NODES // 8, "little")
    if ctypes.CDLL(None, use_errno=True).syscall(SET_MEMPOLICY, _MPOL_BIND, nodes, ctypes.c_ulong(_MOST_NODES)):
        os.write(2, f"cannot bind the memory to NUMA node {node}: {os.strerror(ctypes.get_errno())}\n".encode())
        os._exit(1)


def spawn(
    argv: Sequence[str],
    variables: Mapping[str, str],
    cwd: str | None,
    streams: Sequence[int],
    cpus: Sequence[int] = (),
    numa_node: int | None = None,
) -> tuple[subprocess.Popen[bytes] | None, float]:
    """Returns the child and the time of its start, or None if it cannot start, with the reason on its stderr.

    `streams` are its stdout, its stderr and perhaps its stdin. They are closed here.
    """
    stdout, stderr, stdin, *_ = *streams, subprocess.DEVNULL
    started = mmap.mmap(-1, 8)  # the child notes it, because on a busy core it may run long before we do again

    def before_exec() -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if cpus:
            os.sched_setaffinity(0, cpus)
        if numa_node is not None:
            _bind_memory(numa_node)
        struct.pack_into("d", started, 0, time.monotonic())

    try:
        child = subprocess.Popen(
            argv,
            env=variables,
            cwd=cwd,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=before_exec,
        )
        return child, struct.unpack("d", started)[0]
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        with suppress(OSError):
            os.write(stderr, os.fsencode(f"cannot start {argv[0]}: {error}\n")[:4096])
        return None, 0.0
    finally:
        started.close()
        for stream in streams:
            os.close(stream)


def suspend(processes: Sequence[psutil.Process]) -> None:
    """Stop the processes and wait for that: until one thread gets a core and takes the signal, the others run on."""
    signalled = []
    for process in processes:
        with suppress(psutil.Error):
            process.suspend()
            signalled.append(process)
    deadline = time.monotonic() + _LONGEST_STOP_SECONDS
    for process in signalled:
        with suppress(psutil.Error):
            # One that is held in the kernel is not waited for: after vfork, it waits for a child that we stopped.
            while process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING) and time.monotonic() < deadline:
                time.sleep(0.0001)


def has_been_stopped(child: subprocess.Popen[bytes]) -> bool:
    """Whether the child was stopped since this was last asked. Ask before the child is collected."""
    with suppress(ChildProcessError, AttributeError):  # macOS has `waitid` from Python 3.13 on
        return os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG) is not None
    return False


def is_any_stopped(session: int) -> bool:
    """Whether a process of the session is stopped. This runs beside a benchmark, and listing a tree is far slower."""
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == session and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                return True
    return False


def end_tree(child: subprocess.Popen[bytes]) -> int:
    """End the child and everything else below this process. Returns the child's exit code."""

    def remaining() -> list[psutil.Process]:
        if child.poll() is not None and not reap_orphans():
            return []
        return psutil.Process().children(recursive=True)

    end(remaining)
    if sys.platform != "linux":
        # With no subreaper, the process group is the only hold on orphans.
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
    return -signal.SIGKILL if child.returncode is None else child.returncode


def reap_orphans() -> bool:
    """Collect the children that have ended. Returns whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_marked(owner: str) -> list[int]:
    """End the processes that a dead guardian started. Returns the ids of any that would not end."""
    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    found: set[psutil.Process] = set()

    def remaining() -> list[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.pid not in spared and process.environ().get(OWNER_VARIABLE) == owner:
                    found.update([process, *process.children(recursive=True)])
        return [process for process in found if process.pid not in spared and _is_alive(process)]

    return [process.pid for process in end(remaining)]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end(remaining: Callable[[], list[psutil.Process]]) -> list[psutil.Process]:
    """Terminate, then kill, the processes that `remaining` lists, until it lists none. Returns any that survive."""
    started = time.monotonic()
    asked: set[psutil.Process] = set()
    while (processes := remaining()) and (waited := time.monotonic() - started) < _PATIENCE_SECONDS:
        for process in processes:
            # One that we may not signal (sudo) is waited for: its change must land before it is undone.
            with suppress(psutil.Error):
                if waited > _GRACE_SECONDS:
                    process.kill()
                elif process not in asked:
                    process.terminate()
                    process.resume()  # one that waits for its turn is stopped
        asked.update(processes)
        time.sleep(0.005)
    return processes
