"""A destination's URL: which store, which format, and its options. The default format is the run as it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from nightbench.base.errors import BadInput, UploadFailure, failing_as, suggest
from nightbench.base.files import PARTIAL_SUFFIX
from nightbench.formats.writers import action, llm_perf, torchbench_csv, v3
from nightbench.formats.writers.base import Job, Options
from nightbench.history.pruning import without_telemetry
from nightbench.history.store import RECORD, read_run
from nightbench.model.run import Status, without_repeats
from nightbench.specs.documents import validate
from nightbench.stores import open_store
from nightbench.stores.base import Item, Store, json_bytes, safe_key

_SMALL_BYTES, _RECORD_BYTES = 100_000, 1_000_000

_WRITE_FILES = ("torchbench", "torchbench-dynamo", "command")


def _native_items(job: Job) -> list[Item]:
    """The whole run, logs included. run.json goes last, so that half an upload never looks like a run."""
    paths = (path for path in job.folder.rglob("*") if path.is_file() and not path.is_symlink())
    names = [path.relative_to(job.folder) for path in paths if not path.match(f".*{PARTIAL_SUFFIX}")]
    names.sort(key=lambda name: (name == Path(RECORD), name))
    if job.store.never_forgets:
        names = [name for name in names if _is_read_again(name, job.folder)]
    run = job.run.id.replace("/", "_")
    # In a file's name, a backslash is no separator.
    found = [Item(safe_key(run, str(name).replace("\\", "%5C")), job.folder / name) for name in names]
    if job.store.never_forgets and found[-1].size > _RECORD_BYTES:
        found[-1] = Item(found[-1].key, json_bytes(without_telemetry(read_run(job.folder))))
    return found


def _is_read_again(name: Path, folder: Path) -> bool:
    """A git branch keeps every byte for ever, so it takes only these files."""
    if str(name) in (RECORD, "lock"):
        return True
    is_wanted = name.name.startswith("evidence") or name.suffix == ".csv"
    is_hidden = any(part.startswith(".") for part in name.parts)
    return is_wanted and not is_hidden and (folder / name).stat().st_size <= _SMALL_BYTES


class Format(NamedTuple):
    items: Callable[[Job], list[Item]]
    needs: str  # completes "the run has no ..."
    workloads: tuple[str, ...] = ()  # the only ones that it takes


FORMATS = {
    "native": Format(_native_items, "files"),
    "v3": Format(v3.items, "finished case with a number"),
    "torchbench-csv": Format(torchbench_csv.items, "finished case that wrote a file named {match}", _WRITE_FILES),
    "llm-perf": Format(llm_perf.items, "finished llm-perf case", ("llm-perf",)),
    "github-action-benchmark": Format(action.items, "finished case with a metric whose better direction is known"),
}


@dataclass(frozen=True)
class Destination:
    store: Store
    options: Options = field(default_factory=Options)

    @classmethod
    def parse(cls, url: str, flags: Mapping[str, object]) -> Self:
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
        where = f"the destination {place}"
        options = validate(Options, given, where, "option")
        if options.format not in FORMATS:
            raise BadInput(f"{where}: unknown format '{options.format}'. {suggest(options.format, FORMATS)}")
        return cls(open_store(place), options)

    def __str__(self) -> str:
        given = self.options.model_dump(exclude_defaults=True)
        fragment = "&".join(f"{key}={quote(str(value), safe='/*')}" for key, value in given.items())
        return f"{self.store}#{fragment}" if fragment else str(self.store)

    def check(self, repo: str, may_write: bool) -> None:
        """Fail now rather than after the benchmark."""
        root = v3.root(self.options.repo or repo, self.store) if self.options.format == "v3" else ""
        self.store.check(root, may_write)

    def check_workloads(self, workloads: set[str]) -> None:
        if (taken := FORMATS[self.options.format].workloads) and workloads.isdisjoint(taken):
            raise BadInput(f"the format {self.options.format} takes {' or '.join(taken)} cases, and there are none")

    def items(self, folder: Path) -> list[Item]:
        run, chosen = read_run(folder), FORMATS[self.options.format]
        run.cases = cases = without_repeats(run.cases)
        with failing_as(UploadFailure, f"read the run {folder}"):
            items = chosen.items(Job(run, folder, self.options, self.store))
        was_sent_earlier = any(case.finished_in for case in cases) and {c.status for c in cases} == {Status.SKIPPED}
        if not items and not was_sent_earlier:
            reason = chosen.needs.format(match=self.options.match)
            raise UploadFailure(f"nothing to upload to {self}: the run {run.id} has no {reason}")
        return items
