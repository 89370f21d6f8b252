"""What a case's details change about its flags."""

import types

import pytest

from nightbench.machine.watch import MachineWatch

BUSY = types.SimpleNamespace(finish=lambda: ({}, {"busy": "others"}))


@pytest.mark.parametrize(
    ("details", "flags"), [({"host_bound": True}, ["busy"]), ({"host_bound": False}, []), ({}, [])]
)
def test_a_busy_host_matters_on_a_gpu_only_to_a_host_bound_case(details, flags):
    card = types.SimpleNamespace(finish=lambda timed: ({"timed": timed}, {}))
    telemetry, found = MachineWatch([card], BUSY, True).finish(details | {"timed": [[1, 2]]})
    assert (list(found), telemetry["gpus"]) == (flags, [{"timed": [[1, 2]]}])
