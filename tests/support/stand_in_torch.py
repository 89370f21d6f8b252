"""As much of torch as the probe and the load job use, for a GPU that is not there.

`install` puts it on a project's path. Its matrix products show on the NVML simulator.
"""

import atexit
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

__version__, _, _NAME = os.environ.get("STAND_IN_TORCH", "").partition(" ")
_BUILD = __version__.partition("+")[2]
float16 = "float16"
version = SimpleNamespace(git_version="0" * 40, cuda="13.0" if "cu" in _BUILD else None, hip="rocm" in _BUILD or None)
cuda = SimpleNamespace(
    is_available=lambda: "xpu" not in _BUILD,
    get_device_name=lambda: _NAME,
    get_device_capability=lambda: (8, 0),
    synchronize=lambda: time.sleep(0.01),
)
xpu = SimpleNamespace(is_available=lambda: "xpu" in _BUILD, get_device_name=lambda: _NAME)
cuda.get_device_properties = xpu.get_device_properties = lambda _: SimpleNamespace(uuid=os.environ.get("CARD", "a"))


def install(project, build, name):
    folder, release = project.folder / "stand-in", f"2.13.0+{build}"
    (metadata := folder / f"torch-{release}.dist-info/METADATA").parent.mkdir(parents=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {release}\n")
    shutil.copy(__file__, folder / "torch.py")
    project.env |= {"PYTHONPATH": str(folder), "STAND_IN_TORCH": f"{release} {name}"}


class _Ones:
    def __matmul__(self, other):
        return SimpleNamespace(sum=lambda: SimpleNamespace(item=lambda: 8**3))


def ones(*shape, device):
    return _Ones()


def randn(*shape, dtype, device):
    card = Path(os.environ["NVML_SIMULATOR"], str(int(os.environ["CUDA_VISIBLE_DEVICES"].split("-")[1])))

    def show(**values):
        for name, value in values.items():
            (card / name).write_text(str(value))

    show(pid_memory=1 << 30, pid=os.getpid(), memory=1 << 30, utilisation=100)
    atexit.register(show, utilisation=0, memory=0, pid=0)


def mm(left, right):
    pass


def get_num_threads():
    return 1
