"""Specs that start from a venv, a conda environment or an image."""

import json
import os
import signal
import subprocess
import sys
from importlib import metadata

import pytest
from uv import find_uv_bin

from support import needs
from support.channels import FAMILY, bench, packages, stock, write_spec
from support.gpus import HERE, uuid
from support.project import wait_until
from support.wheels import add_wheel, nightly


def install(prefix, *wheels):
    uv = [find_uv_bin(), "pip", "install", "--quiet", "--no-cache", "--no-config", "--no-index"]
    subprocess.run([*uv, "--python", prefix / "bin/python", *wheels], check=True, env={})


def snapshot(prefix):
    return {path: path.read_bytes() for path in prefix.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def tool_wheel(folder):
    entry_point = {"tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main"}
    return add_wheel(folder, "tool", "1.0", code="import sys\ndef main(): print('in', sys.prefix)", files=entry_point)


def assert_clone_works(project, index, prefix, base):
    install(prefix, add_wheel(project.folder / "wheels", "torch", "2.10.0"), tool_wheel(project.folder / "wheels"))
    before = snapshot(prefix)
    stock(index, 0)
    script = "import subprocess, tool; subprocess.run(['tool'], check=True); open(tool.__file__, 'a').write('#')"
    write_spec(project, script=script, torch=FAMILY, **{"from": base})
    result = bench(project)
    assert packages(result)["torch"] == nightly("2.15.0", 0)
    assert f"in {project.cache}/temporary" in project.log_of(result.json)
    assert snapshot(prefix) == before
    assert not project.leftovers()


@pytest.mark.slow
@pytest.mark.in_process
def test_a_venv_is_copied_and_left_unchanged(project, index, installer):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.root / "my venv"], check=True)
    assert_clone_works(project, index, project.root / "my venv", "venv:my venv")
    write_spec(project, **{"from": "venv:my venv"})
    assert packages(bench(project))["torch"] == "2.10.0"


@pytest.mark.slow
@pytest.mark.in_process
def test_a_real_micromamba_environment_is_cloned_and_left_unchanged(project, index):
    project.env |= {"MAMBA_ROOT_PREFIX": str(project.folder / "mamba"), "MAMBA_EXE": needs.program("micromamba")}
    project.env |= {"HOME": str(project.folder), "CONDA_EXE": "", "MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY": "false"}
    create = ["micromamba", "create", "--quiet", "--yes", "--name", "bench", "--channel", "conda-forge", "python=3.12"]
    subprocess.run(create, env=project.env, check=True)
    assert_clone_works(project, index, project.folder / "mamba/envs/bench", "conda:bench")
    write_spec(project, **{"from": "conda:bnech"})
    bench(project).expect(3, "Did you mean 'bench'?")
    # The one test that has a second Python: a torch with no wheel for the host's gets that one.
    add_wheel(index.folder / "simple", "torch", "2.13.0", tag="cp312-none-any")
    project.env["PATH"] += f"{os.pathsep}{project.folder}/mamba/envs/bench/bin"
    write_spec(project, torch="torch==2.13.0")
    for flags in ([], ["--offline"]):
        assert bench(project, *flags).expect(0).json["environment"]["python"].startswith("3.12.")


@pytest.mark.in_process
def test_a_venv_that_is_not_there_is_an_error(project):
    write_spec(project, **{"from": "venv:gone"})
    bench(project).expect(3, "is not a working venv")


class TestContainers:
    """Against a recording stand-in: no engine runs here."""

    @pytest.fixture(autouse=True)
    def engine(self, project):
        self.state = project.folder / "engine"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.state / "image"], check=True)
        project.env["ENGINE_STATE"] = str(self.state)
        for name in ("docker", "podman"):
            project.stand_in(name, HERE / "stand_in_engine.py")

    def calls(self, verb):
        return [
            call for call in map(json.loads, (self.state / "calls.jsonl").read_text().splitlines()) if call[0] == verb
        ]

    @pytest.mark.parametrize(
        ("engine_name", "really", "gpu_flags"),
        [
            ("docker", "Docker", f'--gpus "device={uuid(0)},{uuid(1)}"'),
            ("docker", "podman", f"--device nvidia.com/gpu={uuid(0)} --device nvidia.com/gpu={uuid(1)}"),
        ],
    )
    def test_the_command_line(self, project, gpus, engine_name, really, gpu_flags):
        project.env["ENGINE_NAME"] = really
        project.env |= {"HF_TOKEN": "hf_by_name_only", "STRAY": "stays outside"}
        options = {"engine": engine_name, "shm_size": "16g", "mounts": ["suites:/data:ro"]}
        script = "import os; print([os.environ.get(name) for name in ('MODE', 'HF_TOKEN', 'STRAY')])"
        keys = {"from": "image:acme/torch:1", "container": options, "secrets": ["HF_TOKEN"], "env": {"MODE": "x"}}
        write_spec(project, script=script + "; open(os.environ['HOME'] + '/.cache', 'w')", **keys)
        run = bench(project, "--gpus", "all").expect(0).json
        assert "['x', '***', None]" in project.log_of(run)
        assert run["environment"]["image_id"] == "sha256:5151"
        [start] = (" ".join(call) for call in self.calls("run"))
        for part in (
            gpu_flags,
            "--shm-size 16g",
            "--security-opt label=disable",
            f"--volume {project.root}/suites:/data:ro",
            f"--volume {project.root}:{project.root}",
        ):
            assert part in start
        assert start.endswith("--entrypoint sleep acme/torch:1 infinity")
        assert "hf_by_name_only" not in (self.state / "calls.jsonl").read_text()
        assert not list(self.state.glob("nightbench-*"))

    @pytest.mark.slow
    def test_torch_and_a_swap_are_installed_inside(self, project, index):
        [site_packages] = self.state.glob("image/lib/*/site-packages")
        (site_packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
        stock(index, 0)
        wheel = add_wheel(project.root / "dist", "triton", "4.0")
        write_spec(
            project, torch=FAMILY, swap={"install": str(wheel.relative_to(project.root))}, **{"from": "image:acme"}
        )
        base, swapped = bench(project).expect(0).json
        assert base["environment"]["packages"]["torch"] == nightly("2.15.0", 0)
        assert swapped["environment"]["swapped"] == {"triton": "4.0"}
        assert len(self.calls("run")) == len(self.calls("rm")) == 2

    @pytest.mark.skipif(os.getuid() != 0, reason="the stand-in engine is root only if the tests are")
    def test_what_root_leaves_in_the_project_goes_back_to_its_owner(self, project):
        project.write("set up.sh", "mkdir -p build/lib && touch build/lib/ops.so")
        write_spec(project, activate="set up.sh", **{"from": "image:acme"})
        os.chown(project.root, 1234, 1234)
        bench(project).expect(0)
        owners = {name: (project.root / name).stat().st_uid for name in ("build", "build/lib/ops.so", "set up.sh")}
        assert owners == {"build": 1234, "build/lib/ops.so": 1234, "set up.sh": 0}

    def test_a_timeout_restarts_it_and_a_kill_removes_it(self, project):
        write_spec(project, script="import time; open('on', 'w'); time.sleep(300)", **{"from": "image:acme"})
        bench(project, "--set", "timeout=1").expect(6, "timeout")
        assert len(self.calls("restart")) == 1
        (project.root / "suites/on").unlink(missing_ok=True)
        process = project.start("invoke", "bench", "--env", "nightly-cpu")
        wait_until((project.root / "suites/on").exists)
        assert list(self.state.glob("nightbench-*"))
        process.send_signal(signal.SIGKILL)
        project.finish(process)
        assert not list(self.state.glob("nightbench-*"))

    def test_no_daemon_is_an_environment_failure_with_nothing_to_clean(self, project):
        (self.state / "no_daemon").touch()
        write_spec(project, **{"from": "image:acme"})
        bench(project).expect(3, "Cannot connect")
        assert not project.leftovers()
