"""Settings: a flag, then a NIGHTBENCH_* variable, then [tool.nightbench] in pyproject.toml, then the default."""

import fnmatch
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from nightbench.base.errors import BadInput
from nightbench.base.files import short_digest
from nightbench.model.conditions import Clocks, Conditions, comma_list
from nightbench.specs.documents import Model, read_toml, repository_at, validate

OFFICIAL_TORCH_INDEX = "https://download.pytorch.org/whl"
_ROOT_MARKERS = ("noxfile.py", "tasks.py", "envspecs", "pyproject.toml", ".git")


def _scaled(units: Mapping[str, float], example: str) -> BeforeValidator:
    def parse(value: object) -> object:
        if not isinstance(value, str):
            return value
        found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z%]*)\s*", value.lower())
        if not found or found[2] not in units:
            raise ValueError(f"expected something like {example}, not {value!r}")
        return float(found[1]) * units[found[2]]

    return BeforeValidator(parse)


Seconds = Annotated[
    float,
    Field(ge=0),
    _scaled({"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}, "90s, 30m, 2h, 7d or 1w"),
]
Bytes = Annotated[float, Field(ge=0), _scaled({"": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}, "50GB")]
_WORDS = BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)
Words = Annotated[list[str], _WORDS]
_FailOn = Literal["changed", "regressed", "improved", "inconclusive", "failed", "missing", "none"]
_Verdicts = Annotated[list[_FailOn], BeforeValidator(comma_list)]
_Share = Annotated[float, Field(gt=0, lt=1), _scaled({"": 1, "%": 0.01}, "2% or 0.02")]


def _source(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+=[^-].*", text):
        raise ValueError("expected PACKAGE=REPOSITORY, with a folder or a URL")
    return text


class _PerGpu(Clocks, Model):
    model_config = ConfigDict(strict=False)


class Machine(Model):
    name: str
    runs_on: str | list[str] | dict[str, Any] | None = Field(default=None, alias="runs-on")


def _machine_list(value: object) -> object:
    """A list of names or of tables, or one table with a key for each machine."""
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith(("[", "{")) else value.split()
    if isinstance(value, dict):
        tables = {name: keys if isinstance(keys, dict) else {"runs-on": keys} for name, keys in value.items()}
        return [{"name": name, **keys} for name, keys in tables.items()]
    return [{"name": item} if isinstance(item, str) else item for item in value] if isinstance(value, list) else value


class _Keys(Conditions, Model):
    """The settings whose value is used as it was given. A task's flag of the same name sets one."""

    model_config = ConfigDict(strict=False)

    upload: Words = Field(
        default=[], description="Destinations for each run. In the variable, put spaces between them."
    )
    notify: Words = Field(default=[], description="Whom `triage` tells: `github`, or URLs that Apprise takes.")
    source: Annotated[list[Annotated[str, AfterValidator(_source)]], _WORDS] = Field(
        default=[], description="Where the history of a package is, each as `PACKAGE=REPOSITORY`."
    )
    offline: bool = Field(
        default=False, description="Use the downloaded checkpoint, and the environment last built from the spec."
    )
    gpu_wait: Seconds = Field(
        default=3600, description="How long to wait for a GPU or pinned cores that are in use, in seconds or as `2h`."
    )
    budget: Seconds = Field(default=1800, description="How long to go on measuring pairs, in seconds or as `30m`.")
    min_change: _Share = Field(default=0.02, description="The smallest change that matters, as a share or as `2%`.")
    fail_on: _Verdicts = Field(
        default=["changed", "regressed", "failed", "missing"], description="The verdicts that exit 9, or `none`."
    )
    default_branch: str | None = Field(
        default=None, description="The branch whose runs are the baseline, if git does not say."
    )
    max_age: Seconds | None = Field(
        default=None, description="A series with no run that recent is `missing`, as in `2d`."
    )
    mute: Words = Field(
        default=[], description="Globs of series that are measured and shown, and never fail a task or notify."
    )
    evidence: bool = Field(default=True, description="Whether torch cases record what `explain` needs.")
    fork: bool = Field(default=True, description="Whether cases are forked from a process that has imported torch.")
    machines: Annotated[list[Machine], BeforeValidator(_machine_list)] = Field(
        default=[], description="The runners of a matrix."
    )
    cache_limit: Bytes = Field(
        default=50_000_000_000, description="For environments and downloads, as in `50GB`. Checkpoints stay."
    )
    torch_index: str = Field(
        default=OFFICIAL_TORCH_INDEX, description="A mirror that replaces this URL in every env spec."
    )


class Layer(_Keys):
    """One source of settings. Only what it sets counts."""

    results: str = Field(
        default="benchmark-results", description="Where runs are stored: a folder, `s3://...` or `git:BRANCH`."
    )
    gpu: dict[str, _PerGpu] = Field(default={}, description="Clock settings for the GPU models whose name fits a glob.")
    cache_dir: Path | None = Field(
        default=None, description="For environments and downloads. Usually ~/.cache/nightbench."
    )
    state_dir: Path | None = Field(
        default=None,
        description="For the undo journal, and if set also the GPU locks. Usually ~/.local/state/nightbench.",
    )


class Settings(_Keys):
    root: Path
    results: Path
    cache_dir: Path
    state_dir: Path
    lock_dir: Path
    checkpoint_dir: Path
    remote_results: str | None = None  # a bucket or a branch, of which `results` is then the mirror
    # Pairs of a GPU model's pattern and its clocks. The first match wins.
    clocks: list[tuple[str, Clocks]] = []
    judged_metrics: list[str] = []  # the globs of --metric
    flags: dict[str, object] = {}  # the settings that were given as flags

    @property
    def results_as_flag(self) -> list[str]:
        """The `--results` flag that a command we suggest needs, to find these runs from another shell too."""
        where = self.remote_results or (self.results if "results" in self.flags else None)
        return [f"--results={where}"] if where else []

    def clocks_for(self, gpu_model: str) -> Clocks:
        """The first source that names a clock decides both kinds; the power limit is looked up apart."""
        matching = [c for pattern, c in self.clocks if fnmatch.fnmatch(gpu_model.lower(), pattern.lower())]
        chosen = next((clocks for clocks in matching if clocks.clock or clocks.app_clocks), Clocks())
        power_limit = next((clocks.power_limit for clocks in matching if clocks.power_limit), None)
        return chosen.model_copy(update={"power_limit": power_limit})


def project_root() -> Path:
    here = Path.cwd()
    return next((f for f in (here, *here.parents) if any((f / name).exists() for name in _ROOT_MARKERS)), here)


def _layers(flags: Mapping[str, object], root: Path) -> list[Layer]:
    """The flags, the variables and pyproject.toml."""
    variables = {name: value for name in Layer.model_fields if (value := os.environ.get(f"NIGHTBENCH_{name.upper()}"))}
    # One by one first, so that a mistake is reported under its own flag or variable.
    for name, flag in flags.items():
        validate(Layer, {name: flag}, f"--{name.replace('_', '-')}")
    for name, value in variables.items():
        validate(Layer, {name: value}, f"NIGHTBENCH_{name.upper()}")
    pyproject = root / "pyproject.toml"
    table = read_toml(pyproject).get("tool", {}).get("nightbench", {}) if pyproject.is_file() else {}
    return [validate(Layer, source, f"{pyproject} [tool.nightbench]") for source in (flags, variables, table)]


def _is_url(place: str) -> bool:
    return "://" in place or place.startswith("git:")


def _mirror_name(url: str, root: Path) -> str:
    if url.startswith("git:") and "://" not in url:
        return short_digest([url, root])
    if not url.startswith("s3://"):
        raise BadInput(f"results are kept in a folder, under s3://BUCKET/PREFIX or on git:BRANCH, not {url}")
    return short_digest([url.rstrip("/"), os.environ.get("AWS_ENDPOINT_URL_S3"), os.environ.get("AWS_ENDPOINT_URL")])


def load_settings(flags: Mapping[str, object]) -> Settings:
    """Merge the given flags with the variables and pyproject.toml. Flags that are no settings are ignored."""
    root, flags = project_root(), {name: value for name, value in flags.items() if name in Layer.model_fields}
    layers = _layers(flags, root)
    values: dict[str, Any] = {}
    for layer, base in zip(reversed(layers), (root, Path.cwd(), Path.cwd()), strict=True):
        for name in layer.model_fields_set - {"gpu"}:
            value = getattr(layer, name)
            if name == "upload":
                value = [url if _is_url(url) else os.path.join(base, os.path.expanduser(url)) for url in value]
            if name == "source":
                value = [f"{key}={repository_at(repo, base)}" for key, repo in (text.split("=", 1) for text in value)]
            if name == "results" and not _is_url(value):
                value = Path(value)
            values[name] = base / value.expanduser() if isinstance(value, Path) else value
    # GPU locks must be found by every user, so their default is not under a home folder or TMPDIR.
    lock_dir = values["state_dir"] / "locks" if "state_dir" in values else Path("/tmp/nightbench-locks")
    values.setdefault("state_dir", platformdirs.user_state_path("nightbench"))
    values.setdefault("cache_dir", platformdirs.user_cache_path("nightbench"))
    if isinstance(url := values.setdefault("results", root / "benchmark-results"), str):
        values |= {"remote_results": url, "results": values["cache_dir"] / "results" / _mirror_name(url, root)}
    checkpoints = Path(os.environ.get("CHECKPOINT_PATH") or values["cache_dir"] / "checkpoints")
    return Settings.model_construct(
        root=root,
        flags=flags,
        lock_dir=lock_dir,
        checkpoint_dir=checkpoints.expanduser().absolute(),
        clocks=[rule for layer in layers for rule in (*layer.gpu.items(), ("*", layer))],
        **values,
    )
