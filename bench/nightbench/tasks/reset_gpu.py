"""The `reset-gpu` task."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from nightbench.tasks.cleanup import undo_leftovers
from nightbench.tasks.shared import Gpus

if TYPE_CHECKING:
    from nightbench.tasks.chain import Call


class ResetGpu(Gpus):
    """Undo tune-gpu.

    Example: reset-gpu --gpus 0
    """


def reset_gpu(options: ResetGpu, call: Call) -> object:
    from nightbench.machine.locks import standing_tuning
    from nightbench.machine.selection import select_gpus

    settings, console = call.runtime.settings, call.runtime.console
    chosen = select_gpus(call.runtime).gpus
    narrowed = call.runtime.driver.inventory().gpus and (settings.gpus or "CUDA_VISIBLE_DEVICES" in os.environ)
    uuids = {gpu.uuid for gpu in chosen}
    document = undo_leftovers(options, call, lambda e: e.kind == "gpu" and (not narrowed or e.data["uuid"] in uuids))
    for gpu in [] if options.plan else chosen:
        if note := standing_tuning(settings.lock_dir, gpu.uuid):
            console.warn(f"{gpu} stays tuned: {note.user} did that, and only their journal can undo it")
    return document
