"""Simulated GPUs behind the real pynvml. Every test process gets them, so none can reach a real card."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
SETTINGS = ("persistence", "locked", "app_clock", "power_limit")
A100 = {"max_clock": 1410, "default_clock": 1095, "app_clock": 1095, "capability": 80}
H100 = {"max_clock": 1980, "default_clock": 1980, "app_clock": 1980, "capability": 90}
T4 = {"max_clock": 1590, "default_clock": 585, "app_clock": 585, "capability": 75}
# Add these to a model to make it as moody as a real card.
HABITS = {"sinks_when_idle": 1, "boosts": 1, "lag_ms": 400, "energy_step_ms": 100, "unloads": 1}
NOT_SUPPORTED, UNKNOWN_ERROR = 3, 999
# The start of a script that plays the first card's part.
ON_THE_CARD = """
    import json, os, pathlib, sys, time
    card = pathlib.Path(os.environ["NVML_SIMULATOR"], "0")

    def wait_for_samples(count):
        def taken():
            return int((card / "samples").read_text()) if (card / "samples").exists() else 0

        wanted = taken() + count
        while taken() < wanted:
            time.sleep(0.01)
"""


def uuid(index):
    return f"GPU-{index:08}-5151-5151-5151-515151515151"


def build_simulator(folder):
    """Compiles the library into folder/current and folder/old, and proves that it is the one that loads."""
    for name, flags in (("current", []), ("old", ["-DOLD_DRIVER"])):
        (folder / name).mkdir(parents=True)
        library = folder / name / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, HERE / "nvml_simulator.c"], check=True)
        proof = "import pynvml; pynvml._LoadNvmlLibrary(); assert pynvml.nvmlLib.nvmlSimulatorIsLoaded() == 5151"
        subprocess.run([sys.executable, "-c", proof], env={"LD_LIBRARY_PATH": str(library.parent)}, check=True)
    return folder


class Gpus:
    def __init__(self, folder):
        self.folder = folder
        self.count = 0
        folder.mkdir()
        self.set(None, driver=580)

    def add(self, *models):
        for model in models:
            (self.folder / str(self.count)).mkdir()
            self.set(self.count, **model, power_limit=400_000, power=60_000, temperature=35)
            self.count += 1
        self.set(None, count=self.count)

    def path(self, index, name):
        return self.folder / ("" if index is None else str(index)) / name

    def set(self, index, **values):
        for name, value in values.items():
            fresh = self.path(index, "fresh")
            fresh.write_text(str(value))
            fresh.replace(self.path(index, name))

    def get(self, index, name):
        path = self.path(index, name)
        return int(path.read_text()) if path.exists() else 0

    def fail(self, index, function, error):
        self.set(index, **{f"fail.nvmlDevice{function}": error})

    def settings(self):
        return [{name: self.get(index, name) for name in SETTINGS} for index in range(self.count)]
