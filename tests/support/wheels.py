"""Tiny wheels for tests of resolving and installing, and the real torch under a nightly's version."""

import os
import re
import zipfile
from datetime import UTC, datetime, timedelta
from importlib import metadata

# Just enough for the check that follows an install.
TINY_TORCH = """
import types
__version__ = {version!r}
version = types.SimpleNamespace(cuda=None, hip=None, git_version="c0ffee")
cuda = types.SimpleNamespace(is_available=lambda: False)
get_num_threads = lambda: 1
class ones:
    def __init__(self, *shape, device): pass
    def __matmul__(self, other): return self
    def sum(self): return self
    def item(self): return 512
"""


def day(days_ago):
    return datetime.now(UTC).date() - timedelta(days=days_ago)


def nightly(release, days_ago, local="cpu"):
    return f"{release}.dev{day(days_ago):%Y%m%d}+{local}"


def _write(index, name, version, tag, content, description):
    folder = index / name
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    content[f"{stem}.dist-info/METADATA"] = description
    content[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: {tag}\n"
    content[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in (*content, f"{stem}.dist-info/RECORD"))
    with zipfile.ZipFile(path := folder / f"{stem}-{tag}.whl", "w") as archive:
        for member, source in content.items():
            archive.writestr(member, source) if isinstance(source, str) else archive.write(source, member)
    return path


def add_wheel(index, name, version, requires=(), module=None, code=None, tag="py3-none-any", uploaded=None, files=()):
    code = code or (TINY_TORCH if name == "torch" else "__version__ = {version!r}\n").format(version=version)
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    content = {f"{module or name.replace('-', '_')}/__init__.py": code, **dict(files)}
    path = _write(index, name, version, tag, content, "\n".join(lines) + "\n")
    if uploaded is not None:
        moment = datetime.combine(day(uploaded), datetime.min.time(), UTC).timestamp()
        os.utime(path, (moment, moment))
    return path


def add_real_torch(index, version):
    torch = metadata.distribution("torch")
    wanted = (f for f in torch.files if not re.search(r"^\.\.|\.dist-info/|\.pyc$|^torch/(include|test)/", str(f)))
    content = {str(file): torch.locate_file(file) for file in wanted}
    source = content["torch/version.py"].read_text()
    content["torch/version.py"] = re.sub(r"(?m)^__version__ = .*", f"__version__ = {version!r}", source)
    description = re.sub(r"(?m)^Version: .*", f"Version: {version}", torch.read_text("METADATA"), count=1)
    return _write(index, "torch", version, re.search(r"Tag: (.*)", torch.read_text("WHEEL"))[1], content, description)


_BACKEND = """
import os, pathlib, sys
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    {before_build}
    sys.path.append({tests!r})
    from support.wheels import add_wheel
    code = pathlib.Path("source.txt").read_text()
    if {name!r} != "torch":
        import torch
        code += f"\\nBUILT_AGAINST = {{torch.__version__!r}}"
    wheel = add_wheel(pathlib.Path(wheel_directory), {name!r}, {version!r}, {requires!r}, code=code)
    return wheel.rename(pathlib.Path(wheel_directory, wheel.name)).name
"""


def write_project(project, folder=".", name="mine", version="1.0", requires=(), code="", before_build="pass"):
    """A source project with a build backend of its own, which notes the torch that it was built against."""
    tests = os.path.dirname(os.path.dirname(__file__))
    backend = _BACKEND.format(
        tests=tests, name=name, version=version, requires=list(requires), before_build=before_build
    )
    project.write(f"{folder}/backend.py", backend)
    project.write(f"{folder}/source.txt", (TINY_TORCH.format(version=version) if name == "torch" else "") + code)
    system = {"requires": [] if name == "torch" else ["torch==1.0"], "build-backend": "backend", "backend-path": ["."]}
    project.write(f"{folder}/pyproject.toml", {"build-system": system})
