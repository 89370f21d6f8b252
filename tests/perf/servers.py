"""`compare` on the `serving` workload at three levels: a server that is 20% slower, and identical ones.

With LLAMA_SERVER and GGUF (llama.cpp's server, and SmolLM2-135M-Instruct for it) the server is real, and is slowed by
stopping it for a sixth of the time. Else it is the stand-in, with 3% of luck at each start. TRIALS defaults to 20.
"""

import os
import statistics
import time

from perf._comparing import trials
from support.served import SERVER, Served

_THROTTLE = """
    import json, signal, subprocess, sys, time
    slower = json.load(open("server.json"))["token_ms"] / 10 - 1
    server = subprocess.Popen(sys.argv[1:])
    while server.poll() is None:
        began = time.monotonic()
        time.sleep(0.02)
        if slower:
            server.send_signal(signal.SIGSTOP)
            time.sleep(slower * (time.monotonic() - began))
            server.send_signal(signal.SIGCONT)
"""
_SECONDS_FOR_IDENTICAL = 100  # about as long as a slower one takes


def _trial(new_project, slower, budget):
    served = Served(project := new_project())
    load, server = {"prompt_tokens": 16, "output_tokens": 16, "api": "completions"}, SERVER
    if program := os.environ.get("LLAMA_SERVER"):
        project.write("suites/serve.py", _THROTTLE)
        line = [program, "-m", os.environ["GGUF"], "--port", "{port}", "-np", "4", "-c", "2048"]
        server = SERVER | {"run": ["{python}", "serve.py", *line]}
        load["tokenizer"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    served.serving_suite(server=server, **load)
    start = time.monotonic()
    result = served.compare({"token_ms": 10, "luck": 0.03}, {"token_ms": 10 * (1 + slower), "luck": 0.03}, budget)
    starts = len(list(project.results.glob("*/servers/*")))
    return result.code, result.json["verdicts"], time.monotonic() - start, starts


def measure(new_project):
    for _ in range(3):
        _, verdicts, seconds, starts = _trial(new_project, 0.2, 500)
        found = [verdict for verdict in verdicts if verdict["verdict"] == "regressed"]
        levels = len({verdict["case"] for verdict in found})
        text = f"20% slower: found at {levels} of 3 levels, in {len(found)} of 12 figures, after {starts} starts"
        yield f"{text} and {seconds:.0f} s; target all levels within 180 s", levels == 3 and seconds <= 180
    found = [_trial(new_project, 0, _SECONDS_FOR_IDENTICAL) for _ in range(trials(20))]
    alarms = sum(
        bool(code) or any(v["verdict"] not in ("same", "inconclusive") for v in own) for code, own, *_ in found
    )
    starts = statistics.median(starts for *_, starts in found)
    yield (
        f"identical: {alarms} of {len(found)} differ, after a median of {starts:g} starts; target 5%",
        alarms <= len(found) / 20,
    )
