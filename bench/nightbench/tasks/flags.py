"""Each task's summary and flags, after those that several tasks share.

Listing the tasks imports this module, so it imports the floors below only inside its methods.
"""

from __future__ import annotations

import dataclasses
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, suggest
from nightbench.tasks.options import Commas, Count, Options, Repeated, Switch, SwitchOrId, Value

if TYPE_CHECKING:
    from nightbench.investigate.checking import Check as CheckResult
    from nightbench.measure.request import Request
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call

_CHOOSE_SIDES = ("base", "head", "env", "python", "suite", "set", "only")
# No `m` and no bare number: whoever meant months or days would lose every log.
_SECONDS = {"s": 1, "h": 3600, "d": 86400, "w": 7 * 86400}
_KINDS = ("env", "suite", "run")


class Results(Options):
    results: Value = Value("The folder, s3:// URL or git:BRANCH that holds the runs (default: benchmark-results).")


class Gpus(Options):
    gpus: Commas = Commas("GPUs by nvidia-smi's index or by UUID, with commas between, or `all`.")


class Clocks(Options):
    clock: Value = Value("Lock the SM clock at this many MHz (default: one that the card can sustain).")
    app_clocks: Commas = Commas("Set the application clocks, as MEM,SM in MHz.")
    power_limit: Value = Value("Set the power limit, in watts.")


class Tuning(Gpus, Clocks):
    gpu_wait: Value = Value("How long to wait for a GPU or pinned cores that another run holds (default: 1h).")


class Device(Options):
    device: Value = Value("auto, cpu, cuda or cuda:N (default: auto).")
    tune: Value = Value("auto, require or off (default: auto).")


class Installer(Options):
    installer: Value = Value("uv or pip (default: uv).")


class Offline(Options):
    offline: Switch = Switch("Use only what is already downloaded and built.")


class Date(Options):
    date: Value = Value("The nightly of this day, such as 2026-12-01 or `yesterday`.")


class Uploads(Options):
    upload: Repeated = Repeated("A destination for the run, as `upload --to` takes it.")


class Budget(Options):
    budget: Value = Value("How long to go on measuring pairs (default: 30m).")


class MinChange(Options):
    min_change: Value = Value("The smallest change that matters (default: 2%).")


class Metrics(Options):
    metric: Repeated = Repeated("Judge only the metrics that match this glob.")


class FailOn(Options):
    fail_on: Commas = Commas("The verdicts that exit 9, or `none` (default: changed,regressed,failed,missing).")


class Format(Options):
    format: Value = Value("text, or markdown that fits a GitHub comment and is then alone on stdout (default: text).")

    @property
    def needs_stdout(self) -> bool:
        return self.json or self.format == "markdown"

    def check(self, settings: Settings) -> None:
        if self.format not in (None, "text", "markdown"):
            raise BadInput(f"--format takes text or markdown, not {self.format!r}")
        if self.format == "markdown" and self.json:
            raise BadInput("give --json or --format markdown, not both: each needs stdout for itself")


class Sources(Options):
    source: Repeated = Repeated("PACKAGE=REPOSITORY: where a package's history is. torch's and Triton's are known.")


class Suites(Options):
    suite: Repeated = Repeated("A suite's name or file (default: the spec's).")
    set: Repeated = Repeated("KEY=VALUE: replace a parameter, or a matrix axis: 'size=[1,2]'.")


class Measuring(Suites, Device, Installer, Tuning, Budget, Results):
    env: Value = Value(
        "The env spec for date:, git: and PACKAGE: sides. Alone, the two sides of its swap are compared."
    )
    python: Value = Value("Use this interpreter as it is, instead of building an environment.")
    only: Repeated = Repeated("Run only the cases that match this glob.")

    def request(self) -> Request:
        from nightbench.measure.request import Request

        return Request(self.env, self.python, self.suite, self.set, self.only)


class Envs(Suites):
    env: Repeated = Repeated("An env spec, a glob, or a session such as `nightly` (default: the project's).")


class Cells(Envs):
    shards: Count = Count("Split each suite into this many cells.")


class Bench(Date, Offline, Measuring, Uploads, FailOn):
    """Build, download, convert, tune, measure, upload and clean up.

    Example: bench --env pinned --suite llama
    """

    makes_runs = True

    env: Value = Value("The env spec to build: a name, a file or a run's lock (default: pinned).")
    resume: Value = Value("Finish the cases that this run left: its id, its folder, or `latest`.")
    skip_finished: Switch = Switch("Skip cases that a stored run finished with the same packages and hardware.")
    shard: Value = Value("I/N: run the I-th of N parts of the cases.")
    machine: Value = Value("The machine's name in a matrix, for `merge`.")
    job_id: Value = Value("v3: the CI job's number (default: one derived from the run).")

    def request(self) -> Request:
        return dataclasses.replace(
            super().request(), date=self.date, skip_finished=self.skip_finished, shard=self.shard, machine=self.machine
        )

    def check_files(self, settings: Settings) -> None:
        from nightbench.formats.destination import Destination
        from nightbench.measure.plan import load_request

        for url in settings.upload:
            Destination.parse(url, self.given())
        if not self.resume:
            load_request(self.request(), settings.root)


class Bisect(Measuring, Sources, Metrics, MinChange):
    """Find the first bad nightly or commit, and the package, files and commit inside it to blame.

    Example: bisect --env nightly-cpu --good 2026-12-01 --bad yesterday
    """

    good: Value = Value("A day, git:REF, PACKAGE:REF, run, env spec or interpreter that was fine.")
    bad: Value = Value("A later one of the same kind that is not.")

    def check(self, settings: Settings) -> None:
        if not (self.good and self.bad):
            raise BadInput("bisect needs --good and --bad: two days, or two git:REF, or two runs")


class History(MinChange, Results):
    last: Count = Count("How many of each series' newest runs to judge (default: 1).")
    where: Repeated = Repeated("KEY=GLOB: only these series, by env, suite, case, metric, gpu, branch and more.")
    csv: Value = Value("Judge this file instead: columns series, run, value, better.")
    max_age: Value = Value("A series with no run this recent, such as 2d, is overdue (default: only a warning).")

    def judge(self, call: Call, whole: bool = False) -> CheckResult:
        from nightbench.investigate.checking import Question, check_history
        from nightbench.model.metrics import with_relatives

        table = Path(self.csv).expanduser() if self.csv else None
        where = [*self.where, *(f"metric={glob}" for glob in with_relatives(call.runtime.settings.judged_metrics))]
        return check_history(Question(self.last or 1, where, table, call.chain.measured, whole), call.runtime)


class Check(History, Metrics, Budget, FailOn, Format):
    """Judge the newest runs against their history.

    Example: check --last 3
    """

    confirm: Switch = Switch("Rebuild the earlier environment, and measure the suspects in pairs.")
    accept: SwitchOrId = SwitchOrId("Acknowledge this incident, or all that is reported, so that it alerts no more.")

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self.csv and (self.confirm or self.accept):
            raise BadInput("--confirm and --accept need stored runs, and a CSV has none")


class Cleanup(Options):
    """Undo whatever the journal still holds.

    Example: cleanup --plan
    """


def is_trace(word: str | None) -> bool:
    if not word or word.startswith("git:") or Path(word).name == "run.json":
        return False
    return word.lower().endswith((".json", ".gz"))


class TwoSides(Measuring, Sources, Metrics, MinChange):
    base: Value = Value("A run, an env spec, an interpreter, date:DAY, git:REF or PACKAGE:REF.")
    head: Value = Value("The same for the new side (default: --env or --python, on the working tree).")

    def check(self, settings: Settings) -> None:
        if not self.base and (self.head or not self.env):
            task = type(self).__name__.lower()
            raise BadInput(f"{task} needs --base, or else --env alone with a spec that has a [swap]")

    def check_files(self, settings: Settings) -> None:
        from nightbench.workloads.suite import load_cases

        if self.suite and not self.head:  # another side may bring suites that the working tree lacks
            load_cases(self.suite, self.set, (), settings.root, None)


class Compare(TwoSides, FailOn, Format):
    """Say whether one side is slower than another.

    Example: compare --base git:main --suite llama
    """

    resume: Value = Value("Add pairs to the comparison that this run is a side of.")
    notify: Repeated = Repeated("`github` keeps one comment on the pull request. An Apprise URL gets only bad news.")

    def check(self, settings: Settings) -> None:
        from nightbench.notify import open_target

        Format.check(self, settings)
        if "GitHub" in [open_target(word).name for word in self.notify]:
            from nightbench.notify.github import pull_request_number

            pull_request_number()
        if trace := next(filter(is_trace, (self.base, self.head)), None):
            raise BadInput(f"{trace} is no side of `compare`. Two traces of the profiler are compared by `explain`")
        if not self.resume:
            super().check(settings)
        elif given := [name for name in _CHOOSE_SIDES if name in self.given()]:
            raise BadInput(f"--resume measures the same sides and cases again, so it takes no --{given[0]}")


class Download(Offline):
    """Fetch a model's weights and tokenizer.

    Example: download --model owner/name
    """

    model: Value = Value("A Hub id or a folder (default: HuggingFaceTB/SmolLM2-135M-Instruct).")
    revision: Value = Value("A branch, tag or commit on the Hub.")


class Convert(Download):
    """Write a model as gpt-fast's model.pth.

    Example: convert --model owner/name
    """

    out: Value = Value("The file to write (default: model.pth beside the weights).")
    env: Value = Value("The env spec whose torch reads .bin weights (default: pinned).")
    python: Value = Value("An interpreter with torch, to read .bin weights.")


class Doctor(Envs, Device, Gpus, Uploads, Results):
    """Say what would go wrong on this machine.

    Example: doctor --env nightly --offline
    """

    changes_nothing = True

    python: Value = Value("Examine this interpreter, instead of the env specs.")
    offline: Switch = Switch("Ask no index, Hub or destination.")


class Exclude(Results):
    """Keep a run out of every baseline.

    Example: exclude --run latest --why "the fan had failed"
    """

    run: Value = Value("The run's id, its folder, or `latest`.")
    why: Value = Value("The reason, which `runs` shows.")
    undo: Switch = Switch("Bring the run back.")

    def check(self, settings: Settings) -> None:
        if not self.run:
            raise BadInput("exclude needs --run: a run's id, its folder, or `latest`")
        if not self.undo and not (self.why or "").strip():
            raise BadInput("exclude needs --why, so that others can tell why the run does not count")


class Explain(TwoSides):
    """Say why one side is slower than another, holds more memory, or computes something else.

    Both sides may also be traces of torch's profiler, as .json or .json.gz.

    Example: explain --base date:2026-12-01 --head date:yesterday --env nightly-cpu --suite micro
    """

    out: Value = Value("A folder for a report to file upstream, with locks, traces and a script.")
    fail_on: Commas = Commas("The verdicts that exit 9 (default: none).")

    @property
    def folder(self) -> Path | None:
        return Path(self.out).expanduser().absolute() if self.out else None

    def check(self, settings: Settings) -> None:
        from nightbench.base.files import nearest_existing

        super().check(settings)
        if self.folder and not (existing := nearest_existing(self.folder)).is_dir():
            raise BadInput(f"--out takes a folder, and {existing} is a file")
        if is_trace(self.base) != is_trace(self.head):
            raise BadInput("a trace is compared only with another trace: give one to --base and one to --head")
        unused = [name for name in _CHOOSE_SIDES if name in self.given() and name not in ("base", "head")]
        if self.metric not in ((), ("time",)):
            unused.append("metric")
        if is_trace(self.base) and unused:
            raise BadInput(
                f"--{unused[0]} has no meaning for two traces: nothing is measured, and they show only times"
            )


class Ingest(Results):
    """Turn another tool's output into a run.

    Example: ingest --path results.json
    """

    makes_runs = True

    path: Repeated = Repeated("A result file, or a folder of them.")
    suite: Value = Value("The suite's name in the run (default: the file's own, or its format's).")
    better: Repeated = Repeated("higher or lower, for metrics whose direction is not plain; or GLOB=higher.")
    key: Repeated = Repeated("A column of a plain table that names the case; or file, or none.")

    def check(self, settings: Settings) -> None:
        from nightbench.formats.ingest import set_directions

        if not self.path:
            raise BadInput("ingest needs a file: --path FILE")
        set_directions([], self.better)


class Init(Options):
    """Set up this repository. Nothing is overwritten.

    Example: init --plan
    """

    workflow: Value = Value("Write only this example workflow, and what it needs. An unknown name lists them.")


class Machines(Cells):
    machine: Repeated = Repeated("A machine of the settings, or a runner's label.")


class Matrix(Machines):
    """List the cells, as strategy.matrix takes them.

    Example: matrix --env nightly --json
    """

    changes_nothing = True
    json_indent = None  # on one line, as $GITHUB_OUTPUT wants it


class Merge(Machines, Results):
    """Join the cells' results, and name any that is missing.

    Example: merge --path artifacts
    """

    makes_runs = True

    path: Repeated = Repeated("A folder with runs at any depth.")
    matrix: Value = Value("The cells to expect: the output of `matrix --json`, or its file. Or give matrix's flags.")

    def check(self, settings: Settings) -> None:
        if not self.path:
            raise BadInput("merge needs the folder that holds the cells' results: --path FOLDER")


class Prune(Results):
    """Remove the logs, traces and telemetry of old runs. Numbers stay.

    Example: prune --older-than 180d
    """

    older_than: Value = Value("Prune the runs that started longer ago than this, such as 180d or 26w.")

    @property
    def before(self) -> datetime:
        found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([shdw])", (self.older_than or "").strip().lower())
        if not found:
            given = f", not {self.older_than!r}" if self.older_than else ""
            raise BadInput(f"prune needs --older-than with an age in hours, days or weeks, such as 180d{given}")
        return datetime.fromtimestamp(max(0, time.time() - float(found[1]) * _SECONDS[found[2]]), UTC)

    def check(self, settings: Settings) -> None:
        assert self.before


class Report(History):
    """Write the history as one HTML page, or Markdown.

    Example: report --out report.html
    """

    out: Value = Value("The file to write (default: report.html in the current folder).")
    format: Value = Value("html or markdown (default: by the file's name). Markdown with no --out is printed.")

    @property
    def kind(self) -> str:
        by_name = "markdown" if (self.out or "").lower().endswith((".md", ".markdown")) else "html"
        return "markdown" if self.format == "md" else self.format or by_name

    def check(self, settings: Settings) -> None:
        if self.kind not in ("html", "markdown"):
            raise BadInput(f"unknown format '{self.kind}'. {suggest(self.kind, ('html', 'markdown'))}")


class ResetGpu(Gpus):
    """Undo tune-gpu.

    Example: reset-gpu --gpus 0
    """


class Runs(Results):
    """List the stored runs, show one, or write their values as a table.

    Example: runs --where env=nightly --out values.csv
    """

    where: Repeated = Repeated("KEY=GLOB: only these, by env, status, branch, gpu, suite, case, metric and more.")
    run: Value = Value("Show this run: its id, its folder, or `latest`.")
    out: Value = Value("Write every value to this CSV file, one in each row.")

    def check(self, settings: Settings) -> None:
        from nightbench.judge.where import Where

        Where(self.where)
        if self.out and Path(self.out).suffix.lower() not in (".csv", ""):
            raise BadInput(f"runs writes a CSV table, so --out takes FILE.csv, not {self.out}")
        if self.run and self.where and not self.out:
            raise BadInput("--run shows a whole run. With it, --where only chooses the values for --out")


class Schema(Options):
    """Print a JSON Schema, for editors and tools.

    Example: schema --kind suite
    """

    changes_nothing = True

    kind: Value = Value("env, suite or run.")

    def check(self, settings: Settings) -> None:
        if self.kind not in _KINDS:
            raise BadInput(f"schema needs --kind. {suggest(self.kind or '', _KINDS)}")


class Selftest(Device, Installer, Tuning, Results):
    """Prove that the timers, the flags and the shipped workloads work on this machine.

    Example: selftest --env pinned --tune require
    """

    env: Value = Value("The env spec to check (default: pinned).")
    python: Value = Value("Check this interpreter as it is, instead of building an environment.")
    tune: Value = Value("`require` also locks the clock, checks it under load, and restores it (default: off).")

    def check(self, settings: Settings) -> None:
        if self.env and self.python:
            raise BadInput("give --env, which builds an environment, or --python, which uses one as it is; not both")
        if (self.clock or self.app_clocks or self.power_limit) and self.tune != "require":
            raise BadInput("selftest sets a clock or a power limit only with `--tune require`. Add that")


class Submit(Date, Cells, Device, Installer, Clocks, Uploads, Results):
    """Run the cells on Slurm, wait, and merge.

    Example: submit --env nightly --slurm partition=gpu
    """

    makes_runs = True

    cell: Repeated = Repeated("Submit only the cells that match this glob.")
    resume: Value = Value("Submit again the cells of this submission (or `latest`) that are not ok.")
    gpus_per_cell: Value = Value("GPUs for each cell (default: 1).")
    time: Value = Value("The time limit of each cell (default: 4h).")
    slurm: Repeated = Repeated("KEY=VALUE for sbatch, such as partition=gpu, cpus-per-task=8 or mem=64G.")
    executor: Value = Value("slurm (the default), or local to run all cells here at once.")

    def check(self, settings: Settings) -> None:
        if self.resume and (others := [name for name in ("env", "suite", "set", "shards") if name in self.given()]):
            advice = f"so --{others[0]} has no place. Choose with --cell"
            raise BadInput(f"--resume takes its cells from the submission, {advice}")


class Triage(History, Sources, FailOn, Format):
    """Check the history, measure where it is blind, then confirm, bisect and explain each incident, and tell people.

    Example: triage --budget 2h --notify github
    """

    notify: Repeated = Repeated("`github`, or a URL that Apprise takes. Write a secret one as '${VARIABLE}'.")
    budget: Value = Value("How long to go on measuring, for all incidents together (default: 30m).")

    def check(self, settings: Settings) -> None:
        from nightbench.notify import open_target

        super().check(settings)
        if self.csv:
            raise BadInput("triage needs stored runs, and a CSV has none. `check --csv` judges one")
        for word in settings.notify:
            open_target(word)


class TuneGpu(Tuning):
    """Lock GPU clocks: until the chain ends if other tasks follow, else until reset-gpu or cleanup.

    Example: tune-gpu --gpus 0 --clock 1275
    """


class Upload(Results):
    """Send a stored run to a destination.

    Example: upload --run latest --to /mnt/runs
    """

    run: Value = Value("The run's id, its folder, or `latest` (the default).")
    to: Repeated = Repeated(
        "A folder, s3://BUCKET/PREFIX, git:BRANCH or hf://datasets/OWNER/NAME; #KEY=VALUE gives options."
    )
    lacking: Switch = Switch("Send the history of --results the runs that it has lost, from this machine's mirror.")
    format: Value = Value("native (the default), v3, torchbench-csv, llm-perf or github-action-benchmark.")
    match: Value = Value("torchbench-csv: the glob of the files to send (default: *.csv).")
    name: Value = Value("The benchmark's name at the destination.")
    repo: Value = Value("owner/name (default: the run's).")
    branch: Value = Value("The branch (default: the run's).")
    sha: Value = Value("The commit (default: the run's).")
    workflow_id: Value = Value("The CI run's number (default: $GITHUB_RUN_ID, as the run recorded it).")
    run_attempt: Value = Value("The CI run's attempt (default: $GITHUB_RUN_ATTEMPT, as the run recorded it).")
    job_id: Value = Value("v3: the CI job's number (default: one derived from the run).")

    def check(self, settings: Settings) -> None:
        from nightbench.formats.destination import Destination

        if self.lacking and (self.to or self.run or not settings.remote_results):
            raise BadInput("--lacking takes no --run or --to: give the bucket or the branch as --results")
        if not (urls := self.to or settings.upload) and not self.lacking:
            raise BadInput("upload needs a destination: --to FOLDER, s3://BUCKET/PREFIX, git:BRANCH or hf://...")
        for url in urls:
            Destination.parse(url, self.given())
