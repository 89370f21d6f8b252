"""The [checkout] table, which may stand in an env spec or a suite."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from nightbench.base.masking import without_url_credentials
from nightbench.specs.documents import Model

_NotAnOption = Annotated[str, Field(pattern=r"^[^-]")]


class Checkout(Model):
    repo: _NotAnOption
    ref: _NotAnOption = "HEAD"
    submodules: bool = False
    setup: list[Annotated[list[str], Field(min_length=1)]] = []

    @property
    def label(self) -> str:
        return f"{without_url_credentials(self.repo)} at {self.ref}"

    def relative_to(self, folder: Path) -> Self:
        is_remote = ":" in self.repo.split("/")[0] or self.repo.startswith("${")
        if is_remote:
            return self
        return self.model_copy(update={"repo": str((folder / Path(self.repo).expanduser()).resolve())})
