"""Moved. This module only forwards its names."""

from nightbench.envs.environment import Interpreter as Interpreter
