"""Short ways to stock the loopback index, and to run a spec against it."""

import pytest

from support.in_process import InProcess
from support.wheels import add_wheel, nightly

CHANNEL = "https://download.pytorch.org/whl/nightly/cpu"
FAMILY = f"--pre torch torchvision --index-url {CHANNEL}"

# For a test that runs an installer, but needs no nox, no GPU and no signal.
INSTALLS = [pytest.mark.slow, pytest.mark.in_process]


def stock(index, *days_ago, channel="cpu", vision_needs=0):
    """A torch and a torchvision for each day. The torchvision needs the torch of `vision_needs` days before."""
    folder = index.folder / "whl/nightly" / channel
    for age in days_ago:
        add_wheel(folder, "torch", nightly("2.15.0", age, channel))
        needs = f"torch=={nightly('2.15.0', age + vision_needs).partition('+')[0]}"
        add_wheel(folder, "torchvision", nightly("0.30.0", age, channel), [needs])
    return folder


def write_spec(project, name="nightly-cpu", script="print('hello')", **keys):
    """The spec's suite is a command, so a tiny torch will do."""
    project.script_suite("hello", script)
    defaults = {} if "from" in keys else {"torch": FAMILY}
    project.write(f"envspecs/{name}.toml", defaults | {"suites": ["hello"]} | keys)


def bench(project, *flags, session="bench-nightly"):
    """Through real nox, unless the test runs in its own process."""
    if isinstance(project, InProcess):
        env = {"bench-nightly": "nightly-cpu"}.get(session, session.removeprefix("bench-"))
        return project.invoke("bench", "--env", env, "--json", *flags)
    return project.nox("-s", session, "--", "--json", *flags)


def packages(result):
    return result.expect(0).json["environment"]["packages"]
