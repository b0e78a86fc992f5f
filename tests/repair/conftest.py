import pytest

from silva_audit.engine.repair import tolerances


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    """These models are so small that a fraction of a round repairs them."""
    monkeypatch.setattr(tolerances, "ROUND_STEPS", 60)
    monkeypatch.setattr(tolerances, "WARM_UP_STEPS", 2)
    monkeypatch.setattr(tolerances, "BLENDS", 2)
    monkeypatch.setattr(tolerances, "TRIAL_BLENDS", 1)
    monkeypatch.setattr(tolerances, "CHECKED_COPIES", 1)
