"""Flags that several tasks take."""

from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput
from nightbench.tasks.options import Commas, Count, Options, Repeated, Switch, Value

if TYPE_CHECKING:
    from nightbench.measure.request import Request
    from nightbench.specs.settings import Settings


class Results(Options):
    results: Value = Value("The folder, s3:// URL or git:BRANCH that holds the runs (default: benchmark-results).")


class Gpus(Options):
    gpus: Commas = Commas("GPUs by nvidia-smi's index or by UUID, with commas between, or `all`.")


class Clocks(Options):
    clock: Value = Value("Lock the SM clock at this many MHz (default: one that the card can sustain).")
    app_clocks: Commas = Commas("Set the application clocks, as MEM,SM in MHz.")
    power_limit: Value = Value("Set the power limit, in watts.")


class Tuning(Gpus, Clocks):
    gpu_wait: Value = Value("How long to wait for a GPU that another run holds (default: 1h).")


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
    fail_on: Commas = Commas("The verdicts that exit 9, or `none` (default: regressed,failed,missing).")


class Format(Options):
    format: Value = Value("text, or markdown that fits a GitHub comment and is then alone on stdout (default: text).")

    @property
    def needs_stdout(self) -> bool:
        return self.json or self.format == "markdown"

    def check(self, settings: "Settings") -> None:
        if self.format not in (None, "text", "markdown"):
            raise BadInput(f"--format takes text or markdown, not {self.format!r}")
        if self.format == "markdown" and self.json:
            raise BadInput("give --json or --format markdown, not both: each needs stdout for itself")


class Suites(Options):
    suite: Repeated = Repeated("A suite's name or file (default: the spec's).")
    set: Repeated = Repeated("KEY=VALUE: replace a parameter, or a matrix axis: 'size=[1,2]'.")


class Measuring(Suites, Device, Installer, Tuning, Budget, Results):
    env: Value = Value("The env spec for date: and git: sides. Alone, the two sides of its swap are compared.")
    python: Value = Value("Use this interpreter as it is, instead of building an environment.")
    only: Repeated = Repeated("Run only the cases that match this glob.")

    def request(self) -> "Request":
        from nightbench.measure.request import Request

        return Request(self.env, self.python, self.suite, self.set, self.only)


class Envs(Suites):
    env: Repeated = Repeated("An env spec, a glob, or a session such as `nightly` (default: the project's).")


class Cells(Envs):
    shards: Count = Count("Split each suite into this many cells.")
