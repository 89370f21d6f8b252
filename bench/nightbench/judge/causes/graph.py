"""Who calls whom on the two sides, and where a difference in the number of calls begins."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from nightbench.model.evidence import Calls, Evidence, Origin, Site

_MOST_LINES = 80  # of a diff


class Graph:
    """Of one side. One wrapper serves many functions, so it counts as their caller only if it is among the `edited`."""

    def __init__(self, calls: Calls | None, sources: Iterable[tuple[str, str]], edited: Collection[str]) -> None:
        self.functions, self.sites = (calls.functions, calls.sites) if calls else ({}, [])
        self.sources, self.counts = dict(sources), Counter[str]()
        self.callers: dict[str, Counter[str]] = defaultdict(Counter)
        self.sites_of: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)  # by the caller and the callee
        for direct, unwrapped, callee, site, count in calls.edges if calls else ():
            caller = direct if direct in edited else unwrapped
            self.counts[callee] += count
            self.callers[callee][caller] += count
            self.sites_of[caller, callee][site] += count

    def site(self, number: int | None) -> Site:
        return self.sites[number] if number is not None and 0 <= number < len(self.sites) else Site()


class Graphs:
    """Both are empty unless both sides have counted their calls."""

    def __init__(self, base: Evidence, head: Evidence) -> None:
        old, new = base.call_graph, head.call_graph
        if not (old and new and old.has_qualified_names == new.has_qualified_names):
            old = new = None
        before, after = (calls.functions if calls else {} for calls in (old, new))
        # The functions of libraries that both sides run, each with other code.
        self.edited = {key for key, f in after.items() if f.is_of_a_library and before.get(key, f).digest != f.digest}
        self.base, self.head = Graph(old, base.sources, self.edited), Graph(new, head.sources, self.edited)
        self.functions = before | after

    def growth(self, key: str) -> int:
        return self.head.counts[key] - self.base.counts[key]

    def path_to(self, key: str) -> list[str]:
        """Follows the added calls of `key`, or those that are gone, back to a caller that is not called more itself.

        That is where the change begins, and the path's first. It is empty if the counts do not differ.
        """
        more, fewer = (self.head, self.base) if self.growth(key) > 0 else (self.base, self.head)
        paths, seen = [[key]] if self.growth(key) else [], set()
        while paths:
            path = paths.pop()
            first = path[0]
            if more.counts[first] <= fewer.counts[first]:
                return path
            if first not in seen:
                seen.add(first)
                callers = [caller for caller, _ in (more.callers[first] - fewer.callers[first]).most_common()]
                paths += [[caller, *path] for caller in reversed(callers) if caller not in seen]
        return []

    def site_of(self, caller: str, callee: str) -> Site:
        """Where the calls between the two differ most. An edit moves a line, so it is known by its source."""
        more, fewer = (self.head, self.base) if self.growth(callee) >= 0 else (self.base, self.head)
        before: Counter[tuple[str, str]] = Counter()
        for number, count in fewer.sites_of[caller, callee].items():
            before[fewer.site(number).source, fewer.site(number).phase] += count
        sites = [(more.site(number), count) for number, count in more.sites_of[caller, callee].items()]
        return max(sites, key=lambda each: each[1] - before[each[0].source, each[0].phase], default=(Site(), 0))[0]

    def title(self, key: str, with_line: bool = False) -> str:
        """As in `Linear.forward() in torch/nn/modules/linear.py`. An operator's is its name."""
        if not (function := self.functions.get(key)):
            return key
        if function.origin is Origin.GENERATED:
            return "the generated code"
        line = f":{function.line}" if with_line or function.origin is Origin.OWN else ""
        return f"{name_of(key)}() {'at' if line else 'in'} {file_of(key)}{line}"

    def diff(self, key: str, followers: Sequence[str]) -> str:
        """Of an edited function, with those `followers` that only one side runs: code may have moved there."""
        if not (key in self.edited and key in self.base.sources and key in self.head.sources):
            return ""
        moved = [other for other in followers if other != key and file_of(other) == file_of(key)]
        old, new = (
            "\n".join(side.sources.get(k, "") for k in [key, *moved] if k == key or k not in other.functions)
            for side, other in ((self.base, self.head), (self.head, self.base))
        )
        lines = diff_lines(old, new, file_of(key), context=2)
        # Comments are left out of the source, so the numbers of its lines would mislead.
        shown = [f"@@ {name_of(key)} @@" if line.startswith("@@") else line for line in lines]
        more = [f"@@ and {len(shown) - _MOST_LINES} more lines @@"] if shown[_MOST_LINES:] else []
        return "\n".join([*shown[:_MOST_LINES], *more])


def diff_lines(old: str, new: str, file: str, context: int) -> list[str]:
    names = f"base/{file}", f"head/{file}"
    return list(difflib.unified_diff(old.splitlines(), new.splitlines(), *names, n=context, lineterm=""))


def file_of(key: str) -> str:
    return key.rpartition(":")[0]


def name_of(key: str) -> str:
    """Of a function or an operator."""
    return key if "::" in key else key.rpartition(":")[2]
