"""Moved. This module only forwards its names."""

from nightbench.checkpoints.convert import describe_conversion as describe_conversion
from nightbench.checkpoints.convert import make_pth as make_pth
from nightbench.checkpoints.source import describe_fetch as describe_fetch
from nightbench.checkpoints.source import fetch as fetch
