"""Settings: a flag, then a NIGHTBENCH_* variable, then [tool.nightbench] in pyproject.toml, then the default."""

import fnmatch
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveInt

from nightbench.base.errors import BadInput
from nightbench.base.files import short_digest
from nightbench.specs.documents import Model, read_toml, validate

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


def _comma_list(value: object) -> object:
    if isinstance(value, str | int):
        return [part.strip() for part in str(value).split(",")]
    return [str(item) for item in value] if isinstance(value, list) else value


def _clock_pair(value: object) -> object:
    pair = _comma_list(value)
    if not isinstance(pair, list) or len(pair) != 2:
        raise ValueError(f"expected MEM,SM in MHz, such as 1215,1410, not {value!r}")
    return pair


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value):
        raise ValueError(f"expected auto, cpu, cuda or cuda:N, not {value!r}")
    return value


Seconds = Annotated[
    float,
    Field(ge=0),
    _scaled({"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}, "90s, 30m, 2h, 7d or 1w"),
]
Bytes = Annotated[float, Field(ge=0), _scaled({"": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}, "50GB")]
Words = Annotated[list[str], BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)]
_FailOn = Literal["regressed", "improved", "inconclusive", "failed", "missing", "none"]
_Verdicts = Annotated[list[_FailOn], BeforeValidator(_comma_list)]
_Share = Annotated[float, Field(gt=0, lt=1), _scaled({"": 1, "%": 0.01}, "2% or 0.02")]
_Device = Annotated[str, AfterValidator(_device)]


class Clocks(Model):
    model_config = ConfigDict(strict=False)

    clock: PositiveInt | None = Field(default=None, description="The SM clock to lock, in MHz.")
    app_clocks: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_clock_pair)] = Field(
        default=None, description="The application clocks, as MEM,SM in MHz."
    )
    power_limit: PositiveInt | None = Field(default=None, description="In watts.")


class Machine(Model):
    name: str
    runs_on: str | list[str] | dict[str, Any] | None = Field(default=None, alias="runs-on")


def _machine_list(value: object) -> object:
    """A list of names or of tables, or one table with a key for each machine."""
    if isinstance(value, dict):
        return [
            {"name": name, **(keys if isinstance(keys, dict) else {"runs-on": keys})} for name, keys in value.items()
        ]
    if isinstance(value, str):
        return _machine_list(json.loads(value) if value.lstrip().startswith(("[", "{")) else value.split())
    return [{"name": item} if isinstance(item, str) else item for item in value] if isinstance(value, list) else value


class _Keys(Model):
    """The settings whose value is used as it was given. A task's flag of the same name sets one."""

    model_config = ConfigDict(strict=False)

    upload: Words = Field(
        default=[], description="Destinations for each run. In the variable, put spaces between them."
    )
    notify: Words = Field(default=[], description="Whom `triage` tells: `github`, or URLs that Apprise takes.")
    installer: Literal["uv", "pip"] = Field(default="uv", description="What installs the packages.")
    offline: bool = Field(
        default=False, description="Use the downloaded checkpoint, and the environment last built from the spec."
    )
    device: _Device = Field(
        default="auto", description="`cpu`, `cuda` or `cuda:N`. `auto` is CUDA if there is a GPU for torch."
    )
    gpus: Annotated[list[str], BeforeValidator(_comma_list)] = Field(
        default=[], description="By index or UUID, or `all`."
    )
    tune: Literal["auto", "require", "off"] = Field(default="auto", description="Whether to lock the GPUs' clocks.")
    gpu_wait: Seconds = Field(
        default=3600, description="How long to wait for a GPU that is in use, in seconds or as `2h`."
    )
    budget: Seconds = Field(default=1800, description="How long to go on measuring pairs, in seconds or as `30m`.")
    min_change: _Share = Field(default=0.02, description="The smallest change that matters, as a share or as `2%`.")
    fail_on: _Verdicts = Field(
        default=["regressed", "failed", "missing"], description="The verdicts that exit 9, or `none`."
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
    machines: Annotated[list[Machine], BeforeValidator(_machine_list)] = Field(
        default=[], description="The runners of a matrix."
    )
    cache_limit: Bytes = Field(
        default=50_000_000_000, description="For environments and downloads, as in `50GB`. Checkpoints stay."
    )
    torch_index: str = Field(
        default=OFFICIAL_TORCH_INDEX, description="A mirror that replaces this URL in every env spec."
    )


class Layer(_Keys, Clocks):
    """One source of settings. Only what it sets counts."""

    results: str = Field(
        default="benchmark-results", description="Where runs are stored: a folder, `s3://...` or `git:BRANCH`."
    )
    gpu: dict[str, Clocks] = Field(default={}, description="Clock settings for the GPU models whose name fits a glob.")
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
        """For a command that we suggest, so that it finds these runs from another shell too."""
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


def _layers(flags: Mapping[str, object], root: Path) -> list[tuple[Layer, Path]]:
    """Each source, strongest first, with the folder at which its relative paths start."""
    here = Path.cwd()
    layers = [(validate(Layer, {name: value}, f"--{name.replace('_', '-')}"), here) for name, value in flags.items()]
    for name in Layer.model_fields:
        variable = f"NIGHTBENCH_{name.upper()}"
        if value := os.environ.get(variable):
            layers.append((validate(Layer, {name: value}, variable), here))
    if (pyproject := root / "pyproject.toml").is_file():
        table = read_toml(pyproject).get("tool", {}).get("nightbench", {})
        layers.append((validate(Layer, table, f"{pyproject} [tool.nightbench]"), root))
    return layers


def _clock_rules(layers: list[Layer], flags: Mapping[str, object]) -> list[tuple[str, Clocks]]:
    from_flags = {name: flags[name] for name in Clocks.model_fields if flags.get(name)}
    from_variables = {
        name: value for name in Clocks.model_fields if (value := os.environ.get(f"NIGHTBENCH_{name.upper()}"))
    }
    rules = [("*", Clocks.model_validate(given)) for given in (from_flags, from_variables)]
    for layer in layers:
        rules += [*layer.gpu.items(), ("*", layer)]
    return rules


def _mirror_name(url: str, root: Path) -> str:
    if url.startswith("git:") and "://" not in url:
        return short_digest([url, root])
    if not url.startswith("s3://"):
        raise BadInput(f"results are kept in a folder, under s3://BUCKET/PREFIX or on git:BRANCH, not {url}")
    return short_digest([url.rstrip("/"), os.environ.get("AWS_ENDPOINT_URL_S3"), os.environ.get("AWS_ENDPOINT_URL")])


def load_settings(flags: Mapping[str, object]) -> Settings:
    """`flags` are those that were given. The ones that are no settings are passed over."""
    root, flags = project_root(), {name: value for name, value in flags.items() if name in Layer.model_fields}
    layers = _layers(flags, root)
    values: dict[str, Any] = {}
    for layer, base in reversed(layers):
        for name in layer.model_fields_set - {"gpu", *Clocks.model_fields}:
            value = getattr(layer, name)
            if name == "upload":
                value = [
                    url if "://" in url or url.startswith("git:") else os.path.join(base, os.path.expanduser(url))
                    for url in value
                ]
            if name == "results" and "://" not in value and not value.startswith("git:"):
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
        clocks=_clock_rules([layer for layer, _ in layers], flags),
        **values,
    )
