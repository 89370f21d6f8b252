"""Causes in what torch.compile did. Each moves work between generated code and operators, and claims both."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from nightbench.judge.causes.parts import Lead, Ledger, Part, counted, differing

_MOST_NAMED = 3


def _follows_from_compiling(part: Part) -> bool:
    return part.kind in ("generated", "wrapper", "compiling") or part.change is not None


def recompiles(ledger: Ledger) -> Iterator[Lead]:
    """Compiling in the timed calls, or so often before them that dynamo gave up."""
    faster, slower = (ledger.base, ledger.head)[:: ledger.sign]
    before, after = ledger.compiler("recompiles", [])[:: ledger.sign]
    known = {(entry["file"], entry["name"]): entry["failed_guards"] for entry in before}
    more = [entry for entry in after if entry["failed_guards"] > known.get((entry["file"], entry["name"]), 0)]
    goes_on = slower.get("compiles_in_calls") and not faster.get("compiles_in_calls")
    if not (goes_on or more):
        return
    name = more[0]["name"] if more else "torch.compile"
    subject = f"{name} at {more[0]['file']}:{more[0]['line']}" if more else "the compiled code"
    graphs = "{1} graphs instead of {0}".format(*ledger.compiler("graphs"))
    text = f"{subject} {'is' if ledger.sign > 0 else 'is no longer'} recompiled"
    text += (" while it is timed" if goes_on else f", {graphs}") + (f" ({more[0]['reason']})" if more else "")
    claimed = ledger.claim(lambda part: _follows_from_compiling(part) or part.name == name)
    yield Lead("recompile", name, text, ledger.seconds_of(claimed), is_fact=True)


def _unmatched(breaks: list[dict[str, Any]], others: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """An edit moves a break's line, and a release rewords its reason, so it is known by its line of source."""

    def identity(entry: dict[str, Any]) -> tuple[str, str]:
        return entry["file"], entry["source"]

    known = Counter(map(identity, others))
    for entry in breaks:
        known[identity(entry)] -= 1
        if known[identity(entry)] < 0:
            yield entry


def graph_breaks(ledger: Ledger) -> Iterator[Lead]:
    before, after = ledger.compiler("graph_breaks", [])[:: ledger.sign]
    if len(after) <= len(before):
        return
    first, *others = _unmatched(after, before)
    place = f"{first['file']}:{first['line']}" if first["file"] else ""
    at = f" at {place}" if place else ""
    text = f"a new graph break{at}" if ledger.sign > 0 else f"the graph break{at} is gone"
    text += f" ({first['reason']})" + (f", and {len(others)} more" if others else "")
    # Dynamo's checks before each graph run in the frame of the function that breaks.
    claimed = ledger.claim(lambda part: _follows_from_compiling(part) or part.name == first["function"])
    yield Lead("graph-break", place or first["reason"], text, ledger.seconds_of(claimed), is_fact=True)


def cuda_graphs(ledger: Ledger) -> Iterator[Lead]:
    before, after = ledger.compiler("cuda_graphs", False)
    if after - before == -ledger.sign:
        claimed = ledger.claim(lambda part: part.kind != "operator" or part.change)
        text = f"CUDA graphs are {'now' if after else 'no longer'} used"
        yield Lead("setting", "CUDA graphs", text, ledger.seconds_of(claimed), is_fact=True)


def generated_code(ledger: Ledger) -> Iterator[Lead]:
    old, new = ledger.compiler("digest", None)
    if old == new or any(part.kind == "generated" and part not in ledger.open for part in ledger.parts):
        return  # an earlier cause has brought the change about
    claimed = ledger.claim(lambda part: part.kind in ("generated", "wrapper") or part.change)
    operators = [part for part in claimed if part.change in ("new", "count") and ledger.extra(part) > 0]
    outside = [part.name for part in operators[:_MOST_NAMED] if ledger.sign > 0 and "::" in part.name]
    if old and new:
        counts = [(noun, *ledger.compiler(f"{noun}s")) for noun in ("kernel", "loop", "buffer")]
        moved = [f"{counted(now, noun)} instead of {then}" for noun, then, now in counts if now != then]
        is_split = any(now > then for _, then, now in counts)
        text = "the generated code changed" + " and fuses less" * is_split + "".join(f", {said}" for said in moved)
    else:
        text = "the code is now compiled into fused kernels" if new else "no fused kernel is generated any more"
    if outside:
        text += f"; more time goes to {', '.join(outside)}"
    config = differing(ledger.base.get("config", {}), ledger.head.get("config", {}))
    if 0 < len(config) <= _MOST_NAMED:
        text += f" ({', '.join(f'{key} is {now!r} instead of {then!r}' for key, (then, now) in config.items())})"
    yield Lead("kernel", "generated code", text, ledger.seconds_of(claimed), is_fact=True)
