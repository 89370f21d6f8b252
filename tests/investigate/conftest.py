import pytest

from nightbench.stats import comparison
from support.in_process_worker import probe_in_process  # noqa: F401


@pytest.fixture
def few_pairs(monkeypatch):
    """Costs without noise need no low error rate, and a verdict then takes three pairs instead of nine."""
    monkeypatch.setattr(comparison, "ERROR_RATE", 0.4)
