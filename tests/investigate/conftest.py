import pytest

from nightbench.stats import finding


@pytest.fixture
def few_pairs(monkeypatch):
    """Costs without noise need no low error rate, and a verdict then takes three pairs instead of nine."""
    monkeypatch.setattr(finding, "ERROR_RATE", 0.4)
