import gc
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from marks import first_cases, is_thorough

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

# On Linux a missing Triton fails the tests. Elsewhere it has no releases.
NEEDS_TRITON = sys.platform == "linux" or find_spec("triton") is not None
# So does a missing llama.cpp in CI. Elsewhere its tests are skipped, as it is slow to build.
NEEDS_LLAMA_CPP = "NATLOSS_REQUIRE_LLAMA_CPP" in os.environ or find_spec("llama_cpp") is not None


def _has_gpu():
    if not any(map(shutil.which, ("nvidia-smi", "rocm-smi", "amd-smi"))):
        return False
    import torch  # noqa: PLC0415 - torch is slow to import

    return torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="only one case of every Nth test")


def pytest_configure(config):
    # Triton reads this once, when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "0" if _has_gpu() else "1")
    root, unusable = Path(__file__).parents[1], []
    if not NEEDS_TRITON:
        unusable += [root / "src/natloss/_kernels/gpu/kernels", *root.glob("tests/*gpu*.py")]
    if not NEEDS_LLAMA_CPP:
        unusable += [root / "src/natloss/lm/_gguf", root / "tests/gguf_files.py"]
    config.option.ignore = [*(config.option.ignore or ()), *map(str, unusable)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not _is_needless_on_triton(item)]
    quick, thorough = set(), set()
    for item in items:
        if is_thorough(item):
            item.add_marker("thorough")
        (thorough if item.get_closest_marker("thorough") else quick).add(item.nodeid.split("[")[0])
    if (skipped := thorough - quick) and not any("[" in argument for argument in config.args):
        raise pytest.UsageError(f"CI would run no case of {sorted(skipped)}: leave it one.")
    if config.option.sample:
        items[:] = first_cases(items, config.option.sample)


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """Or every full collection would walk all that torch and transformers hold."""
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_terminal_summary(terminalreporter):
    """What `test_search` recorded, as a table."""
    worst = {}
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for name, value in report.user_properties:
            if name == "worst error":
                measure, column, error = value
                row = worst.setdefault(measure, {})
                row[column] = max(row.get(column, 0), error)
    if not worst:
        return
    columns = sorted({column for row in worst.values() for column in row})
    terminalreporter.section("the worst error found, as a fraction of the bound")
    terminalreporter.line(" " * 20 + "".join(f"{column:>19}" for column in columns))
    for measure, row in sorted(worst.items()):
        cells = (f"{row[column]:19.3f}" if column in row else " " * 19 for column in columns)
        terminalreporter.line(f"{measure:20}{''.join(cells)}")


def _is_needless_on_triton(item):
    """The kernels leave many jobs to the portable back end, so a test must ask for them."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    if "triton" not in (given.get("every_backend"), given.get("tensor_backend")):
        return False
    return not NEEDS_TRITON or not any(
        all(given[name] in values for name, values in mark.kwargs.items())
        for mark in item.iter_markers("also_on_gpu")
    )


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr("natloss._kernels.thread_count._chosen", (2, os.getpid()))


@pytest.fixture
def kernels(monkeypatch):
    """Sends tensors to the Triton kernels, and lists their launches."""
    import gpus  # noqa: PLC0415 - torch is slow to import

    return gpus.Kernels(monkeypatch)


@pytest.fixture(params=["numpy", "portable", "triton"])
def every_backend(request, monkeypatch):
    """For tests on NumPy arrays."""
    if request.param == "numpy":
        yield request.param
        return
    import backends  # noqa: PLC0415 - torch is slow to import

    backends.reroute(monkeypatch)
    yield from _using(request, monkeypatch)


@pytest.fixture(params=["numba", "portable", "triton"])
def tensor_backend(request, monkeypatch):
    """For tests on tensors."""
    yield from _using(request, monkeypatch)


def _using(request, monkeypatch):
    import backends  # noqa: PLC0415 - torch is slow to import

    backends.choose(request.param, monkeypatch)
    kernels = request.getfixturevalue("kernels") if request.param == "triton" else None
    yield request.param
    assert kernels is None or kernels.families - {"counting"}, "no Triton kernel ran"
