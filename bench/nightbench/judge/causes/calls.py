"""One cause for all that follows from one call: a library's function or operator that changed, or a new line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nightbench.base.words import counted, listed
from nightbench.judge.causes.graph import name_of, where
from nightbench.judge.causes.parts import MOST_NAMED, OF_CALLS, OF_INPUTS, Lead, Ledger, Part, duration, inputs_of
from nightbench.model.evidence import Origin, PartKind
from nightbench.model.verdict import CauseKind

_NOTABLE = 0.1  # of what a group's costliest part has gained or lost


@dataclass
class _Group:
    """Parts that are called more or less often for one reason, each with the calls that lead to it."""

    ledger: Ledger
    paths: dict[Part, list[str]] = field(default_factory=dict)

    def moved(self, sign: int) -> list[Part]:
        """Those that are called more often, or with -1 less. The costliest come first."""
        parts = [part for part in self.paths if sign * (part.head.count - part.base.count) > 0]
        return sorted(parts, key=_size, reverse=True)

    @property
    def costliest(self) -> Part:
        """Samples spread over many functions, so it is of the kind that has more time in all."""
        functions, operators = (
            [p for p in self.paths if p.kind is kind] for kind in (PartKind.FUNCTION, PartKind.OPERATOR)
        )
        return max(max(operators, functions, key=lambda parts: (sum(map(_size, parts)), len(parts))), key=_size)

    def work(self, parts: Sequence[Part], start: int) -> str:
        """What runs from the paths' step `start` on: a chain of functions, and the operators at its end."""
        graphs, first = self.ledger.graphs, _Group(self.ledger, {p: self.paths[p] for p in parts}).costliest
        seconds: dict[str, float] = defaultdict(float)
        for part in parts if first.kind is PartKind.OPERATOR else ():
            if operator := next((key for key in self.paths[part][start:] if "::" in key), None):
                seconds[operator] += _size(part)
        chain = []
        for key in (key for key in self.paths[first][start:] if key in graphs.functions):
            if not graphs.functions[key].is_wrapper or key == first.name:
                chain.append(key)
            if graphs.functions[key].origin is Origin.STANDARD:  # what Python does in there is no news
                break
        one_sided = [key for key in chain[:-1] if not (graphs.base.counts[key] and graphs.head.counts[key])]
        chain = (one_sided or chain)[:1] if seconds else [*one_sided[-2:], *chain[-1:]]
        steps = [graphs.title(key) + self._how_often(key) for key in chain]
        if operators := [name + self._how_often(name) for name in sorted(seconds, key=lambda name: -seconds[name])]:
            steps.append(listed(operators, MOST_NAMED))
        return ", and so ".join(steps)

    def _how_often(self, key: str) -> str:
        before, after = self.ledger.graphs.base.counts[key], self.ledger.graphs.head.counts[key]
        return f" ({counted(after, 'call')} instead of {before})" if before and after else ""

    def change(self, start: int) -> str:
        grown, shrunk = self.moved(1), self.moved(-1)
        gained, lost = (sum(map(_size, parts)) for parts in (grown, shrunk))
        if grown and shrunk and min(gained, lost) >= _NOTABLE * max(gained, lost):
            return f"now calls {self.work(grown, start)} in place of {self.work(shrunk, start)}"
        if grown and gained >= lost:
            return f"now also calls {self.work(grown, start)}"
        return f"drops calls of {self.work(shrunk, start)}"


def _size(part: Part) -> float:
    return abs(part.head.seconds - part.base.seconds)


def _paths(ledger: Ledger, parts: Sequence[Part]) -> dict[Part, list[str]]:
    return {part: path for part in parts if part.change in OF_CALLS and (path := ledger.graphs.path_to(part.name))}


def beginnings(ledger: Ledger) -> dict[Part, str]:
    """For each part that has one: the edited function, or the operator on the same inputs, where its change begins."""
    graphs, paths = ledger.graphs, _paths(ledger, ledger.parts)
    by_name, roots = {part.name: part for part in ledger.parts}, {path[0] for path in paths.values()}

    def outermost(part: Part) -> str | None:
        row = part.telling_row
        called = row.within or row.name
        callers = [key for key in graphs.head.callers[called] if row.site in graphs.head.sites_of[key, called]]
        edited = (key for key in callers if key in roots and key in graphs.edited)
        unchanged = (name for name in (called, row.name) if name in roots and not by_name.get(name, part).change)
        return next(edited, None) or next(unchanged, None)

    found = {
        part: outermost(part) for part in ledger.parts if part.kind is PartKind.OPERATOR and part.change in OF_INPUTS
    }
    for part, (root, *_) in paths.items():
        if root in graphs.edited:
            found[part] = root
        elif "::" in root and root in by_name:
            found[part] = outermost(by_name[root])
    return {part: root for part, root in found.items() if root}


def in_libraries(ledger: Ledger) -> Iterator[Lead]:
    graphs, groups = ledger.graphs, defaultdict[str, list[Part]](list)
    for part, root in beginnings(ledger).items():
        if part in ledger.open:
            groups[root].append(part)
    for root, parts in groups.items():
        if not (group := _Group(ledger, _paths(ledger, parts))).paths:
            continue
        own = next((part for part in ledger.open if part.name == root and part not in parts), None)
        is_own_work = own and _size(own) > sum(map(_size, parts))
        text, path = group.change(start=1), group.paths[group.costliest]
        if other := max((part for part in parts if part.change in OF_INPUTS), key=_size, default=None):
            text = _with_other_inputs(text, other, group.costliest)
        site, keys = graphs.site_of(*path[-2:]), [key for each in group.paths.values() for key in each]
        if root in graphs.functions:
            text = f"its own code takes {own.times}" if own and is_own_work else f"it {text}"
            kind, text = CauseKind.PYTHON, f"{graphs.title(root, with_line=True)} has changed: {text}"
        else:
            operators = sum(p.head.count - p.base.count for p in group.paths if p.kind is PartKind.OPERATOR)
            count = f" ({abs(operators):.0f} {'more' if operators > 0 else 'fewer'} operators in all)"
            inputs = f" on {inputs_of(own.rows[0])}" if own and own.rows[0].dtypes else ""
            kind, text = CauseKind.OPERATOR, f"{root}{inputs} {text}{count if abs(operators) > 1 else ''}"
            own = None if is_own_work else own  # then its native code is a cause of its own
        seconds = ledger.extra(*ledger.claim({*parts, own}.__contains__))
        called = f"; it is called{where(site)}" if site.place else ""
        yield Lead(kind, name_of(root), text + called, seconds, functions=list(dict.fromkeys([root, *path, *keys])))


def _with_other_inputs(text: str, part: Part, costliest: Part) -> str:
    assert part.change
    before, after = part.other_inputs(part.change)
    inputs = f"gives {part.name} the {part.change} {after} instead of {before}"
    return f"{inputs}, and {text}" if _size(part) > _size(costliest) else text


def by_line(ledger: Ledger) -> Iterator[Lead]:
    """What a line of the user's has added or dropped by way of a function. Operators that it calls itself stay open."""
    graphs, groups = ledger.graphs, defaultdict[tuple[str, str], _Group](lambda: _Group(ledger))
    for part, path in _paths(ledger, ledger.open).items():
        # From the first function that has a name of its own.
        named = (key for key in path[1:] if key in graphs.functions and not graphs.functions[key].is_wrapper)
        if called := next((key for key in named if not key.endswith("<lambda>")), None):
            groups[path[0], called].paths[part] = path
    for (root, called), group in groups.items():
        part, before, after = group.costliest, graphs.base.counts[called], graphs.head.counts[called]
        path, parts = group.paths[part], list(group.paths)
        if graphs.functions[called].origin is Origin.OWN and not (before and after):
            parts += [own for own in ledger.open if own.kind is PartKind.PYTHON and own.name == name_of(called)]
        site = graphs.site_of(*path[path.index(called) - 1 :][:2])
        site = site.model_copy(update={"phase": graphs.site_of(*path[-2:]).phase})
        text = (
            f"is called {after} times instead of {before}" if before and after else f"is {'new' if after else 'gone'}"
        )
        text = f"{graphs.title(called)} {text}{where(site)}, and {'takes' if after > before else 'took'} "
        text += duration(abs(sum(each.head.seconds - each.base.seconds for each in parts)))
        if work := group.work(list(group.paths), path.index(called) + 1):
            text += f" in {work}"
        if root in graphs.functions and graphs.functions[root].origin is Origin.PACKAGE:
            text += f"; its caller is {graphs.title(root)}, whose own code is the same"
        kind = CauseKind.OPERATOR if max(parts, key=_size).kind is PartKind.OPERATOR else CauseKind.PYTHON
        yield Lead(kind, name_of(called), text, ledger.extra(*ledger.claim(set(parts).__contains__)), functions=path)
