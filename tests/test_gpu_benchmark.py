"""`make gpu`, through the interpreter where there is no GPU. No time is asserted."""

import os
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from test_compilation import ROOT

from benchmarks import gpu_checks, gpu_device, gpu_timings, isolation
from benchmarks.isolation import Task
from natloss._kernels.gpu import backend, products
from natloss._kernels.gpu.kernels import launching

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")

#: Run by every process of the command. The workers also get one wrong kernel and one missing.
BARE_AND_FAULTY = """
import sys
for name in ("numba llvmlite scipy ml_dtypes threadpoolctl pytest hypothesis matplotlib rich "
             "polars typer sklearn transformers jax gmpy2").split():
    sys.modules[name] = None
if "--multiprocessing-fork" in sys.orig_argv:
    from natloss._kernels.gpu import coverage
    from natloss._kernels.gpu.kernels import launching
    def start(launch, device, original=launching.start):
        original(launch, device)
        if launch.config.measure == "entropy" and launch.config.by:
            launch.work.outputs.matrix.data[0].mul_(1.0001)
    launching.start = start
    del coverage._FAMILIES["pmf"]
"""


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def make_gpu(*arguments, path=""):
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), str(path)]))
    command = [sys.executable, "-m", "benchmarks.gpu", "--workers", "1", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, cwd=ROOT, check=False
    )


@pytest.mark.parametrize("modes", ["eager|graph", thorough("eager|compiled")])
def test_the_command_needs_only_torch_and_reports_each_fault_beside_the_rest(modes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_AND_FAULTY)
    page = tmp_path / "gpu.md"
    page.write_text("Before\n<!-- results -->\nold\n<!-- end of results -->\nAfter\n")
    checks = f"check (mean cross-entropy|entropy|pmf), float32.*({modes})"
    done = make_gpu("--only", f"{checks}|time Linear.*natloss", "--page", page, path=tmp_path)

    assert done.returncode == 1, done.stderr
    text = page.read_text("utf-8")
    assert text.startswith("Before") and text.endswith("After\n") and "old" not in text
    assert text.count("1 of 3") == 2
    assert "entropy, float32, 10 classes, eager: `AssertionError: the gradient by q is off" in text
    assert "pmf, float32, 10 classes, eager: `AssertionError: pmf fell back to plain torch" in text
    assert text.count("\n- ") == 4 and "| natloss | " in text


def check_cases():
    for dtype, classes in gpu_checks.LAYOUTS:
        for name in gpu_checks.CHECKS:
            yield (pytest.param if classes < 100 else thorough)(name, dtype, classes, "eager")
    yield from (("Linear", torch.bfloat16, 70, mode) for mode in ("graph", "compiled"))


@pytest.mark.parametrize(("name", "dtype", "classes", "mode"), list(check_cases()))
def test_sound_kernels_pass_the_checks(name, dtype, classes, mode, kernels, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    assert gpu_checks.run(name, dtype, classes, mode) <= 1


@pytest.mark.usefixtures("kernels")
class TestFaults:
    def test_a_graph_that_does_not_read_its_inputs_again(self, monkeypatch):
        monkeypatch.setattr(gpu_checks, "captured", lambda step: partial(list, step()))
        with pytest.raises(AssertionError, match="a value is off"):
            gpu_checks.run("entropy", torch.float32, 10, "graph")

    def test_a_nan(self, monkeypatch):
        def start(launch, device, original=launching.start):
            original(launch, device)
            for values in launch.rows:
                values[0] = torch.nan

        monkeypatch.setattr(launching, "start", start)
        with pytest.raises(AssertionError, match="a value is off by inf"):
            gpu_checks.run("entropy", torch.float32, 10, "eager")

    def test_a_kernel_that_does_not_compile_gives_its_own_error(self, monkeypatch):
        monkeypatch.setattr(backend, "trust", type(backend.trust)("anything"))
        monkeypatch.setattr(launching, "call", lambda launch: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            gpu_checks.run("entropy", torch.float32, 10, "eager")

    def test_products_that_fall_back(self, monkeypatch):
        monkeypatch.setattr(products, "suit", lambda *factors: False)
        with pytest.raises(AssertionError, match="fell back to float32"):
            gpu_checks.run("Linear", torch.bfloat16, 70, "eager")

    def test_a_library_that_does_other_work_is_not_timed(self, monkeypatch):
        work = gpu_timings.WORKS[0]._replace(shape=(8, 40))
        monkeypatch.setitem(gpu_timings._LOSSES[work.name], "Liger", lambda z, y: z.mean())
        with pytest.raises(AssertionError, match="differs from plain torch"):
            gpu_timings.run(work, "Liger")


@pytest.mark.parametrize("library", ["natloss", "torch"])
@pytest.mark.parametrize("work", gpu_timings.WORKS[3:], ids=lambda work: work.name)
def test_the_timed_work_is_plain_torchs(work, library, kernels):
    small = work._replace(shape=(2, *[16] * (len(work.shape) - 1)))
    timing = gpu_timings.run(small, library)
    assert (timing.copies is None) == (work.name == "`Linear`")
    assert bool(kernels.launches) == (library == "natloss")


def test_without_a_gpu_or_the_interpreter_there_is_nothing_to_describe(monkeypatch):
    monkeypatch.setattr(gpu_device, "IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="no GPU"):
        gpu_device.description()


def outcomes_of(*chains, seconds=3600):
    found = []
    tasks = [[Task("", run.func.__name__, run) for run in chain] for chain in chains]
    runner = isolation.Runner(lambda task, outcome: found.append(outcome), seconds_each=1.5)
    runner.run(tasks, 1, time.monotonic() + seconds)
    return found


def test_a_task_that_raises_or_dies_costs_only_its_process():
    own = partial(os.getpid)
    first, second, raised, third, died, last = outcomes_of(
        [own, own, partial(int, "x"), own, partial(os._exit, 3), own]
    )
    assert first.value == second.value and len({first.value, third.value, last.value}) == 3
    assert raised.failure.startswith("ValueError") and "Traceback" in raised.details
    assert died.failure == "its process died with status 3" and not last.failure


def test_a_task_that_hangs_is_stopped_and_those_like_it_are_left_out():
    hang, end = partial(time.sleep, 3600), partial(abs, -1)
    *stuck, other = outcomes_of([hang, end], [hang], [hang], [end])
    assert [outcome.failure[:4] for outcome in stuck] == ["hung", "not ", "hung", "not "]
    assert other.value == 1


def test_nothing_starts_after_the_deadline():
    assert outcomes_of([partial(abs, -1)], seconds=0) == [isolation.NO_TIME]
