"""What a case's details change about its flags."""

import types

import pytest

from nightbench.machine.watch import MachineWatch
from support.histories import as_case

BUSY = types.SimpleNamespace(finish=lambda: ({}, "others"))


@pytest.mark.parametrize(
    ("details", "flags"), [({"host_bound": True}, ["busy"]), ({"host_bound": False}, []), ({}, [])]
)
def test_a_busy_host_matters_on_a_gpu_only_to_a_host_bound_case(details, flags):
    judged, case = [], as_case(details=details | {"timed": [[1, 2]]})
    card = types.SimpleNamespace(finish=lambda timed: judged.append(timed) or {}, telemetry=dict, clock_mhz=900)
    MachineWatch([card], BUSY, True).finish(case)
    assert (list(case.flags), case.clock_mhz, judged) == (flags, 900, [[[1, 2]]])
