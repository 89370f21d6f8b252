"""A model as the user names it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAIN = "main"


@dataclass(frozen=True)
class ModelRef:
    model: str  # a Hub id, or an absolute path
    revision: str | None = None

    @classmethod
    def parse(cls, model: str, revision: str | None, folder: Path) -> Self:
        path = folder / Path(model).expanduser()
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) and not model.endswith((".pth", ".pt"))
        return cls(model, revision) if is_hub_id and not path.exists() else cls(str(path.resolve()))

    @property
    def is_local(self) -> bool:
        return self.model.startswith("/")
