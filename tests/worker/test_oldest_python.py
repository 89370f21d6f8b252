"""The worker runs on Python 3.9, whose grammar neither ruff nor mypy holds it to in full."""

import subprocess

from nightbench.base.launch import PACKAGE
from support.needs import program


def test_python_3_9_can_parse_the_worker():
    files = sorted((PACKAGE / "worker").rglob("*.py"))
    parse = "import ast, sys; [ast.parse(open(path, 'rb').read(), path) for path in sys.argv[1:]]"
    assert files
    subprocess.run([program("python3.9"), "-c", parse, *files], check=True)
