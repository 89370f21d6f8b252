"""Moved. This module only forwards its names."""

from nightbench.specs.envspec import Checkout as Checkout
