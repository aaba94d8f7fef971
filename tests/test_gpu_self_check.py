"""A kernel is checked on its first use. A failure costs one warning, and that kernel's speed."""

import sys
from contextlib import nullcontext

import pytest
import torch
from cases import assert_close
from gpus import DEVICE
from test_compilation import python

import natloss as nl
from natloss._kernels.gpu import backend, products
from natloss._kernels.gpu import kernels as kernel_package
from natloss._kernels.gpu.kernels import launching
from natloss._kernels.gpu.trust import Trust
from natloss._kernels.portable import devices

A = 0.126928011043
CALLS = {
    "single": lambda z: nl.cross_entropy([0], nl.Logits(z)),
    "pair": lambda z: nl.cross_entropy(z / 2, nl.Logits(z)),
    "binary": lambda z: nl.surprisal(nl.Logits(z))[0, :1],
    "counting": lambda z: nl.cross_entropy(
        nl.Labels([0], ignore=9), nl.Linear(z, torch.diag(z[0] / 2))
    ),
}


@pytest.fixture(autouse=True)
def _new_device(kernels, monkeypatch):
    for module in (backend, products):
        monkeypatch.setattr(module, "trust", Trust(module.trust._fallback))


def check(family="single", dtype=torch.float32):
    assert_close(CALLS[family](torch.tensor([[2, 0]], dtype=dtype, device=DEVICE)).cpu(), [A], 1e-6)


def after_each_launch(monkeypatch, action):
    def start(launch, device, original=launching.start):
        original(launch, device)
        action(launch)

    monkeypatch.setattr(launching, "start", start)


def families_left_after_one_warning(kernels, words, family="single"):
    with pytest.warns(RuntimeWarning, match=f"portable back end.*{words}") as warned:
        check(family)
    assert len(warned) == 1
    kernels.launches.clear()
    for other in CALLS:
        check(other)
    return kernels.families


@pytest.mark.parametrize("family", CALLS)
def test_a_sound_kernel_is_checked_once_and_then_used(family, kernels):
    counts = []
    for _ in range(3):
        kernels.launches.clear()
        check(family)
        counts.append(sum(launch.config.family == family for launch in kernels.launches))
    assert counts[0] > counts[1] == counts[2] == 1


@pytest.mark.parametrize("family", CALLS)
def test_values_that_are_slightly_wrong_are_caught(family, kernels, monkeypatch):
    def spoil(launch):
        if launch.config.family == family:
            (launch.rows[-1] if launch.sums is None else launch.sums).mul_(1 + 1e-4)

    after_each_launch(monkeypatch, spoil)
    assert families_left_after_one_warning(kernels, "is wrong in", family) == {*CALLS} - {family}


@pytest.mark.parametrize("family", ["single", "pair"])
def test_so_is_one_wrong_entry_of_a_gradient(family, kernels, monkeypatch):
    def spoil(launch):
        if launch.config.by and launch.config.family == family:
            launch.work.outputs.matrix.data[2, -1] = torch.nan

    after_each_launch(monkeypatch, spoil)
    assert family not in families_left_after_one_warning(kernels, "gradient.* in 1 of", family)


@pytest.mark.parametrize("spoilt", [None, "gather_kernel", "scatter_kernel"])
def test_the_kernels_beside_a_top_k_are_checked_too(spoilt, monkeypatch):
    def call(name, arguments, original=launching.call_unlisted):
        names.append(name)
        original(name, arguments)
        if name == spoilt:
            arguments[5 if name == "gather_kernel" else 7].mul_(1 + 1e-4)

    names, teacher = [], nl.TopK([0.0], [0])
    monkeypatch.setattr(launching, "call_unlisted", call)
    z = torch.tensor([2.0, 0], device=DEVICE)
    with pytest.warns(RuntimeWarning, match="TopK is wrong") if spoilt else nullcontext():
        nl.cross_entropy(teacher, nl.Logits(z))
    names.clear()
    assert_close(nl.cross_entropy(teacher, nl.Logits(z)).cpu(), A, 1e-6)
    assert names == ([] if spoilt else ["gather_kernel"])


def test_a_missing_triton_gives_one_warning_for_all_kernels(kernels, monkeypatch):
    monkeypatch.delattr(kernel_package, "launching")
    monkeypatch.setitem(sys.modules, launching.__name__, None)
    assert not families_left_after_one_warning(kernels, "ModuleNotFoundError")


def test_a_variant_that_does_not_compile_is_given_up_alone(kernels, monkeypatch):
    def call(launch, original=launching.call):
        return 1 / 0 if launch.work.q.array.data.dtype == torch.float16 else original(launch)

    monkeypatch.setattr(launching, "call", call)
    with pytest.warns(RuntimeWarning, match="variant of its single kernel.*ZeroDivisionError"):
        check("single", torch.float16)
    kernels.launches.clear()
    check("single", torch.float16)
    assert not kernels.launches
    kernels.forbid_portable()
    check("single", torch.float32)


def test_a_lack_of_memory_is_raised_and_forgotten(kernels, monkeypatch):
    def run_out(launch):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(launching, "call", run_out)
        with pytest.raises(torch.OutOfMemoryError):
            check()
    kernels.forbid_portable()
    check()


def test_the_check_waits_until_no_graph_is_being_captured(kernels, monkeypatch):
    for can_wait, is_used in ((False, False), (True, True), (False, True)):
        kernels.launches.clear()
        monkeypatch.setattr(devices, "can_wait", lambda device, answer=can_wait: answer)
        check()
        assert bool(kernels.launches) == is_used


def test_the_check_draws_no_random_numbers_and_ignores_the_default_device():
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast(DEVICE.type):
        check()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sound_products_pass(dtype):
    factor = torch.ones(2, 2, dtype=dtype, device=DEVICE)
    assert products.suit(factor, factor)


def test_products_that_round_their_sums_are_replaced(kernels, monkeypatch):
    def multiply(a, b, out, *, add):
        out.copy_(a @ b + out if add else a @ b)

    sound = products.multiply
    monkeypatch.setattr(products, "multiply", multiply)
    with pytest.warns(RuntimeWarning, match="cannot use products of torch.bfloat16"):
        check("counting", torch.bfloat16)
    kernels.forbid_portable()
    check("counting", torch.bfloat16)
    monkeypatch.setattr(products, "multiply", sound)
    factor = torch.ones(2, 2, dtype=torch.float16, device=DEVICE)
    assert products.suit(factor, factor)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr("natloss._engine.plans._is_interpreting", lambda: False)
    with pytest.raises(ValueError, match=r"Move them to a GPU.*TRITON_INTERPRET=1"):
        nl.entropy(nl.Logits(torch.zeros(2)))


def test_the_stock_interpreter_passes_the_check_and_runs_a_call():
    script = (
        "import sys, torch, natloss as nl;"
        "loss = nl.cross_entropy(0, nl.Logits(torch.tensor([2.0, 0])));"
        "print(float(loss), 'natloss._kernels.gpu.kernels.launching' in sys.modules)"
    )
    printed = python("-W", "error", "-c", script, NATLOSS_BACKEND="triton", TRITON_INTERPRET=1)
    loss, has_triton = printed.split()
    assert_close(float(loss), A, 1e-6)
    assert has_triton == "True"
