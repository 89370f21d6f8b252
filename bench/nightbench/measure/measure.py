"""Measures prepared sides under one clock lock, and stores each as a run."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from statistics import median

from nightbench.base.cpus import usable_cpus
from nightbench.base.errors import BadInput, Failure
from nightbench.base.files import short_digest
from nightbench.base.masking import withheld_note
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.access import fetch_newest
from nightbench.history.store import OpenRun
from nightbench.machine.cores import exclusive_cores
from nightbench.machine.host import claim_cpus
from nightbench.machine.selection import Selection, holding
from nightbench.machine.tuning import EarlierRuns, tuned
from nightbench.measure.cases import CaseRunner
from nightbench.measure.own_code.check import witnesses
from nightbench.measure.own_code.loaded import Witness
from nightbench.measure.resume import skip_finished
from nightbench.measure.runs import Runs
from nightbench.measure.servers import Servers
from nightbench.measure.sides import Side
from nightbench.model.run import Run, Status
from nightbench.model.verdict import IsClear, Verdict

_FETCHED, _MOST_READ = 3, 200
_USUAL_OF, _FEWEST_FOR_USUAL = 9, 2


def measure(sides: Sequence[Side], runs: Runs, is_clear: IsClear | None = None) -> list[Verdict]:
    """Two sides are also compared, until `is_clear` says so of each case."""
    runtime, verdicts = sides[-1].runtime, []
    with runs.of(sides), closing(runtime.guard.forks):
        # After the slow downloads, and before the upload: the GPUs are held for as short a time as can be.
        runtime.console.step(f"Pairs of {sides[0].label} and {sides[1].label}" if runs.purpose else "Machine")
        _name_withheld_variables(sides[-1])
        with on_the_machine(sides) as placed, closing(Servers(placed)) as servers:
            runs.note_cards(placed)
            runners = [_runner(*both, servers) for both in zip(runs.opened, witnesses(placed), strict=True)]
            if sides[0].plan.request.skip_finished:
                skip_finished(runs.opened, sides)
            for runner in () if runs.purpose else runners:
                runner.run_unfinished()
            if len(runners) == 2:
                from nightbench.measure.rounds import Pairing  # NumPy is slow to import

                verdicts = runs.opened[1].record.verdicts = Pairing(runners, is_clear).compare()
            for run in runs.opened:
                run.finish(runtime.console.warnings)
    return verdicts


def _name_withheld_variables(side: Side) -> None:
    to_all = set.intersection(*({*case.suite.file.secrets, *case.suite.file.env} for case in side.plan.cases))
    if note := withheld_note([*side.environment.interpreter.secrets, *to_all], "the cases"):
        side.runtime.console.say(f"{note}. To pass one on, list it in the suite's `secrets`")


@contextmanager
def on_the_machine(sides: Sequence[Side]) -> Iterator[list[Side]]:
    """Takes and tunes the cards, and takes the pinned cores. Yields the sides, each placed on those that it got."""
    runtime, wanted = sides[-1].runtime, _on_the_same_cards(sides)
    whole = next((selection for selection in wanted if selection.spares), Selection.union(wanted))
    cases = [(case.suite.pinning, side.placement.device_for(case)) for side in sides for case in side.plan.runnable]
    used = {cpu for pinning, device in set(cases) if device == "cpu" for cpu in pinning.cpus or usable_cpus()}
    with tuned(whole, runtime, earlier_runs(runtime)) as (taken, tunings), ExitStack() as held:
        held.enter_context(exclusive_cores({cpu for pinning, _ in set(cases) for cpu in pinning.cpus}, runtime))
        held.enter_context(holding(_foreign_cards(sides), runtime, "make another card visible"))
        claim = claim_cpus(used, runtime, held) if used else None
        yield [
            side.placed(selection=selection.within(taken.gpus), tunings=tunings, cpu_claim=claim)
            for side, selection in zip(sides, wanted, strict=True)
        ]


def _foreign_cards(sides: Sequence[Side]) -> dict[str, str]:
    """The locks of AMD's and Intel's. Where torch gives no id, all cards of a model count as one."""
    used = (side for side in sides if any(side.placement.device_for(case) != "cpu" for case in side.plan.runnable))
    cards = filter(None, (side.placement.foreign_card for side in used))
    return {str(card.device_name): f"card-{short_digest([card.device_id or card.device_name])}" for card in cards}


def _on_the_same_cards(sides: Sequence[Side]) -> list[Selection]:
    """Two cards of one model differ by a few percent, which must not read as a difference between the sides."""
    head = sides[-1].placement.selection
    wanted = [head if _may_move(side, head) else side.placement.selection for side in sides]
    if all(selection == head or not selection.gpus for selection in wanted):
        return wanted
    fixed = [gpu for selection in wanted if not selection.spares for gpu in selection.gpus]
    return [selection.within(fixed or head.gpus) for selection in wanted]


def _may_move(side: Side, head: Selection) -> bool:
    """Whether it repeats a run that took whichever card was free, and the head is held to another of that model."""
    stored, own = side.plan.request.repeats, side.placement.selection
    if not stored or head.spares or own.has_mig or head.has_mig or side.placement.in_container is not None:
        return False
    was_free = all(gpu.was_any_free for gpu in stored.run.machine.gpus)
    return was_free and bool(own.gpus) and [gpu.name for gpu in own.gpus] == [gpu.name for gpu in head.gpus]


def earlier_runs(runtime: Runtime) -> EarlierRuns:
    """Of a remote history, only the newest runs on this machine's models are fetched. A plan fetches none."""

    @cache
    def fetch() -> None:
        models = {gpu.name for gpu in runtime.driver.inventory().gpus}
        try:
            fetch_newest(_FETCHED, lambda run: any(model in run.hardware for model in models), runtime)
        except Failure as failure:
            runtime.console.warn(f"the history cannot be read, so the clocks of its runs are unknown: {failure}")

    def runs() -> Iterator[Run]:
        if runtime.guard.journal and not runtime.settings.offline:
            fetch()
        for folder in reversed(store.run_folders(runtime.settings.results)):
            with suppress(BadInput):
                yield store.read_run(folder)

    return runs


def _runner(run: OpenRun, witness: Witness, servers: Servers) -> CaseRunner:
    side = witness.side
    if side.placement.selection.gpus and not any(tuning.sm_mhz for tuning in side.placement.tunings.values()):
        side = side.placed(usual_clocks=_usual_clocks(run.record, earlier_runs(side.runtime)))
    return CaseRunner(run, side, witness, servers)


def _usual_clocks(run: Run, earlier: EarlierRuns) -> dict[str, float]:
    """By the case's title: the SM clock at which it ran lately on such cards, where no clock holds them."""
    titles = {case.key: case.title for case in run.cases}
    clocks: dict[str, list[float]] = {title: [] for title in titles.values()}
    for other in itertools.islice(earlier(), _MOST_READ):
        for case in other.cases if other.hardware() == run.hardware() else ():
            if case.clock_mhz and case.status is Status.OK and not case.pair and (title := titles.get(case.key)):
                clocks[title].append(case.clock_mhz)
        if all(len(seen) >= _USUAL_OF for seen in clocks.values()):
            break
    return {title: median(seen[:_USUAL_OF]) for title, seen in clocks.items() if len(seen) >= _FEWEST_FOR_USUAL}
