"""The rules of `--where`."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from nightbench.base.errors import BadInput, suggest
from nightbench.specs.documents import as_text


class Where:
    """Rules for different keys must all hold, and of those for one key, any."""

    def __init__(self, rules: Sequence[str] = ()) -> None:
        self.globs: dict[str, list[str]] = {}
        for key, equals, glob in (rule.partition("=") for rule in rules):
            if not equals:
                raise BadInput(f"--where takes KEY=GLOB, such as env=nightly, not '{key}'")
            self.globs.setdefault(key, []).append(glob)

    def allows(self, facts: Mapping[str, object]) -> bool:
        """A rule for a key that is not among the facts holds."""
        texts = {key: "" if facts[key] is None else as_text(facts[key]) for key in self.globs.keys() & facts.keys()}
        return all(
            any(text == glob or fnmatch.fnmatchcase(text, glob) for glob in self.globs[key])
            for key, text in texts.items()
        )

    def require_keys_among(self, known: Iterable[str]) -> None:
        if unknown := sorted(self.globs.keys() - (known := set(known))):
            raise BadInput(f"--where takes KEY=GLOB, and '{unknown[0]}' is no key. {suggest(unknown[0], known)}")
