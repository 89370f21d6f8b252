"""Which runs continue each other, although their repository was renamed or they recorded less."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from nightbench.history.digest import Digest


class Facts(NamedTuple):
    """Each of them sets a series apart. None where no run recorded it."""

    place: str | None
    python: str | None
    accelerator: str | None
    threads: int | None

    def label(self, first: "Facts") -> str:
        """What differs from the first series of the same name."""
        texts = (
            self.place,
            f"Python {self.python}",
            self.accelerator,
            f"{self.threads} thread{'s' * (self.threads != 1)}",
        )
        differing = [
            text if own else "unknown" for text, own, old in zip(texts, self, first, strict=True) if own != old
        ]
        return ", ".join(map(str, differing))


class Identity(NamedTuple):
    repo: str
    like: Digest  # the run itself; if its environment did not build, the one whose series it continues
    facts: Facts


class _Groups:
    """Things that are named together belong together. The first to be named stands for its group."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, list[Hashable]] = {}

    def join(self, things: Iterable[Hashable]) -> None:
        first, *others = (self._groups.setdefault(thing, [thing]) for thing in things)
        for other in others:
            if (group := self._groups[other[0]]) is not first:
                first += group
                self._groups.update(dict.fromkeys(group, first))

    def __getitem__(self, thing: Hashable) -> Any:
        return self._groups[thing][0]


def identify(runs: Sequence[Digest], one_project: bool) -> list[Identity]:
    """`runs` are oldest first. `one_project` says that their store lies inside the project."""
    repos = _repositories(runs, one_project)
    likes = [run if run["built"] else _continued(index, runs, repos) for index, run in enumerate(runs)]
    places = _Groups()
    for repo, run in zip(repos, runs, strict=True):
        if run["places"]:
            places.join((repo, place) for place in run["places"])
    recorded = [
        Facts(
            places[repo, run["places"][0]][1] if run["places"] else None,
            run["python"],
            run["accelerator"],
            run["threads"],
        )
        for repo, run in zip(repos, likes, strict=True)
    ]
    settings = [(repo, run["env"], run["variant"], run["hardware"]) for repo, run in zip(repos, likes, strict=True)]
    facts = _filled(recorded, [(*setting, run["asked"]) for setting, run in zip(settings, likes, strict=True)])
    # Runs of other suites can tell the thread count, but not which interpreter was meant.
    facts = [wider._replace(place=own.place) for own, wider in zip(facts, _filled(facts, settings), strict=True)]
    return list(map(Identity, repos, likes, facts))


def _filled(facts: list[Facts], groups: Sequence[Hashable]) -> list[Facts]:
    """What a run did not record is as in the run of its group before it, or else the one after."""
    facts = list(facts)
    for order in (range(len(facts)), reversed(range(len(facts)))):
        latest: dict[Hashable, Facts] = {}
        for index in order:
            own, near = facts[index], latest.get(groups[index], facts[index])
            facts[index] = latest[groups[index]] = Facts._make(a or b for a, b in zip(own, near, strict=True))
    return facts


def _continued(index: int, runs: Sequence[Digest], repos: list[str]) -> Digest:
    """A run with no environment knows neither its clocks nor whether torch would have used the GPU."""
    own = runs[index]
    fitting = [
        ((run["asked"] == own["asked"], run["gpus"] == own["gpus"], number < index, -abs(number - index)), run)
        for number, run in enumerate(runs)
        if run["built"]
        and (repos[number], run["env"], run["variant"]) == (repos[index], own["env"], own["variant"])
        and (run["gpus"] == own["gpus"] if run["gpus"] else run["cpu"] == own["cpu"])
    ]
    return max(fitting, key=lambda pair: pair[0])[1] if fitting else own


def _repositories(runs: Sequence[Digest], one_project: bool) -> list[str]:
    """For each run, its repository's newest name. A first commit, or any commit, shows that two names are one."""
    names, groups = [run["source"].get("repo") or "" for run in runs], _Groups()
    for name, run in zip(names, runs, strict=True):
        commits = [("commit", sha) for key in ("repo_id", "sha") if (sha := run["source"].get(key))]
        groups.join([name, *commits])
    firsts, lasts = (
        {name: index for index, name in order} for order in (reversed([*enumerate(names)]), enumerate(names))
    )
    for name, last in lasts.items():
        heirs = (runs[first] for first in sorted(firsts.values()) if first > last)
        if "/" not in name and (heir := next((h for h in heirs if _succeeds(runs[last], h, one_project)), None)):
            groups.join([name, heir["source"].get("repo") or ""])
    newest = {groups[name]: name for name in names}
    return [newest[groups[name]] for name in names]


def _succeeds(last: Digest, first: Digest, one_project: bool) -> bool:
    """With no remote, a project is named after its folder. Was that renamed, or given a remote, between these runs?"""
    ids = {run["source"].get("repo_id") for run in (last, first)} - {None}
    in_one_folder = bool(last["cwd"]) and (last["cwd"], last["host"]) == (first["cwd"], first["host"])
    keeps_its_name = (first["source"].get("repo") or "").rpartition("/")[2] == last["source"].get("repo")
    return len(ids) < 2 and (one_project or in_one_folder or keeps_its_name)
