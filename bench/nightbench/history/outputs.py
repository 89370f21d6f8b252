"""Reads the fingerprints of outputs from stored runs. They are too large for the index."""

from contextlib import suppress

from nightbench.base.errors import BadInput, UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records
from nightbench.history.store import read_run
from nightbench.model.run import Output
from nightbench.model.series import RunInfo


class StoredOutputs:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._read, self._outputs = runtime, set[str](), dict[str, Output]()

    def __call__(self, run: RunInfo, digest: str) -> Output | None:
        if digest not in self._outputs and run.id not in self._read:
            self._read.add(run.id)
            with suppress(BadInput, UploadFailure):
                fetch_records([folder := self._runtime.settings.results / run.folder], self._runtime)
                self._outputs |= {case.output.digest: case.output for case in read_run(folder).cases if case.output}
        return self._outputs.get(digest)
