import os

import pytest
from hypothesis import HealthCheck, settings

# A first call compiles, so no deadline can hold.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "search", settings.get_profile("quick"), derandomize=False, max_examples=10_000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr("natloss._kernels.threads._chosen_count", 2)
