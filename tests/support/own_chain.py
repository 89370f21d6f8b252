"""A user's program with a started server and a deferred command. Its arguments are `bench`'s keywords, as JSON."""

import json
import sys

import nightbench

# It leaves a daemon behind that is deaf to TERM.
SERVER = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("serving", "w").write(str(os.getpid()))
    time.sleep(300)
"""

try:
    with nightbench.chain() as night:
        keywords = json.loads(sys.argv[1])
        night.tune_gpu(**{name: keywords.pop(name) for name in ("gpus", "clock", "app_clocks", "power_limit")})
        night.defer(["rm", "-f", "borrowed"])
        night.run(["touch", "borrowed"])
        night.start([sys.executable, "-c", SERVER])
        copy = keywords.pop("upload")
        night.upload(run=night.bench(**keywords)["id"], to=copy)
except nightbench.Failure as failure:
    sys.exit(failure.exit_code)
