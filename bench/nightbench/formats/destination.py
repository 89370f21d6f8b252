"""A destination's URL: which store, which format, and its options."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from nightbench.base.errors import BadInput, UploadFailure, failing_as, suggest
from nightbench.formats.writers import FORMATS
from nightbench.formats.writers.base import Format, Job, Options
from nightbench.history.store import read_run
from nightbench.model.run import CaseRecord, Status, without_repeats
from nightbench.specs.documents import validate
from nightbench.stores import open_store
from nightbench.stores.base import Store
from nightbench.stores.items import Item


@dataclass(frozen=True)
class Destination:
    store: Store
    options: Options

    @classmethod
    def parse(cls, url: str, flags: Mapping[str, Any]) -> Self:
        """An option in the URL wins over the flag of its name, which holds for every destination."""
        place, mark, fragment = url.rpartition("#")
        if not mark or "/" in fragment.partition("=")[0]:
            place, fragment = url, ""
        given = {name: flags[name] for name in Options.model_fields if flags.get(name)}
        for pair in filter(None, fragment.split("&")):
            key, equals, value = pair.partition("=")
            if not (equals and value):
                raise BadInput(f"{url}: options are written as #format=v3&name=VALUE, not {pair!r}")
            given[key.replace("-", "_")] = unquote(value)
        options = validate(Options, given, f"the destination {place}", "option")
        if options.format not in FORMATS:
            raise BadInput(
                f"the destination {place}: unknown format '{options.format}'. {suggest(options.format, FORMATS)}"
            )
        return cls(open_store(place), options)

    def __str__(self) -> str:
        given = self.options.model_dump(exclude_defaults=True)
        fragment = "&".join(f"{key}={quote(str(value), safe='/*')}" for key, value in given.items())
        return f"{self.store}#{fragment}" if fragment else str(self.store)

    @property
    def format(self) -> Format:
        return FORMATS[self.options.format]

    def check(self, repo: str, may_write: bool) -> None:
        """Fail now rather than after the benchmark."""
        self.store.check(self.format.root(self.options.repo or repo, self.store), may_write)

    def check_workloads(self, workloads: set[str]) -> None:
        if self.format.workloads and workloads.isdisjoint(self.format.workloads):
            raise BadInput(
                f"the format {self.options.format} takes {' or '.join(self.format.workloads)} cases, and there are none"
            )

    def items(self, folder: Path) -> list[Item]:
        run = read_run(folder)
        run.cases = without_repeats(run.cases)
        with failing_as(UploadFailure, f"read the run {folder}"):
            items = self.format.items(Job(run, folder, self.options, self.store))
        if not items and not _all_finished_earlier(run.cases):
            reason = self.format.needs.format(match=self.options.match)
            raise UploadFailure(f"nothing to upload to {self}: the run {run.id} has no {reason}")
        return items


def _all_finished_earlier(cases: list[CaseRecord]) -> bool:
    return any(case.finished_in is not None for case in cases) and all(case.status is Status.SKIPPED for case in cases)
