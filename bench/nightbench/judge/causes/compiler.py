"""Causes in what torch.compile did and how long that took, and in the settings of the process.

A change in compiling moves work between generated code and operators, so its cause claims both.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from nightbench.base.words import counted, figure, listed
from nightbench.judge.causes.parts import LEAST_SHARE, MOST_NAMED, Change, Lead, Ledger, Part, differing
from nightbench.judge.cold_pairs import compile_phases
from nightbench.model.evidence import Compiler, CompilerEvent, PartKind
from nightbench.model.run import CaseRecord
from nightbench.model.verdict import Cause, CauseKind

_NO_BEARING = re.compile(r"timeout|(^|[._])(log|debug|trace|verbose|test|cache|profil|dump|aot_inductor)")
_OF_ONE_DEVICE = {
    "cpu": re.compile(r"config\.cpp[._]|mkldnn"),
    "cuda": re.compile(r"triton|cuda|cutlass|rocm|nvgemm|xpu"),
}
_PHASES = {
    "tracing": "tracing, by dynamo,",
    "autograd": "autograd's tracing",
    "inductor": "inductor",
    "native": "the native compiler",
    "backend": "the rest of the backend",
}


def _seconds_of_compiling(ledger: Ledger, function: str | None) -> float:
    """Claims all that follows from compiling the function. Dynamo's checks run in that function's own frame."""
    outside = (PartKind.OPERATOR, PartKind.PYTHON, PartKind.FUNCTION)
    return ledger.extra(*ledger.claim(lambda part: part.kind not in outside or part.change or part.name == function))


def _more_recompiled(before: Compiler, after: Compiler) -> CompilerEvent | None:
    """The first function that fails more guards than it did."""
    known = {(old.file, old.name): old.failed_guards for old in before.recompiles}
    return next((new for new in after.recompiles if new.failed_guards > known.get((new.file, new.name), 0)), None)


def graph_breaks(ledger: Ledger) -> Iterator[Lead]:
    before, after = ledger.faster.compiler.graph_breaks, ledger.slower.compiler.graph_breaks
    if len(after) <= len(before):
        return
    # An edit moves a break's line, and a release rewords its reason, so it is known by its line of source.
    known, added = Counter((old.file, old.source) for old in before), []
    for new in after:
        known[new.file, new.source] -= 1
        if known[new.file, new.source] < 0:
            added.append(new)
    first, *others = added
    place = f"{first.file}:{first.line}" if first.file else ""
    at = f" at {place}" if place else ""
    text = f"a new graph break{at}" if ledger.is_slowdown else f"the graph break{at} is gone"
    text += f" ({first.reason}), and {len(others)} more" if others else f" ({first.reason})"
    seconds = _seconds_of_compiling(ledger, first.function)
    yield Lead(CauseKind.GRAPH_BREAK, place or first.reason, text, seconds, is_fact=True)


def recompiles(ledger: Ledger) -> Iterator[Lead]:
    """Compiling in the timed calls, or so often before them that dynamo gave up."""
    goes_on = ledger.slower.compiles_in_calls and not ledger.faster.compiles_in_calls
    graphs = f", {ledger.head.compiler.graphs} graphs instead of {ledger.base.compiler.graphs}"
    text = f"{'is' if ledger.is_slowdown else 'is no longer'} recompiled{' while it is timed' if goes_on else graphs}"
    if again := _more_recompiled(ledger.faster.compiler, ledger.slower.compiler):
        name, text = again.name, f"{again.name} at {again.file}:{again.line} {text} ({again.reason})"
    elif goes_on:
        name, text = "torch.compile", f"the compiled code {text}"
    else:
        return
    yield Lead(CauseKind.RECOMPILE, name, text, _seconds_of_compiling(ledger, name), is_fact=True)


def cuda_graphs(ledger: Ledger) -> Iterator[Lead]:
    if ledger.faster.compiler.cuda_graphs and not ledger.slower.compiler.cuda_graphs:
        claimed = ledger.claim(lambda part: part.kind is not PartKind.OPERATOR or part.change)
        text = f"CUDA graphs are {'no longer' if ledger.is_slowdown else 'now'} used"
        yield Lead(CauseKind.SETTING, "CUDA graphs", text, ledger.extra(*claimed), is_fact=True)


def generated_code(ledger: Ledger) -> Iterator[Lead]:
    old, new = ledger.base.compiler, ledger.head.compiler
    if old.digest == new.digest or any(p.kind is PartKind.GENERATED and p not in ledger.open for p in ledger.parts):
        return  # an earlier cause has brought the change about
    # Around the same number of graphs, the compiler's own Python has its own reasons to change.
    around = () if old.graphs == new.graphs and old.digest and new.digest else (PartKind.WRAPPER, PartKind.FUNCTION)
    claimed = ledger.claim(
        lambda p: p.kind in (PartKind.GENERATED, *around) or (p.kind is PartKind.OPERATOR and p.change)
    )
    if old.digest and new.digest:
        text = _describe_code(ledger)
    else:
        text = "the code is now compiled into fused kernels" if new.digest else "no fused kernel is generated any more"
    grown = [part.name for part in claimed if part.change in (Change.NEW, Change.COUNT) and ledger.extra(part) > 0]
    if ledger.is_slowdown and (operators := [name for name in grown[:MOST_NAMED] if "::" in name]):
        text += f"; more time goes to {', '.join(operators)}"
    if config := _changed_config(ledger):
        text += f" ({listed(config.values(), MOST_NAMED)})"
    # Each release of torch words its code a little differently.
    is_news = ledger.base.libraries == ledger.head.libraries or (old.kernels, old.loops) != (new.kernels, new.loops)
    yield Lead(CauseKind.KERNEL, "generated code", text, ledger.extra(*claimed), is_fact=is_news)


def _describe_code(ledger: Ledger) -> str:
    old, new, text = ledger.base.compiler, ledger.head.compiler, "the generated code changed"
    counts = [(noun, getattr(old, f"{noun}s"), getattr(new, f"{noun}s")) for noun in ("kernel", "loop", "buffer")]
    if ledger.is_slowdown and any(now > then for _, then, now in counts):
        text += " and fuses less"
    if vectors := ledger.other_builds.get("inductor's vector instructions"):
        text += f", with the vector instructions {vectors[1]} instead of {vectors[0]}"
    text += "".join(f", {counted(now, noun)} instead of {then}" for noun, then, now in counts if now != then)
    for words, one, other in (("no longer calls", old, new), ("now calls", new, old)):
        if other.helpers and (names := [name for name in one.helpers if name not in other.helpers]):
            text += f"; it {words} {listed(names, MOST_NAMED)}"
    return text


def _changed_config(ledger: Ledger) -> dict[str, str]:
    """What may bear on this device's code. Of a release's many new settings, only those of its code generator."""
    old, new, device = ledger.base.config, ledger.head.config, ledger.head.device
    changed = {key: f"{key} is {now!r} instead of {then!r}" for key, (then, now) in differing(old, new).items()}
    modules = [{key.partition(".config.")[0] for key in side} for side in (old, new)]
    alone = {key: f"{key} is new, at {value!r}" for key, value in new.items() if key not in old and value}
    alone |= {key: f"{key} is gone" for key, value in old.items() if key not in new and value}

    def may_bear(key: str) -> bool:
        is_elsewhere = any(pattern.search(key) for name, pattern in _OF_ONE_DEVICE.items() if name != device)
        is_imported = key in changed or all(key.partition(".config.")[0] in side for side in modules)
        return is_imported and not (is_elsewhere or _NO_BEARING.search(key))

    texts = changed | alone
    keys, own = list(filter(may_bear, texts)), _OF_ONE_DEVICE.get(device, _OF_ONE_DEVICE["cuda"])
    if len(keys) > MOST_NAMED:
        keys = list(filter(own.search, keys)) or [key for key in keys if key in changed]
    return {key: texts[key] for key in keys}


def compiler_config(ledger: Ledger) -> Iterator[Lead]:
    """Where no other code is generated. Only trying each value shows which matters, and that is `bisect`'s work."""
    old, new = ledger.base.compiler, ledger.head.compiler
    changed = {key: text for key, text in _changed_config(ledger).items() if not (old.digest and "config.cpp." in key)}
    if changed and (old.graphs or new.graphs) and old.digest == new.digest:
        yield Lead(CauseKind.SETTING, next(iter(changed)), listed(changed.values(), MOST_NAMED), 0.0, is_fact=True)


def process_settings(ledger: Ledger) -> Iterator[Lead]:
    """One cause for all that differ, since a variable shows again in the setting that it sets."""
    base, head = ledger.base, ledger.head
    changed = differing(base.settings, head.settings)
    may_be_torch = not changed and base.libraries != head.libraries  # another torch is as likely as a variable
    if base.variables is not None and head.variables is not None:
        unset = dict.fromkeys([*base.variables, *head.variables], "unset")
        changed |= differing(unset | base.variables, unset | head.variables)
    if not changed:
        return
    name = next(iter(changed))
    text = ", and ".join([f"{key} is {now} instead of {then}" for key, (then, now) in changed.items()][:MOST_NAMED])
    if name == "threads":
        text = f"the number of {text}"

    def follows(part: Part) -> bool:
        if part.change and (name == "mkldnn.enabled" or name.startswith("cudnn.")):  # these choose other operators
            return True
        if part.kind is PartKind.OPERATOR:
            return part.change in (None, Change.KERNELS, Change.LAUNCHES)
        # Inductor writes the number of threads into its code.
        return ledger.is_same_code(part) or (part.kind is PartKind.GENERATED and name in ("threads", "usable_cores"))

    if not may_be_torch:
        ledger.claim(follows)
    yield Lead(CauseKind.SETTING, name, text, 0.0 if may_be_torch else None, is_fact=True)


def more_graphs(base: Compiler, head: Compiler) -> Iterator[Cause]:
    """A cause of a longer compile time."""
    if head.graphs <= base.graphs:
        return
    text, name = f"{counted(head.graphs, 'graph')} are compiled instead of {base.graphs}", "graphs"
    breaks = {(old.file, old.source) for old in base.graph_breaks}
    if again := _more_recompiled(base, head):
        text, name = f"{text}: {again.name} at {again.file}:{again.line} is recompiled ({again.reason})", "recompiles"
    elif broken := next((new for new in head.graph_breaks if (new.file, new.source) not in breaks), None):
        text += f": a new graph break at {broken.file}:{broken.line} ({broken.reason})"
    yield Cause(CauseKind.COMPILE, name, text)


def phases(sides: Sequence[Sequence[CaseRecord]], is_slowdown: bool, only: str = "") -> Iterator[Cause]:
    """Splits a change in compile time by torch's own timers. `sides` are the base's processes and the head's."""
    timers = list(map(compile_phases, sides))
    if not all(timers):
        return
    names, sign = [only] if only else _PHASES, 1 if is_slowdown else -1
    seconds = {name: [side.get(name, 0) for side in timers] for name in names}
    more = {name: sign * (new - old) for name, (old, new) in seconds.items()}
    total = sum(extra for extra in more.values() if extra > 0)
    for name in sorted(more, key=lambda name: -more[name]):
        if total and (share := round(more[name] / total, 2)) >= LEAST_SHARE:
            old, new = (figure(round(value, 2)) for value in seconds[name])
            text = f"{_PHASES[name]} takes {new} s instead of {old} s"
            text += "" if only else f": {share:.0%} of the difference"
            yield Cause(CauseKind.COMPILE, name.replace("native", "native compiler"), text, share)
