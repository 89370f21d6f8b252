"""The tasks and their flags."""

from invoke.collection import Collection

from nightbench.cli.task import COMMON_FLAGS, Flag, make_task

_RESULTS = Flag("results", "The folder or s3:// URL that holds the runs (default: benchmark-results).")
_GPUS = Flag("gpus", "GPUs by nvidia-smi's index or by UUID, with commas between, or `all`.")
_TUNING = (
    _GPUS,
    Flag("clock", "Lock the SM clock at this many MHz (default: one that the card can sustain)."),
    Flag("app_clocks", "Set the application clocks, as MEM,SM in MHz."),
    Flag("power_limit", "Set the power limit, in watts."),
    Flag("gpu_wait", "How long to wait for a GPU that another run holds (default: 1h)."),
)
_OFFLINE = Flag("offline", "Use only what is already downloaded and built.", "switch")
_MODEL = (
    Flag("model", "A Hub id or a folder (default: HuggingFaceTB/SmolLM2-135M-Instruct)."),
    Flag("revision", "A branch, tag or commit on the Hub."),
    _OFFLINE,
)
_SUITE = Flag("suite", "A suite's name or file. Repeats. (default: the spec's)", "list")
_SET = Flag("set", "KEY=VALUE: replace a parameter, or a matrix axis: 'size=[1,2]'. Repeats.", "list")
_JOB_ID = Flag("job_id", "v3: the CI job's number (default: one derived from the run).")
_BUDGET = Flag("budget", "How long to go on measuring pairs (default: 30m).")
_MIN_CHANGE = Flag("min_change", "The smallest change that matters (default: 2%).")
_FAIL_ON = Flag("fail_on", "The verdicts that exit 9, or `none` (default: regressed,failed,missing).")
_BENCH = (
    Flag("env", "The env spec to build: a name, a file or a run's lock (default: pinned)."),
    Flag("python", "Use this interpreter as it is, instead of building an environment."),
    _SUITE,
    _SET,
    Flag("only", "Run only the cases that match this glob. Repeats.", "list"),
    Flag("device", "auto, cpu, cuda or cuda:N (default: auto)."),
    Flag("date", "The nightly of this day, such as 2026-12-01 or `yesterday`."),
    Flag("installer", "uv or pip (default: uv)."),
    _OFFLINE,
    Flag("tune", "auto, require or off (default: auto)."),
    *_TUNING,
    _RESULTS,
    Flag("upload", "A destination for the run, as `upload --to` takes it. Repeats.", "list"),
    _JOB_ID,
    _BUDGET,
    _FAIL_ON,
    Flag("shard", "I/N: run the I-th of N parts of the cases."),
    Flag("machine", "The machine's name in a matrix, for `merge`."),
    Flag("resume", "Finish the cases that this run left: its id, its folder, or `latest`."),
    Flag("skip_finished", "Skip cases that a stored run finished with the same packages and hardware.", "switch"),
)
_INGEST = (
    Flag("path", "A result file, or a folder of them. Repeats.", "list"),
    Flag("suite", "The suite's name in the run (default: the file's own, or its format's)."),
    Flag("better", "higher or lower, for metrics whose direction is not plain; or GLOB=higher. Repeats.", "list"),
    _RESULTS,
)
_CONVERT = (
    *_MODEL,
    Flag("out", "The file to write (default: model.pth beside the weights)."),
    Flag("env", "The env spec whose torch reads .bin weights (default: pinned)."),
    Flag("python", "An interpreter with torch, to read .bin weights."),
)
_UPLOAD = (
    Flag("run", "The run's id, its folder, or `latest` (the default)."),
    Flag("to", "A folder, s3://BUCKET/PREFIX or hf://datasets/OWNER/NAME; #KEY=VALUE gives options. Repeats.", "list"),
    Flag("format", "native (the default), v3, torchbench-csv, llm-perf or github-action-benchmark."),
    Flag("match", "torchbench-csv: the glob of the files to send (default: *.csv)."),
    Flag("name", "The benchmark's name at the destination."),
    Flag("repo", "owner/name (default: the run's)."),
    Flag("branch", "The branch (default: the run's)."),
    Flag("sha", "The commit (default: the run's)."),
    Flag("workflow_id", "The CI run's number (default: $GITHUB_RUN_ID, as the run recorded it)."),
    Flag("run_attempt", "The CI run's attempt (default: $GITHUB_RUN_ATTEMPT, as the run recorded it)."),
    _JOB_ID,
    _RESULTS,
)
_CELLS = (
    Flag("env", "An env spec, a glob, or a session such as `nightly`. Repeats. (default: the project's)", "list"),
    _SUITE,
    _SET,
    Flag("shards", "Split each suite into this many cells."),
)
_MATRIX = (*_CELLS, Flag("machine", "A machine of the settings, or a runner's label. Repeats.", "list"))
_MERGE = (
    Flag("path", "A folder with runs at any depth. Repeats.", "list"),
    Flag("matrix", "The cells to expect: the output of `matrix --json`, or its file. Or give matrix's flags."),
    *_MATRIX,
    _RESULTS,
)
_SUBMIT = (
    *_CELLS,
    Flag("cell", "Submit only the cells that match this glob. Repeats.", "list"),
    Flag("resume", "Submit again the cells of this submission (or `latest`) that are not ok."),
    Flag("gpus_per_cell", "GPUs for each cell (default: 1)."),
    Flag("time", "The time limit of each cell (default: 4h)."),
    Flag("slurm", "KEY=VALUE for sbatch, such as partition=gpu. Repeats.", "list"),
    Flag("executor", "slurm (the default), or local to run all cells here at once."),
    *(flag for flag in _BENCH if flag.name in ("date", "device", "installer", "tune", "upload", "results")),
    *_TUNING[1:4],
)
_MEASURING = (
    Flag("env", "The env spec for date: and git: sides. Alone, the two sides of its swap are compared."),
    *(flag for flag in _BENCH if flag.name in ("python", "suite", "set", "only", "device", "installer", "tune")),
    *_TUNING,
    _BUDGET,
    _MIN_CHANGE,
    _RESULTS,
)
_COMPARE = (
    Flag("base", "A run, an env spec, an interpreter, date:DAY or git:REF."),
    Flag("head", "The same for the new side (default: --env or --python, on the working tree)."),
    *_MEASURING,
    _FAIL_ON,
)
_BISECT = (Flag("good", "A day, or git:REF, that was fine."), Flag("bad", "A later one that is not."), *_MEASURING)
_HISTORY = (
    _RESULTS,
    Flag("csv", "Judge this file instead: columns series, run, value, better."),
    Flag("last", "How many of each series' newest runs to judge (default: 1)."),
    Flag("where", "KEY=GLOB: only these series, by env, suite, case, metric, gpu, branch and more. Repeats.", "list"),
    _MIN_CHANGE,
)
_CHECK = (
    *_HISTORY,
    Flag("confirm", "Rebuild the earlier environment, and measure the suspects in pairs.", "switch"),
    Flag("accept", "Acknowledge what is reported, so that it does not alert again.", "switch"),
    _BUDGET,
    _FAIL_ON,
)
_REPORT = (
    *_HISTORY,
    Flag("out", "The file to write (default: report.html in the current folder)."),
    Flag("format", "html or markdown (default: by the file's name). Markdown with no --out is printed."),
)
_INIT = (Flag("workflow", "Write only this example workflow, and what it needs. An unknown name lists them."),)
_DOCTOR = (
    *_CELLS[:3],
    Flag("offline", "Ask no index, Hub or destination.", "switch"),
    *(flag for flag in _BENCH if flag.name in ("python", "device", "tune", "gpus", "upload", "results")),
)
_SCHEMA = (Flag("kind", "env, suite or run."),)
_TASKS = (
    ("init", "Set up this repository. Nothing is overwritten.", "--plan", _INIT, "setup.init"),
    ("doctor", "Say what would go wrong on this machine.", "--env nightly --offline", _DOCTOR, "doctor.doctor"),
    ("schema", "Print a JSON Schema, for editors and tools.", "--kind suite", _SCHEMA, "setup.schema"),
    ("bench", "Build, download, convert, tune, measure, upload and clean up.", "--env pinned", _BENCH, "bench.bench"),
    ("download", "Fetch a model's weights and tokenizer.", "--model owner/name", _MODEL, "checkpoints.download"),
    ("convert", "Write a model as gpt-fast's model.pth.", "--model owner/name", _CONVERT, "checkpoints.convert"),
    ("tune-gpu", "Lock GPU clocks until reset-gpu or cleanup.", "--gpus 0 --clock 1275", _TUNING, "machine.tune_gpu"),
    ("reset-gpu", "Undo tune-gpu.", "--gpus 0", (_GPUS,), "machine.reset_gpu"),
    ("upload", "Send a stored run to a destination.", "--run latest --to /mnt/runs", _UPLOAD, "upload.upload"),
    (
        "compare",
        "Say whether one side is slower than another.",
        "--base git:main --suite llama",
        _COMPARE,
        "compare.compare",
    ),
    ("check", "Judge the newest runs against their history.", "--last 3", _CHECK, "history.check"),
    (
        "bisect",
        "Find the first bad nightly or commit.",
        "--env nightly-cpu --good 2026-12-01 --bad yesterday",
        _BISECT,
        "compare.bisect",
    ),
    ("report", "Write the history as one HTML page, or Markdown.", "--out report.html", _REPORT, "history.report"),
    ("ingest", "Turn another tool's output into a run.", "--path results.json", _INGEST, "ingest.ingest"),
    ("matrix", "List the cells, as strategy.matrix takes them.", "--env nightly --json", _MATRIX, "matrix.matrix"),
    (
        "submit",
        "Run the cells on Slurm, wait, and merge.",
        "--env nightly --slurm partition=gpu",
        _SUBMIT,
        "submit.submit",
    ),
    ("merge", "Join the cells' results, and name any that is missing.", "--path artifacts", _MERGE, "matrix.merge"),
    ("cleanup", "Undo whatever the journal still holds.", "--plan", (), "machine.cleanup"),
)


def flags_of(task: str) -> list[Flag]:
    """Not asked of invoke, whose tasks give up their help texts to the first who asks."""
    return [*next(flags for name, _, _, flags, _ in _TASKS if name == task), *COMMON_FLAGS]


def namespace() -> Collection:
    return Collection(
        *(
            make_task(name, summary, f"{name} {example}", flags, action)
            for name, summary, example, flags, action in _TASKS
        )
    )
