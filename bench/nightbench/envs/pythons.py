"""Moved. This module only forwards its names."""

from nightbench.envs.recipe import find_python as find_python
