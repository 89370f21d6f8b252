"""A driver that is not NVIDIA's takes its place, and nothing else changes."""

import pytest

from nightbench.model.driver import LOCKED_CLOCK, Driver, Gpu, Inventory, Limits, NotAvailable, Sensors

pytestmark = pytest.mark.in_process


class Acme(Driver):
    def __init__(self):
        self.locked = []

    def inventory(self):
        return Inventory([Gpu(0, "acme-0", "Acme One", 10**9)], "1.2")

    def variables(self, names):
        return {"ACME_CARDS": ",".join(names)}

    def limits(self, uuid):
        return Limits({100: [500, 750, 1000]}, 1000, None, None)

    def sensors(self, uuid):
        return Sensors(sm_mhz=self.locked[-1])

    def change(self, uuid, setting, value, run):
        if setting != LOCKED_CLOCK:
            raise NotAvailable(setting)
        self.locked.append(value)


@pytest.fixture
def acme(project):
    project.driver = Acme()
    return project.driver


def test_its_card_is_tuned_given_to_the_case_sampled_and_restored(project, acme):
    suite = project.script_suite("show", "import os; print('on', os.environ['ACME_CARDS'])")
    run = project.bench(*suite, "--tune", "require", "--json").expect(0).json
    assert (run["machine"]["driver"], run["machine"]["gpus"][0]["name"]) == ("1.2", "Acme One")
    assert (run["machine"]["clock_policy"], run["cases"][0]["clock_mhz"]) == ("locked clock 750 MHz", 750)
    assert "on acme-0" in project.log_of(run)
    assert acme.locked == [750, None]


def test_its_tuning_lasts_until_it_is_reset(project, acme):
    project.invoke("tune-gpu", "--clock", "510").expect(0, "snapped to the nearest, 500 MHz")
    assert acme.locked == [500]
    project.invoke("reset-gpu").expect(0)
    assert acme.locked == [500, None]
