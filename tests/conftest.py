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
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile(
    "search", settings.get_profile("quick"), derandomize=False, max_examples=10_000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr("natloss._kernels.threads._chosen_count", 2)


@pytest.fixture(params=["numpy", "portable"])
def every_backend(request, monkeypatch):
    """For tests on NumPy arrays."""
    if request.param != "numpy":
        import backends  # noqa: PLC0415 - torch is slow to import

        backends.choose(request.param, monkeypatch)
        backends.reroute(monkeypatch)


@pytest.fixture(params=["numba", "portable"])
def tensor_backend(request, monkeypatch):
    """For tests on tensors."""
    import backends  # noqa: PLC0415 - torch is slow to import

    backends.choose(request.param, monkeypatch)
    return request.param
