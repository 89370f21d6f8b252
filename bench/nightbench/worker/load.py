"""Job: loads servers with GuideLLM, once for each turn. Its imports take seconds, so it lives on between them."""

from __future__ import annotations

import asyncio
import functools
import importlib
import json
import multiprocessing
import os
from pathlib import Path
from typing import Any

from .protocol import Problem, wait_for_turn

_MOST_TRIES = 4


def run(order: str, processes: int) -> dict[str, object]:
    """`order` is the file in which the host leaves the next load, as GuideLLM's `spec`."""
    settings = {
        "MP_CONTEXT_TYPE": "forkserver",  # else each load would import it again, in each of its processes
        "MAX_WORKER_PROCESSES": str(processes),
        "MP_POLL_INTERVAL": "0.05",
        "SCHEDULER_START_DELAY_NON_DISTRIBUTED": "0.1",
    }
    for name, value in settings.items():
        os.environ.setdefault(f"GUIDELLM__{name}", value)
    multiprocessing.set_forkserver_preload(["guidellm.scheduler", "guidellm.backends"])
    # Its sockets must go with our scratch folder, whose full path may be too long for one.
    multiprocessing.current_process()._config["tempdir"] = "."  # type: ignore[attr-defined]
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizers = importlib.import_module("transformers").AutoTokenizer
    tokenizers.from_pretrained = functools.cache(tokenizers.from_pretrained)  # else each load would ask the hub
    _wait_for_last_answers(importlib.import_module("guidellm.utils.messaging").InterProcessMessaging)
    timed: list[list[float]] = []
    while wait_for_turn(timed=timed):
        result = _send(json.loads(Path(order).read_bytes()))
        timed = [[result.start_time, result.end_time]]
    return {}


def _wait_for_last_answers(messaging: Any) -> None:
    """GuideLLM 0.8 signals its end just before it queues the last answer. A wait that ends in between loses that."""
    get = messaging.get

    async def get_with_grace(self: Any, timeout: float | None = None) -> Any:
        try:
            return await get(self, timeout)
        except asyncio.TimeoutError:
            if self.worker_index is None and self.shutdown_event.is_set():
                return await get(self, timeout)
            raise

    messaging.get = get_with_grace


def _send(spec: dict[str, Any]) -> Any:
    """A request whose figures are lost all the same would read as less throughput."""
    benchmark, schemas = map(importlib.import_module, ("guidellm.benchmark", "guidellm.schemas.benchmark"))
    for _ in range(_MOST_TRIES):
        scenario = schemas.BenchmarkScenario.create(scenario=None, spec=spec)
        [result] = asyncio.run(benchmark.benchmark_generative_text(scenario, progress=False))[0].benchmarks
        if result.metrics.request_totals.total == spec["constraints"][0]["count"]:
            return result
        print("nightbench: GuideLLM has lost a request's figures, so the load is sent again")
        spec["seed"]["value"] += 1  # the server has these prompts in its cache
    raise Problem(f"GuideLLM lost a request's figures in each of {_MOST_TRIES} tries")
