"""Which cards a run needs, by its flags and by the CUDA_VISIBLE_DEVICES of its suites and its env spec."""

import dataclasses
import os

from nightbench.base.errors import BadInput
from nightbench.guard.runtime import Runtime
from nightbench.machine.drivers import driver
from nightbench.machine.selection import VISIBLE, Selection, named_in, select_gpus
from nightbench.specs.documents import as_text
from nightbench.specs.envspec import EnvSpec
from nightbench.workloads.base import Case


def cards_of(case: Case) -> Selection | None:
    """Those that its suite's [env] names, if it does. None on a machine without any."""
    if (text := case.suite.file.env.get(VISIBLE)) is None or not driver.inventory().gpus:
        return None
    for name, value in case.params.items():
        text = text.replace(f"{{{name}}}", as_text(value))
    return named_in(text, f"{case.suite.path}: [env]")


def choose_gpus(cases: list[Case], runtime: Runtime, spec: EnvSpec | None = None) -> Selection:
    settings = runtime.settings
    # A command may use several GPUs, if the user has said which are theirs. Our workloads say how many.
    has_commands = not all(case.workload.needs_torch for case in cases)
    count = max((case.workload.gpu_count(case) for case in cases), default=1)
    selection = select_gpus(settings, runtime.console, has_commands and VISIBLE in os.environ, count)
    if settings.device == "cpu" or not driver.inventory().gpus:
        return selection
    is_named = bool(settings.gpus) or ":" in settings.device
    asked = [(case, cards) for case in cases if (cards := cards_of(case)) is not None]
    wanted = Selection.union([cards for _, cards in asked])
    if is_named or VISIBLE in os.environ:
        allowed = selection if is_named else select_gpus(settings, runtime.console, all_visible=True)
        for case, cards in asked:
            _require_among(allowed, cards, case)
    hides_all = asked and len(asked) == len(cases) and not wanted.gpus
    if hides_all or (wanted.gpus and not is_named):
        return wanted
    if spec and VISIBLE in spec.file.env and not is_named and VISIBLE not in os.environ:
        named = named_in(spec.file.env[VISIBLE], f"{spec.path}: [env]")
        return named if has_commands else dataclasses.replace(named, gpus=named.gpus[:count], names=named.names[:count])
    return dataclasses.replace(selection, may_be_a_client=has_commands)


def _require_among(allowed: Selection, cards: Selection, case: Case) -> None:
    if not set(cards.names) <= set(allowed.names):
        raise BadInput(
            f"{case.suite.path}: [env] {VISIBLE} puts the case on {', '.join(map(str, cards.gpus))}, but this run has "
            f"{', '.join(map(str, allowed.gpus)) or 'no GPU'}. Remove it from the suite, or name that card with --gpus"
        )
