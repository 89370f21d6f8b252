"""Moved. This module only forwards its names."""

from nightbench.checkpoints.source import Snapshot as Snapshot
from nightbench.checkpoints.source import fetch_snapshot as fetch_snapshot
from nightbench.checkpoints.source import snapshot_folder as snapshot_folder
