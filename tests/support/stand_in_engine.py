"""Stands in for docker and podman: records each call, and runs what it is asked to `exec` on this machine."""

import json
import os
import sys
from pathlib import Path

state = Path(os.environ["ENGINE_STATE"])
verb, *words = sys.argv[1:]
with (state / "calls.jsonl").open("a") as log:
    print(json.dumps(sys.argv[1:]), file=log)

is_podman = os.environ.get("ENGINE_NAME") == "podman"
if is_podman:
    print("Emulate Docker CLI using podman.", file=sys.stderr, flush=True)  # as its `docker` script does
if verb == "--version":
    print("podman version 5.4.0" if is_podman else "Docker version 28.2.2")
    sys.exit()
if (state / "no_daemon").exists():
    sys.exit("Cannot connect to the Docker daemon")
if verb == "run":
    if is_podman and "--gpus" in words:  # podman takes the value for the name of one CDI device
        sys.exit(f"unresolvable CDI devices nvidia.com/gpu={words[words.index('--gpus') + 1]}")
    (state / words[words.index("--name") + 1]).touch()
elif verb == "inspect":
    print("sha256:5151")
elif verb == "rm":
    (state / words[-1]).unlink(missing_ok=True)
elif verb == "exec":
    # The image: a venv, and none of the caller's variables but those that are passed on.
    variables = {"PATH": f"{state}/image/bin:/usr/bin:/bin", "NVML_SIMULATOR": os.environ["NVML_SIMULATOR"]}
    while words[0].startswith("--"):
        flag, value, *words = words
        if flag == "--workdir":
            os.chdir(value)
        elif flag == "--env":
            name, equals, given = value.partition("=")
            variables[name] = given if equals else os.environ[name]
    if not (state / words[0]).exists():
        sys.exit("No such container")
    os.execvpe(words[1], words[1:], variables)
