"""The cache, and code for other processors. Each case needs a process of its own."""

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from marks import thorough_if

import natloss

ROOT = Path(__file__).parents[1]

REPORT = """
import natloss as nl
from natloss._kernels.cpu import kernel
used, kernel_for = [], kernel.kernel_for
kernel.kernel_for = lambda variant: used.append(kernel_for(variant)) or used[-1]
print(nl.pmf(0, nl.Counts([1, 3])), "hit" if used[0].code.stats.cache_hits else "compiled")
"""

FIRST_CALLS = """
from concurrent.futures import ThreadPoolExecutor
import natloss as nl
with ThreadPoolExecutor(8) as pool:
    print(list(pool.map(lambda _: float(nl.pmf(0, nl.Counts([1, 3]))), range(8))))
"""

FORK_DURING_FIRST_CALL = """
import os, signal, sys, threading, time
import natloss as nl
import logging
threading.Thread(target=nl.pmf, args=(0, nl.Counts([1, 3]))).start()
while "numba.core" not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(100)
    print(nl.pmf(0, nl.Counts([1, 3])), flush=True)
    os._exit(0)
os.wait()
"""

ASSEMBLY = """
from natloss._kernels.cpu.interface import Variant
from natloss._kernels.cpu.kernel import kernel_for
variant = Variant("{}", "{}", "logits", "{}", *["float32"] * 3, "{}", "float32", True, True)
kernel = kernel_for(variant).code
print(kernel.inspect_{}(kernel.signatures[0]))
"""
KERNELS = [
    ("cross_entropy", "labels", "narrow", "float32"),
    ("cross_entropy", "masses", "wide", "float32"),
    ("kl_divergence", "logits", "wide", ""),
    ("binary_cross_entropy", "masses", "elements", ""),
]
PROCESSORS = {
    "haswell": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+popcnt,+sse4.2",
    "nehalem": "+popcnt,+sse4.2",
}
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 code")


def python(*arguments, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        cwd=ROOT,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


@pytest.fixture
def own_copy(tmp_path):
    source = Path(natloss.__file__).parent
    shutil.copytree(source, tmp_path / "natloss", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_import_loads_nothing_heavy():
    loaded = python("-c", "import sys, natloss; print(*sys.modules)").split()
    assert {"numpy", "natloss._kernels.forks"} <= set(loaded)
    assert not {"numba", "llvmlite", "scipy", "torch", "pandas"} & set(loaded)


def test_a_second_process_hits_the_cache_until_a_helper_changes(own_copy):
    def report():
        return python("-c", REPORT, PYTHONPATH=own_copy, NUMBA_CACHE_DIR=own_copy / "cache")

    assert report() == "0.25 compiled"
    (own_copy / "natloss/_kernels/portable/rows.py").write_text("")  # no CPU kernel reads it
    assert report() == "0.25 hit"
    helper = own_copy / "natloss/_kernels/cpu/formulas/rows.py"
    helper.write_text(helper.read_text().replace("self.top_mass + self.rest_mass", "self.top_mass"))
    assert report() == f"{1 / 3} compiled"


def test_two_processes_fill_the_cache_at_once_from_eight_threads_each(tmp_path):
    def fill(_):
        return python("-c", FIRST_CALLS + REPORT, NUMBA_CACHE_DIR=tmp_path).splitlines()[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fill, range(2))) == [str([0.25] * 8)] * 2
    assert sorted(path.suffix for path in tmp_path.glob("*/*")) == [".nbc", ".nbi"]
    assert python("-c", REPORT, NUMBA_CACHE_DIR=tmp_path) == "0.25 hit"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_imports_the_kernels():
    assert python("-c", FORK_DURING_FIRST_CALL) == "0.25"


def test_no_writable_folder_means_no_cache(own_copy):
    # A file in each folder's place, since permissions do not stop root.
    blocked = own_copy / "natloss/_kernels/cpu/simd/__pycache__"
    blocked.touch()
    homes = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_CACHE_DIR": blocked}
    for _ in range(2):
        assert python("-c", REPORT, PYTHONPATH=own_copy, **homes) == "0.25 compiled"


def test_a_read_only_install_is_cached_in_the_users_folder(own_copy):
    (own_copy / "natloss/_kernels/cpu/simd/__pycache__").touch()
    home = own_copy / "home"
    homes = {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    assert python("-c", REPORT, PYTHONPATH=own_copy, **homes) == "0.25 compiled"
    assert list(home.rglob("*.nbc"))


@on_x86
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_are_vector_code_with_no_calls_to_the_maths_library(kernel, tmp_path):
    assembly = python(
        "-c",
        ASSEMBLY.format(*kernel, "asm"),
        NUMBA_CACHE_DIR=tmp_path,
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES=PROCESSORS["haswell"],
    )
    assert re.search(r"vfmadd\d+ps.*ymm", assembly)
    assert not re.search(r"vfmadd\d+ss|\$(exp|log|fma|ldexp)\w*", assembly)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_for_a_generic_processor_use_no_avx_intrinsic(kernel, tmp_path):
    code = python(
        "-c", ASSEMBLY.format(*kernel, "llvm"), NUMBA_CACHE_DIR=tmp_path, NUMBA_CPU_NAME="generic"
    )
    assert "x float>" in code
    assert "llvm.x86.avx" not in code


CHOICES = {
    "few": "(test_two_distributions and accuracy and float32 and logits-logits-97) "
    "or (gradient_are_exact and float32 and label-logits-3-False) or (outside_a_gradient and 32)",
    "many": "test_edge_cases or every_half or half_precision_gradient or outside_an_array "
    "or (test_two_distributions and (17 or 97) and (logits-logits or probs-probs)) "
    "or (binary_measures and float32) or (gradient_are_exact and float32 and 101-True) "
    "or (test_shortcuts and float32)",
}


@on_x86
@pytest.mark.parametrize(
    ("processor", "choice"), [("haswell", "few"), ("haswell", "many"), ("nehalem", "many")]
)
@thorough_if(lambda choice: choice == "many")
def test_older_processors_meet_the_same_bounds(processor, choice):
    files = ["accuracy", "gradients", "layouts"]
    paths = ["tests"] if choice == "many" else [f"tests/test_{name}.py" for name in files]
    summary = python(
        *(
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            *paths,
            "-k",
            f"({CHOICES[choice]}) and not (portable or triton)",
        ),
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES=PROCESSORS[processor],
    )
    assert " passed" in summary
