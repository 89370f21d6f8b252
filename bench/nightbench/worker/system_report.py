"""Job: the description of the system that PyTorch's issue tracker asks for."""

from __future__ import annotations

from typing import Any

from torch.utils import collect_env


def run() -> str:
    module: Any = collect_env
    try:
        return str(module.get_pretty_env_info())
    except (AttributeError, RuntimeError):  # some versions cannot do without pip, which uv does not install
        module.get_pip_packages = lambda *_, **__: ("pip3", "")
        return str(module.get_pretty_env_info())
