"""The `serving` workload: GuideLLM sends synthetic requests to the suite's OpenAI-compatible server."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from nightbench.base.errors import BadInput
from nightbench.formats.readers import read_results
from nightbench.model.run import Status
from nightbench.model.work import as_output
from nightbench.specs.documents import Model
from nightbench.workloads.base import Case, CaseContext, Measurement, Suite, Text, parameters_among
from nightbench.workloads.placeholders import ServerFile, UsersFile, UsersWorkload

_PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
_WAVES, _FEWEST_REQUESTS = 2, 4
_WARM_UP = {"concurrency": 1, "requests": 2, "output_tokens": 2}  # the first load on each start of a server


class ServingFile(UsersFile):
    server: ServerFile


class Load(Model):
    model: Text  # as the server calls it
    tokenizer: Text | None = None  # for making the prompts. By default the model's
    concurrency: PositiveInt = 1
    requests: PositiveInt | None = None
    prompt_tokens: PositiveInt = 64
    output_tokens: PositiveInt = 64
    ignore_eos: bool = True
    api: Literal["chat", "completions"] = "chat"
    seed: NonNegativeInt = 1234

    def spec(self, target: str, occasion: str, report: Path) -> dict[str, object]:
        """Each `occasion` has prompts of its own, so that no server finds them in its cache."""
        requests = self.requests or max(_FEWEST_REQUESTS, _WAVES * self.concurrency)
        # GuideLLM drops what is None. Not every server knows `max_completion_tokens`.
        body = {"max_tokens": self.output_tokens, "max_completion_tokens": None, "ignore_eos": self.ignore_eos or None}
        backend = {"target": target, "model": self.model, "request_format": _PATHS[self.api], "validate_backend": False}
        return {
            "backend": {"kind": "openai_http", **backend, "extras": {"body": body | {"temperature": 0}}},
            "profile": {"kind": "concurrent", "streams": [self.concurrency]},
            "constraints": [{"kind": "max_requests", "count": requests}],
            "tokenizer": {"kind": "huggingface_auto", "model": self.tokenizer or self.model},
            "data": [{"kind": "synthetic_text", **self.model_dump(include={"prompt_tokens", "output_tokens"})}],
            "data_loader": {"kind": "pytorch", "samples": requests},
            "seed": {"kind": "static", "value": zlib.crc32(f"{self.seed} {occasion}".encode(errors="replace"))},
            "outputs": [{"kind": "json", "path": str(report)}],
        }


class ServingWorkload(UsersWorkload):
    """It takes any other parameter too, for the server's line."""

    needs_torch = False
    suite_file = ServingFile
    reserved_parameters = tuple(Load.model_fields)

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        load = parameters_among(Load, params, where)
        if load.requests and load.requests < load.concurrency:
            raise BadInput(f"{where}: {load.requests} 'requests' never reach a 'concurrency' of {load.concurrency}")
        return super().check_params({**params, **load.model_dump(exclude_none=True)}, suite, where)

    def packages(self, case: Case) -> list[str]:
        return ["guidellm>=0.8.1,<0.9"]

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        server, report = context.server, context.out / "guidellm.json"
        assert server and context.load_generator
        load = parameters_among(Load, self.filled(case, context, case.params), case.title)
        if (folder := case.suite.folder / load.tokenizer if load.tokenizer else server.cwd / load.model).is_dir():
            load = load.model_copy(update={"tokenizer": case.on_own_side(folder)})
        loads = {f"{case.title} {server.visits[case.title]}": load}
        if not server.visits:
            loads = {"warm-up": load.model_copy(update=_WARM_UP)} | loads
        for occasion, each in loads.items():
            spec = each.spec(f"http://{server.address.host}:{server.address.port}", occasion, report)
            if (sent := context.load_generator.send(spec, context)).status is not Status.OK:
                return sent
        [[reading]] = (each.readings for each in read_results(report))
        if context.is_repeat:
            report.unlink()  # it holds every prompt and answer
        if reading.error and load.ignore_eos and re.search(r"'4(00|22) ", reading.error):
            reading.error += ". If the server refuses `ignore_eos`, set that parameter to false"
        return Measurement(reading.status, reading.error, reading.metrics, sent.details, output=as_output(reading.work))
