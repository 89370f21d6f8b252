"""Moved. This module only forwards its names."""

from nightbench.envs.container import remove_container as remove_container
