"""The `download` task."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.tasks.options import Value
from nightbench.tasks.shared import Offline

if TYPE_CHECKING:
    from nightbench.checkpoints.source import Source
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Download(Offline):
    """Fetch a model's weights and tokenizer.

    Example: download --model owner/name
    """

    model: Value = Value("A Hub id or a folder (default: HuggingFaceTB/SmolLM2-135M-Instruct).")
    revision: Value = Value("A branch, tag or commit on the Hub.")

    def source(self, settings: Settings) -> Source:
        from nightbench.checkpoints.ref import DEFAULT_MODEL, ModelRef
        from nightbench.checkpoints.source import locate

        return locate(ModelRef.parse(self.model or DEFAULT_MODEL, self.revision, Path.cwd()), settings, may_update=True)


def described(source: Source) -> dict[str, str | None]:
    return {"model": source.ref.model, "revision": source.commit, "folder": str(source.folder)}


def download(options: Download, call: Call) -> object:
    from nightbench.checkpoints.source import describe_fetch, fetch

    source, console = options.source(call.runtime.settings), call.runtime.console
    if options.plan:
        return call.show_plan({"download": [describe_fetch(source)]})
    console.step(f"Checkpoint {source.ref.model}")
    fetch(source, call.runtime)
    console.line(f"The model is in {source.folder}")
    return described(source)
