"""The tasks and their flags."""

from invoke.collection import Collection

from nightbench.cli.task import Flag, make_task

_RESULTS = Flag("results", "The folder that holds the runs (default: benchmark-results).")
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
_BENCH = (
    Flag("env", "The env spec to build: a name, a file or a run's lock (default: pinned)."),
    Flag("python", "Use this interpreter as it is, instead of building an environment."),
    Flag("suite", "A suite's name or file. Repeats. (default: the spec's)", "list"),
    Flag("set", "KEY=VALUE: replace a parameter or a whole matrix axis. Repeats.", "list"),
    Flag("only", "Run only the cases that match this glob. Repeats.", "list"),
    Flag("device", "auto, cpu, cuda or cuda:N (default: auto)."),
    Flag("date", "The nightly of this day, such as 2026-12-01 or `yesterday`."),
    Flag("installer", "uv or pip (default: uv)."),
    _OFFLINE,
    Flag("tune", "auto, require or off (default: auto)."),
    *_TUNING,
    _RESULTS,
    Flag("upload", "Copy the run to this folder when it ends. Repeats.", "list"),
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
    Flag("to", "The destination folder. Repeats.", "list"),
    Flag("format", "native: the whole run with its logs."),
    _RESULTS,
)
_TASKS = (
    ("bench", "Build, download, convert, tune, measure, upload and clean up.", "--env pinned", _BENCH, "bench.bench"),
    ("download", "Fetch a model's weights and tokenizer.", "--model owner/name", _MODEL, "checkpoints.download"),
    ("convert", "Write a model as gpt-fast's model.pth.", "--model owner/name", _CONVERT, "checkpoints.convert"),
    ("tune-gpu", "Lock GPU clocks until reset-gpu or cleanup.", "--gpus 0 --clock 1275", _TUNING, "machine.tune_gpu"),
    ("reset-gpu", "Undo tune-gpu.", "--gpus 0", (_GPUS,), "machine.reset_gpu"),
    ("upload", "Send a stored run to a destination.", "--run latest --to /mnt/runs", _UPLOAD, "upload.upload"),
    ("ingest", "Turn another tool's output into a run.", "--path results.json", _INGEST, "ingest.ingest"),
    ("cleanup", "Undo whatever the journal still holds.", "--plan", (), "machine.cleanup"),
)


def namespace() -> Collection:
    return Collection(
        *(
            make_task(name, summary, f"{name} {example}", flags, action)
            for name, summary, example, flags, action in _TASKS
        )
    )
