import gc
import getpass
import os
import runpy
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import settings

from support.forking import ForkServer
from support.github import GitHub
from support.gpus import A100, HERE, build_simulator
from support.in_process import InProcess
from support.models import LAYOUTS, save_model
from support.project import Project
from support.quick_sides import import_torch_once
from support.s3 import S3Server
from support.servers import Hub, PackageIndex

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests run side by side, where threads that spin only take the other's core. Each new compile cache would also spend
# ten seconds on proving that the compiler knows this CPU.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
# The tests start thousands of Python processes. Without bytecode, each would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(HERE / "site"), os.environ.get("PYTHONPATH"))))
runpy.run_path(str(HERE / "site/sitecustomize.py"))
# Under nohup or `&` these are ignored, and every child would inherit that.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # under xdist the long tests go first, so that no core idles at the end
        items.sort(key=_expected_length, reverse=True)
    for item in filter(_starts_real_processes, items):
        item.add_marker(pytest.mark.slow)
    gc.freeze()  # no collection needs to look through torch's modules again


def pytest_runtest_logfinish():
    """Nor through those that a test imports later. The worker's code collects often, and some tests run it here."""
    gc.collect()
    gc.freeze()


def _starts_real_processes(item):
    return "project" in item.fixturenames and not item.get_closest_marker("in_process")


def _expected_length(item):
    compiles = "shared_headers" in item.fixturenames
    return compiles, bool(item.get_closest_marker("slow")), _starts_real_processes(item)


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    return build_simulator(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="session")
def _fork_server(tmp_path_factory, simulator):
    server = ForkServer(Project(tmp_path_factory.mktemp("forks"), simulator).env)
    yield server
    server.close()


@pytest.fixture
def project(request, tmp_path, simulator, _fork_server):
    kind = InProcess if request.node.get_closest_marker("in_process") else Project
    project = kind(tmp_path, simulator, _fork_server)
    yield project
    project.end_processes()
    shutil.rmtree(project.cache, ignore_errors=True)


@pytest.fixture
def shared_headers(project):
    """Inductor keeps its precompiled headers under TMPDIR, and each test has a TMPDIR of its own."""
    usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    usual.mkdir(exist_ok=True)
    (project.tmp / usual.name).symlink_to(usual)


@pytest.fixture
def one_import(monkeypatch):
    import_torch_once(monkeypatch)


@pytest.fixture
def gpus(project):
    project.gpus.add(A100, A100)
    return project.gpus


@pytest.fixture(scope="session")
def _tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"), LAYOUTS["smollm2"])


@pytest.fixture
def model(_tiny_model, project):
    return shutil.copytree(_tiny_model, project.root / "tiny")


@pytest.fixture
def hub(project, _tiny_model):
    hub = Hub(project.folder / "hub")
    shutil.copytree(_tiny_model, hub.folder / "acme/tiny")
    project.env |= {"HF_ENDPOINT": hub.url, "CHECKPOINT_PATH": str(project.folder / "checkpoints")}
    yield hub
    hub.go_on.set()
    hub.close()


@pytest.fixture
def index(project):
    """Stands in for PyTorch's index under /whl, and for the user's usual one under /simple."""
    if (until_midnight := -time.time() % 86400) < 120:  # nightlies are named by today's date in UTC
        time.sleep(until_midnight + 1)
    index = PackageIndex(project.folder / "index")
    project.use_index(index)
    yield index
    index.close()
    shutil.rmtree(index.folder)


@pytest.fixture
def github(project):
    server = GitHub()
    project.env |= server.variables()
    yield server
    server.close()
    assert (server.fired, server.broken_rules) == ([], [])


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def bucket(project, _s3_server):
    project.env |= _s3_server.variables()
    return _s3_server.new_bucket()


@pytest.fixture(params=["uv", pytest.param("pip", marks=pytest.mark.slow)])
def installer(request, project):
    project.env["NIGHTBENCH_INSTALLER"] = request.param
    return request.param
