"""One cause for all that follows from one call: a library's function or operator that changed, or a new line."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from nightbench.base.words import counted, listed
from nightbench.judge.causes.graph import Graphs, name_of
from nightbench.judge.causes.parts import MOST_NAMED, OF_CALLS, OF_INPUTS, Lead, Ledger, Part, duration, totals
from nightbench.model.evidence import Origin, PartKind
from nightbench.model.verdict import CauseKind

_NOTABLE = 0.1  # of what a group's costliest part has gained or lost
_Paths = dict[Part, list[str]]  # parts that are called more or less often, each with the calls that lead to it


def _size(part: Part) -> float:
    return abs(part.head.seconds - part.base.seconds)


def _paths(ledger: Ledger, parts: Sequence[Part]) -> _Paths:
    return {part: path for part in parts if part.change in OF_CALLS and (path := ledger.graphs.path_to(part.name))}


def _costliest(parts: Collection[Part]) -> Part:
    """Samples spread over many functions, so this is an operator or a function by which kind has more time in all."""
    by_kind = ([part for part in parts if part.kind is kind] for kind in (PartKind.OPERATOR, PartKind.FUNCTION))
    return max(max(by_kind, key=lambda alike: (sum(map(_size, alike)), len(alike))), key=_size)


def _describe_work(graphs: Graphs, paths: _Paths, start: int) -> str:
    """What runs from the paths' step `start` on: a chain of functions, and the operators at its end."""

    def with_count(key: str) -> str:
        before, after = graphs.base.counts[key], graphs.head.counts[key]
        return graphs.title(key) + (f" ({counted(after, 'call')} instead of {before})" if before and after else "")

    first, chain = _costliest(paths), []
    for key in (key for key in paths[first][start:] if key in graphs.functions):
        if not graphs.functions[key].is_wrapper or key == first.name:
            chain.append(key)
        if graphs.functions[key].origin is Origin.STANDARD:  # what Python does in there is no news
            break
    one_sided = [key for key in chain[:-1] if not (graphs.base.counts[key] and graphs.head.counts[key])]
    outermost = {part: next((key for key in path[start:] if "::" in key), "") for part, path in paths.items()}
    seconds = totals((operator, _size(part)) for part, operator in outermost.items() if operator)
    if first.kind is not PartKind.OPERATOR or not seconds:
        return ", and so ".join(map(with_count, [*one_sided[-2:], *chain[-1:]]))
    operators = listed(map(with_count, sorted(seconds, key=lambda name: -seconds[name])), MOST_NAMED)
    return ", and so ".join([*map(with_count, (one_sided or chain)[:1]), operators])


def _describe_change(graphs: Graphs, paths: _Paths) -> str:
    """What the function or operator at the paths' start now does."""
    by_size = sorted(paths, key=_size, reverse=True)
    grown = {part: paths[part] for part in by_size if part.head.count > part.base.count}
    shrunk = {part: paths[part] for part in by_size if part.head.count < part.base.count}
    gained, lost = sum(map(_size, grown)), sum(map(_size, shrunk))
    if grown and shrunk and min(gained, lost) >= _NOTABLE * max(gained, lost):
        return f"now calls {_describe_work(graphs, grown, 1)} in place of {_describe_work(graphs, shrunk, 1)}"
    if grown and gained >= lost:
        return f"now also calls {_describe_work(graphs, grown, 1)}"
    return f"drops calls of {_describe_work(graphs, shrunk, 1)}"


def beginnings(ledger: Ledger) -> dict[Part, str]:
    """For each part that has one: the edited function, or the operator on the same inputs, where its change begins."""
    graphs, paths = ledger.graphs, _paths(ledger, ledger.parts)
    by_name, roots = {part.name: part for part in ledger.parts}, {path[0] for path in paths.values()}

    def outermost(part: Part) -> str | None:
        row = part.distinct_row
        called = row.within or row.name
        callers = [key for key in graphs.head.callers[called] if row.site in graphs.head.sites_of[key, called]]
        edited = (key for key in callers if key in roots and key in graphs.edited)
        unchanged = (name for name in (called, row.name) if name in roots and not by_name.get(name, part).change)
        return next(edited, None) or next(unchanged, None)

    found = {p: outermost(p) for p in ledger.parts if p.kind is PartKind.OPERATOR and p.change in OF_INPUTS}
    for part, (root, *_) in paths.items():
        if root in graphs.edited:
            found[part] = root
        elif "::" in root and root in by_name:
            found[part] = outermost(by_name[root])
    return {part: root for part, root in found.items() if root}


def in_libraries(ledger: Ledger) -> Iterator[Lead]:
    """One cause for each edited function of a library, and for each operator that now calls others."""
    graphs, groups = ledger.graphs, defaultdict[str, list[Part]](list)
    for part, root in beginnings(ledger).items():
        if part in ledger.open:
            groups[root].append(part)
    for root, parts in groups.items():
        if not (paths := _paths(ledger, parts)):
            continue
        own = next((part for part in ledger.open if part.name == root and part not in parts), None)
        is_own_work = own and _size(own) > sum(map(_size, parts))
        text, costliest = _describe_change(graphs, paths), _costliest(paths)
        other = max((part for part in parts if part.change in OF_INPUTS), key=_size, default=None)
        if other and other.change and _size(other) > _size(costliest):
            before, after = other.other_inputs(other.change)
            text = f"gives {other.name} the {other.change} {after} instead of {before}, and {text}"
        site, keys = graphs.site_of(*paths[costliest][-2:]), [key for path in paths.values() for key in path]
        if root in graphs.functions:
            text = f"its own code takes {own.times}" if own and is_own_work else f"it {text}"
            kind, text = CauseKind.PYTHON, f"{graphs.title(root, with_line=True)} has changed: {text}"
        else:
            operators = sum(p.head.count - p.base.count for p in paths if p.kind is PartKind.OPERATOR)
            count = f" ({abs(operators):.0f} {'more' if operators > 0 else 'fewer'} operators in all)"
            inputs = f" on {own.rows[0].inputs}" if own and own.rows[0].dtypes else ""
            kind, text = CauseKind.OPERATOR, f"{root}{inputs} {text}{count if abs(operators) > 1 else ''}"
            own = None if is_own_work else own  # then its native code is a cause of its own
        seconds = ledger.extra(*ledger.claim({*parts, own}.__contains__))
        text += f"; it is called{site.where}" if site.place else ""
        yield Lead(kind, name_of(root), text, seconds, functions=list(dict.fromkeys([root, *paths[costliest], *keys])))


def by_line(ledger: Ledger) -> Iterator[Lead]:
    """What a line of the user's has added or dropped by way of a function. Operators that it calls itself stay open."""
    graphs, groups = ledger.graphs, defaultdict[tuple[str, str], _Paths](dict)
    for part, path in _paths(ledger, ledger.open).items():
        # From the first function that has a name of its own.
        named = (key for key in path[1:] if key in graphs.functions and not graphs.functions[key].is_wrapper)
        if called := next((key for key in named if not key.endswith("<lambda>")), None):
            groups[path[0], called][part] = path
    for (root, called), paths in groups.items():
        before, after = graphs.base.counts[called], graphs.head.counts[called]
        path, parts = paths[_costliest(paths)], list(paths)
        if graphs.functions[called].origin is Origin.OWN and not (before and after):
            parts += [own for own in ledger.open if own.kind is PartKind.PYTHON and own.name == name_of(called)]
        site = graphs.site_of(path[path.index(called) - 1], called)
        site = site.model_copy(update={"phase": graphs.site_of(*path[-2:]).phase})
        state = "new" if after else "gone"
        text = f"called {after} times instead of {before}" if before and after else state
        text = f"{graphs.title(called)} is {text}{site.where}, and {'takes' if after > before else 'took'} "
        text += duration(abs(sum(each.head.seconds - each.base.seconds for each in parts)))
        if work := _describe_work(graphs, paths, path.index(called) + 1):
            text += f" in {work}"
        if root in graphs.functions and graphs.functions[root].origin is Origin.PACKAGE:
            text += f"; its caller is {graphs.title(root)}, whose own code is the same"
        kind = CauseKind.OPERATOR if max(parts, key=_size).kind is PartKind.OPERATOR else CauseKind.PYTHON
        yield Lead(kind, name_of(called), text, ledger.extra(*ledger.claim(set(parts).__contains__)), functions=path)
