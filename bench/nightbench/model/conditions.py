"""The settings that bear on the numbers.

To add one, give `Conditions` a field and a task a flag of the same name. It is then a variable and a key of
pyproject.toml, is stored with each run and given again when that is repeated, and sets runs apart where it differs.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

# A record shows what these did, as its hardware, clocks and packages. Runs are compared by that, not by the setting.
_OF_THE_CARDS = frozenset({"gpus", "clock", "app_clocks", "power_limit"})
_SHOWN_BY_THE_RECORD = _OF_THE_CARDS | {"device", "tune", "installer"}


def comma_list(value: object) -> object:
    if isinstance(value, str | int):
        return [part.strip() for part in str(value).split(",")]
    return [str(item) for item in value] if isinstance(value, list) else value


def _clock_pair(value: object) -> object:
    pair = comma_list(value)
    if not isinstance(pair, list) or len(pair) != 2:
        raise ValueError(f"expected MEM,SM in MHz, such as 1215,1410, not {value!r}")
    return pair


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value):
        raise ValueError(f"expected auto, cpu, cuda or cuda:N, not {value!r}")
    return value


class Clocks(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    clock: PositiveInt | None = Field(default=None, description="The SM clock to lock, in MHz.")
    app_clocks: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_clock_pair)] = Field(
        default=None, description="The application clocks, as MEM,SM in MHz."
    )
    power_limit: PositiveInt | None = Field(default=None, description="In watts.")


class Conditions(Clocks):
    device: Annotated[str, AfterValidator(_device)] = Field(
        default="auto", description="`cpu`, `cuda` or `cuda:N`. `auto` is CUDA if there is a GPU for torch."
    )
    gpus: Annotated[list[str], BeforeValidator(comma_list)] = Field(
        default=[], description="By index or UUID, or `all`."
    )
    tune: Literal["auto", "require", "off"] = Field(default="auto", description="Whether to lock the GPUs' clocks.")
    installer: Literal["uv", "pip"] = Field(default="uv", description="What installs the packages.")

    def stored(self) -> dict[str, object]:
        """As a run records them: defaults are left out, so that a new condition changes no earlier series."""
        return self.model_dump(mode="json", include=set(Conditions.model_fields), exclude_defaults=True)


def setting_apart(conditions: Mapping[str, object]) -> dict[str, object]:
    """Those of a run's conditions that must be equal in another run, for their numbers to be compared."""
    return {name: conditions[name] for name in sorted(conditions) if name not in _SHOWN_BY_THE_RECORD}


def given_again(conditions: Mapping[str, object]) -> dict[str, object]:
    """The flags that repeat a run's conditions, whatever today's variables and pyproject.toml say.

    Its cards and clocks are left out. They are taken from what it really got.
    """
    defaults = setting_apart(Conditions().model_dump(mode="json"))
    return defaults | {name: value for name, value in conditions.items() if name not in _OF_THE_CARDS}
