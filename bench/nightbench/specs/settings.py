"""Settings: a flag, then a NIGHTBENCH_* variable, then [tool.nightbench] in pyproject.toml, then the default."""

import fnmatch
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PositiveInt

from nightbench.errors import BadInput
from nightbench.files import short_digest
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


Seconds = Annotated[float, Field(ge=0), _scaled({"": 1, "s": 1, "m": 60, "h": 3600}, "90s, 30m or 2h")]
Bytes = Annotated[float, Field(ge=0), _scaled({"": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}, "50GB")]


_FailOn = Literal["regressed", "improved", "inconclusive", "failed", "missing", "none"]


class Clocks(Model):
    model_config = ConfigDict(strict=False)

    clock: PositiveInt | None = None
    app_clocks: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_clock_pair)] = None
    power_limit: PositiveInt | None = None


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


class Layer(Clocks):
    """One source of settings. Only what it sets counts."""

    results: str = ""
    machines: Annotated[list[Machine], BeforeValidator(_machine_list)] = []
    upload: Annotated[list[str], BeforeValidator(lambda v: v.split() if isinstance(v, str) else v)] = []
    installer: Literal["uv", "pip"] = "uv"
    offline: bool = False
    device: Annotated[str, AfterValidator(_device)] = "auto"
    gpus: Annotated[list[str], BeforeValidator(_comma_list)] = []
    tune: Literal["auto", "require", "off"] = "auto"
    gpu_wait: Seconds = 0
    budget: Seconds = 0
    min_change: Annotated[float, Field(gt=0, lt=1), _scaled({"": 1, "%": 0.01}, "2% or 0.02")] = 0.02
    fail_on: Annotated[list[_FailOn], BeforeValidator(_comma_list)] = []
    default_branch: str = ""
    gpu: dict[str, Clocks] = {}
    cache_limit: Bytes = 0
    cache_dir: Path | None = None
    state_dir: Path | None = None
    torch_index: str = ""


@dataclass(frozen=True)
class Settings:
    root: Path
    results: Path
    cache_dir: Path
    state_dir: Path
    lock_dir: Path
    checkpoint_dir: Path
    remote_results: str | None = None  # a bucket, of which `results` is then the mirror
    machines: list[Machine] = field(default_factory=list)
    upload: list[str] = field(default_factory=list)
    installer: str = "uv"
    offline: bool = False
    device: str = "auto"
    gpus: list[str] = field(default_factory=list)
    tune: str = "auto"
    gpu_wait: float = 3600
    budget: float = 1800
    min_change: float = 0.02
    fail_on: list[str] = field(default_factory=lambda: ["regressed", "failed", "missing"])
    default_branch: str | None = None
    cache_limit: float = 50e9
    torch_index: str = OFFICIAL_TORCH_INDEX
    # Pairs of a GPU model's pattern and its clocks. The first match wins.
    clocks: list[tuple[str, Clocks]] = field(default_factory=list)

    def clocks_for(self, gpu_model: str) -> Clocks:
        """The first source that names a clock decides both kinds; the power limit is looked up apart."""
        matching = [c for pattern, c in self.clocks if fnmatch.fnmatch(gpu_model.lower(), pattern.lower())]
        chosen = next((clocks for clocks in matching if clocks.clock or clocks.app_clocks), Clocks())
        power_limit = next((clocks.power_limit for clocks in matching if clocks.power_limit), None)
        return chosen.model_copy(update={"power_limit": power_limit})


def project_root() -> Path:
    here = Path.cwd()
    return next((f for f in (here, *here.parents) if any((f / name).exists() for name in _ROOT_MARKERS)), here)


def _layers(flags: Mapping[str, Any], root: Path) -> list[tuple[Layer, Path]]:
    """Each source, strongest first, with the folder at which its relative paths start."""
    here = Path.cwd()
    layers = [
        (validate(Layer, {name: value}, f"--{name.replace('_', '-')}"), here)
        for name, value in flags.items()
        if name in Layer.model_fields and value not in (None, False, [])
    ]
    for name in Layer.model_fields:
        variable = f"NIGHTBENCH_{name.upper()}"
        if value := os.environ.get(variable):
            layers.append((validate(Layer, {name: value}, variable), here))
    if (pyproject := root / "pyproject.toml").is_file():
        table = read_toml(pyproject).get("tool", {}).get("nightbench", {})
        layers.append((validate(Layer, table, f"{pyproject} [tool.nightbench]"), root))
    return layers


def _clock_rules(layers: list[Layer], flags: Mapping[str, Any]) -> list[tuple[str, Clocks]]:
    from_flags = {name: flags[name] for name in Clocks.model_fields if flags.get(name)}
    from_variables = {
        name: value for name in Clocks.model_fields if (value := os.environ.get(f"NIGHTBENCH_{name.upper()}"))
    }
    rules = [("*", Clocks.model_validate(given)) for given in (from_flags, from_variables)]
    for layer in layers:
        rules += [*layer.gpu.items(), ("*", layer)]
    return rules


def load_settings(flags: Mapping[str, Any]) -> Settings:
    root = project_root()
    layers = _layers(flags, root)
    values: dict[str, Any] = {}
    for layer, base in reversed(layers):
        for name in layer.model_fields_set - {"gpu", *Clocks.model_fields}:
            value = getattr(layer, name)
            if name == "upload":
                value = [url if "://" in url else os.path.join(base, os.path.expanduser(url)) for url in value]
            if name == "results" and "://" not in value:
                value = Path(value)
            values[name] = base / value.expanduser() if isinstance(value, Path) else value
    # GPU locks must be found by every user, so their default is not under a home folder or TMPDIR.
    lock_dir = values["state_dir"] / "locks" if "state_dir" in values else Path("/tmp/nightbench-locks")
    values.setdefault("state_dir", platformdirs.user_state_path("nightbench"))
    values.setdefault("cache_dir", platformdirs.user_cache_path("nightbench"))
    if isinstance(url := values.setdefault("results", root / "benchmark-results"), str):
        if not url.startswith("s3://"):
            raise BadInput(f"results are kept in a folder or under s3://BUCKET/PREFIX, not {url}")
        mirror = short_digest(
            [url.rstrip("/"), os.environ.get("AWS_ENDPOINT_URL_S3"), os.environ.get("AWS_ENDPOINT_URL")]
        )
        values |= {"remote_results": url, "results": values["cache_dir"] / "results" / mirror}
    checkpoints = Path(os.environ.get("CHECKPOINT_PATH") or values["cache_dir"] / "checkpoints")
    return Settings(
        root=root,
        lock_dir=lock_dir,
        checkpoint_dir=checkpoints.expanduser().absolute(),
        clocks=_clock_rules([layer for layer, _ in layers], flags),
        **values,
    )
