"""How a head's blocks are shared among threads, and the products that serve them."""

import itertools
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import threadpoolctl
import torch
from scipy import sparse
from test_layouts import against_a_wall

import natloss as nl
from natloss._engine.linear import cpu_products
from natloss._kernels import blas_threads, forks, thread_count
from natloss._kernels.cpu import algebra, bfloat16_product, scheduling
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.value import F32
from natloss._kernels.cpu.sparse import SparseRows
from natloss._kernels.protocol import Schedule
from natloss._kernels.versions import can_add_blas_threads


def is_llama_cpp_s(path):
    """The GGUF tests load a BLAS that natloss never calls, whose count is OpenMP's, by thread."""
    return "llama-cpp" in path


@pytest.fixture(autouse=True)
def _only_numpy_s_and_scipy_s(monkeypatch):
    libraries = blas_threads._libraries
    own = lambda: [each for each in libraries() if not is_llama_cpp_s(each.filepath)]  # noqa: E731
    monkeypatch.setattr(blas_threads, "_libraries", own)


def blas_counts():
    pools = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    return {pool["num_threads"] for pool in pools if not is_llama_cpp_s(pool["filepath"])}


@pytest.fixture
def growing_blas():
    if not all(can_add_blas_threads(b.internal_api, b.version) for b in blas_threads._libraries()):
        pytest.skip("this OpenBLAS is held to the threads that it started with")


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(thread_count, "_chosen", (3, os.getpid()))


@pytest.mark.parametrize(
    ("rows", "classes", "workers", "blas_count"),
    [(20, 10, 1, 1), (6000, 100, 3, 1), (100, 10_000, 1, 3), (400, 20_000, 1, 3)],
    ids=["little work", "small weight", "few rows", "large weight"],
)
@pytest.mark.parametrize("chosen_by", ["natloss", "torch"])
@pytest.mark.usefixtures("growing_blas")
def test_our_threads_or_blas_s_share_the_work(
    monkeypatch, rows, classes, workers, blas_count, chosen_by
):
    seen, original = set(), algebra.run_workers

    def run_workers(operands, plan, work):
        original(operands, plan, lambda worker: (seen.add((worker, *blas_counts())), work(worker)))

    monkeypatch.setattr(algebra, "run_workers", run_workers)
    chosen = (3, os.getpid()) if chosen_by == "natloss" else None
    monkeypatch.setattr(thread_count, "_chosen", chosen)
    monkeypatch.setattr(thread_count, "_processors", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3 if chosen_by == "torch" else 5)
    with blas_threads.limited_to(1):  # loads every library
        pass
    before = blas_counts()
    nl.entropy(nl.Linear(torch.ones(rows, 100), torch.ones(classes, 100)))
    assert seen == {(worker, blas_count) for worker in range(workers)}
    assert blas_counts() == before


@pytest.mark.parametrize(
    ("is_intel", "precision", "is_forked", "products"),
    [
        (True, "highest", False, 3),
        (False, "highest", False, 0),
        (True, "medium", False, 0),
        (True, "highest", True, 0),
    ],
)
def test_mkl_makes_large_products_where_it_is_fast_exact_and_safe(
    request, monkeypatch, is_intel, precision, is_forked, products
):
    features, weight = (torch.randn(rows, 100, requires_grad=True) for rows in (100, 10_000))
    bias, y = torch.randn(10_000), torch.arange(100)
    unfused = torch.nn.functional.cross_entropy(features.double() @ weight.double().T + bias, y)
    made, multiply = [], cpu_products._multiply
    monkeypatch.setattr(
        cpu_products, "_multiply", lambda *a, add: made.append(multiply(*a, add=add))
    )
    monkeypatch.setattr(cpu_products, "_is_mkl_on_intel", lambda: is_intel)
    monkeypatch.setattr(forks, "_FIRST_PROCESS", forks._FIRST_PROCESS + is_forked)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(thread_count, "_chosen", None)
    monkeypatch.setattr(thread_count, "_processors", lambda: 8)
    loss = nl.cross_entropy(y, nl.Linear(features, weight, bias), reduction="mean")
    found, expected = (torch.autograd.grad(each, [features, weight]) for each in (loss, unfused))
    assert len(made) == products
    for a, b in zip(found, expected, strict=True):
        assert (a - b).abs().max() < 2e-5 * b.abs().max()


@pytest.fixture
def bfloat16_instruction(monkeypatch):
    """On a processor that lacks it, the kernel is compiled with two products in its place."""
    if target.has("avx512bf16"):
        return

    def add_pairs(total, a, b):
        for part in (lambda x: x & -(2**16), lambda x: x << 16):
            total = total + part(a).view(F32) * part(b).view(F32)
        return total

    monkeypatch.setattr(bfloat16_product, "_add_pairs", add_pairs)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(("a_order", "b_order"), ["CC", "CF", "FC", "FF"])
@pytest.mark.usefixtures("bfloat16_instruction")
def test_the_bfloat16_product_is_exact_and_stays_inside_its_arrays(a_order, b_order):
    rng = np.random.default_rng(0)

    def factor(shape, order, side):
        whole = rng.integers(-9, 10, shape).astype(ml_dtypes.bfloat16)
        return against_a_wall(whole, side) if order == "C" else against_a_wall(whole.T, side).T

    shapes = [(1, 1, 1), (7, 33, 17), (9, 2, 49), (16, 512, 384), (41, 1027, 401), (1030, 3, 5)]
    for (rows, terms, columns), side, add in itertools.product(shapes, ["start", "end"], [0, 1]):
        a, b = factor((rows, terms), a_order, side), factor((terms, columns), b_order, side)
        a[0, -1] = np.inf  # which the padding must not spread to other rows
        out = against_a_wall(np.full((rows, columns), 3 if add else np.nan, np.float32), side)
        bfloat16_product.multiply(a, b, out, 1 + add, add=bool(add))
        with np.errstate(invalid="ignore"):
            true = np.einsum("ik,kj->ij", a.astype(float), b.astype(float)) + 3 * add
        np.testing.assert_array_equal(out, true)


@pytest.fixture(params=["MKL", "own"])
def bfloat16_products(request, monkeypatch):
    """Lists the bfloat16 products. MKL emulates them on a processor that has none."""
    made, is_mkl = [], request.param == "MKL"
    if is_mkl and not (sys.platform == "linux" and torch.backends.mkl.is_available()):
        pytest.skip("this torch exports no MKL")
    if not is_mkl:
        request.getfixturevalue("bfloat16_instruction")
    multiply = cpu_products.multiply_bfloat16
    monkeypatch.setattr(
        cpu_products, "multiply_bfloat16", lambda *a, add: made.append(multiply(*a, add=add))
    )
    monkeypatch.setattr(cpu_products, "_is_mkl_on_intel", lambda: is_mkl)
    monkeypatch.setattr(cpu_products, "_has_bfloat16_products", lambda: True)
    monkeypatch.setattr(scheduling, "_LARGE_BLOCK_BYTES", 0)
    monkeypatch.setattr(scheduling, "_WORKERS_BYTES", 0)
    monkeypatch.setattr(thread_count, "_chosen", (torch.get_num_threads(), os.getpid()))
    return made


@pytest.mark.parametrize("case", ["plain", "autocast", "bias", "transposed", "rounded", "one row"])
def test_a_bfloat16_head_takes_the_processor_s_products_and_keeps_its_logits(
    case, bfloat16_products
):
    torch.manual_seed(0)
    rows, dtype = (
        1 if case == "one row" else 300,
        torch.float32 if case == "autocast" else torch.bfloat16,
    )
    h, w, b = (torch.randn(size).bfloat16().to(dtype) for size in [(rows, 120), (9001, 120), 9001])
    w = w.T.contiguous().T if case == "transposed" else w
    leaves = [t.requires_grad_() for t in [h, w / 8, b][: 3 if case == "bias" else 2]]
    y = torch.randint(9001, (rows,)).masked_fill(torch.arange(rows) % 7 == 3, -100)
    with torch.autocast("cpu", torch.bfloat16, enabled=case == "autocast"):
        q = nl.Linear(*leaves, round_logits=case == "rounded")
        loss = nl.cross_entropy(nl.Labels(y, ignore=-100), q, reduction="mean")
        by_row = nl.cross_entropy(nl.Labels(y, ignore=-100), q)
    assert bfloat16_products
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    logits = torch.nn.functional.linear(*wide)
    true = torch.nn.functional.cross_entropy(logits, y, reduction="none")
    error = ((by_row - true) / true).nan_to_num().abs().max()
    assert 1e-4 < error < 1e-2 if case == "rounded" else error < 1e-5
    expected = torch.autograd.grad(true.sum() / (y >= 0).sum(), wide)
    for result in (loss, by_row.sum() / (y >= 0).sum()):
        found = torch.autograd.grad(result, leaves, retain_graph=True)
        for a, b in zip(found, expected, strict=True):
            assert a.dtype == dtype and (a - b).abs().max() < 2**-7 * b.abs().max()


def test_torch_s_float32_setting_is_neither_needed_nor_changed(bfloat16_products, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    nl.entropy(nl.Linear(torch.ones(4, 128).bfloat16(), torch.ones(9001, 128).bfloat16()))
    assert bfloat16_products and torch.get_float32_matmul_precision() == "medium"


def test_a_small_or_mixed_head_keeps_float32_products(bfloat16_products):
    h, w = torch.ones(4, 128).bfloat16(), torch.ones(9001, 128).bfloat16()
    for q in (
        nl.Linear(h, w[:100]),
        nl.Linear(h.float(), w),
        nl.Linear(h, w[:, :1].expand(-1, 128)),
    ):
        assert nl.entropy(q)[0] == pytest.approx(math.log(q.shape[1]))
    assert not bfloat16_products


@pytest.mark.parametrize(
    ("version", "start", "during"),
    [("0.3.27.dev", 1, 1), ("0.3.28", 2, 2), ("0.3.28", 4, 3), ("0.3.30", 1, 3)],
)
def test_an_old_openblas_gets_no_more_threads_than_it_had(monkeypatch, version, start, during):
    counts = [start]
    library = SimpleNamespace(internal_api="openblas", version=version, filepath="old")
    library.get_num_threads, library.set_num_threads = lambda: counts[-1], counts.append
    monkeypatch.setattr(blas_threads, "_libraries", lambda: [library])
    with blas_threads._Limits().limited_to(3):
        assert counts[-1] == during
    assert counts[-1] == start


@pytest.mark.usefixtures("growing_blas")
def test_limits_on_blas_nest_and_may_end_in_any_order():
    with blas_threads.limited_to(2):
        pass
    before, first, second = blas_counts(), blas_threads.limited_to(1), blas_threads.limited_to(3)
    with blas_threads.limited_to(1):
        with blas_threads.limited_to(4):
            assert blas_counts() == {4}
        assert blas_counts() == {1}
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert blas_counts() == {3}
    second.__exit__(None, None, None)
    assert blas_counts() == before


@pytest.mark.usefixtures("growing_blas")
def test_a_limit_may_begin_and_end_on_any_thread_and_leaves_the_user_s_alone():
    with threadpoolctl.threadpool_limits(3):
        with blas_threads.limited_to(1):
            assert blas_counts() == {1}
        assert blas_counts() == {3}
    before, first, second = blas_counts(), blas_threads.limited_to(5), blas_threads.limited_to(5)

    def limit_as_a_user():
        with threadpoolctl.threadpool_limits(4):
            return blas_counts()

    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert blas_counts() == {5}
        other.submit(second.__exit__, None, None, None).result()
        assert blas_counts() == before
        assert other.submit(limit_as_a_user).result() == {4}


@pytest.mark.parametrize(("rows", "classes"), [(6000, 100), (400, 20_000)])
def test_a_blas_that_cannot_be_limited_is_as_exact(monkeypatch, three_threads, rows, classes):
    """As Apple's Accelerate is."""
    monkeypatch.setattr(blas_threads, "_libraries", list)
    rng = np.random.default_rng(0)
    features, weight = (rng.standard_normal((n, 100)) / 3 for n in (rows, classes))
    y = rng.integers(classes, size=rows)
    loss, gradient = nl.cross_entropy_and_grad(y, nl.Linear(features, weight))
    expected, by_logits = nl.cross_entropy_and_grad(y, nl.Logits(features @ weight.T))
    np.testing.assert_allclose(loss, expected, rtol=1e-12)
    np.testing.assert_allclose(gradient.weight, by_logits.T @ features, rtol=0, atol=1e-12)


def test_workers_give_the_same_bits_every_time(three_threads):
    rng = np.random.default_rng(0)
    features, weight = (rng.standard_normal((n, 64), np.float32) for n in (9000, 100))
    y, q = rng.integers(100, size=9000), nl.Linear(features, weight)
    runs = [nl.cross_entropy_and_grad(y, q, reduction="mean") for _ in range(5)]
    assert len({(float(loss), gradient.weight.tobytes()) for loss, gradient in runs}) == 1


def test_an_interrupted_worker_stops_the_others(monkeypatch):
    interrupted, blocks, original = threading.Event(), [], algebra.multiply

    def run_workers(operands, plan, work):
        with pytest.raises(KeyboardInterrupt):
            work(0)
        interrupted.set()
        work(1)
        raise KeyboardInterrupt

    def multiply(a, b, out, *, add):
        if not interrupted.is_set():
            raise KeyboardInterrupt
        blocks.append(len(a))
        original(a, b, out, add=add)

    monkeypatch.setattr(algebra, "schedule", lambda *_, in_order: Schedule(2, 2, 1))
    monkeypatch.setattr(algebra, "run_workers", run_workers)
    monkeypatch.setattr(algebra, "multiply", multiply)
    with pytest.raises(KeyboardInterrupt):
        nl.entropy(nl.Linear(np.ones((40, 3)), np.ones((5, 3))))
    assert interrupted.is_set() and not blocks


SHAPES = [(5, 4, 3), (1, 4, 3), (5, 4, 1), (5, 1, 3), (1, 4, 1), (5, 0, 3), (37, 1100, 2)]
SHAPES += [(37, 70, columns) for columns in (4, 7, 10, 12, 13, 24, 25)]


@pytest.fixture(params=[True, False], ids=["one thread", "BLAS alone"])
def either_product(request):
    token = scheduling.is_serial.set(request.param)
    yield
    scheduling.is_serial.reset(token)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dense_product_of_any_layout(shape, dtype, either_product):
    for orders in itertools.product("CF", repeat=3):
        for gap in (0, 2):
            check_product(shape, dtype, orders, gap)


def check_product(shape, dtype, orders, gap):
    rng, (rows, inner, columns) = np.random.default_rng(0), shape

    def matrix(height, width, order):
        whole = rng.integers(-5, 5, (height + gap, width + gap))
        whole = np.array(whole, dtype, order=order)
        whole[height:] = whole[:, width:] = np.inf  # to show a stray read or write
        return whole[:height, :width]

    a, b, out = map(matrix, (rows, inner, rows), (inner, columns, columns), orders)
    expected = out + a @ b
    algebra.multiply(a, b, out, add=True)
    np.testing.assert_array_equal(out, expected)
    out[...] = np.nan
    algebra.multiply(a, b, out, add=False)
    np.testing.assert_array_equal(out, a @ b)
    assert np.isinf(out.base).sum() == out.base.size - out.size


@pytest.mark.parametrize("width", [1, 2, 7, 64, 100, 255, 300])
@pytest.mark.parametrize(("dtype", "index_type"), [(np.float32, np.int32), (np.float64, np.int64)])
def test_sparse_products_are_scipy_s(width, dtype, index_type):
    rng = np.random.default_rng(width)
    # Rows may be empty, and their columns unsorted or repeated.
    starts = np.cumsum([0, *rng.integers(6, size=30)]).astype(index_type)
    columns = rng.integers(9, size=starts[-1]).astype(index_type)
    matrix = sparse.csr_array((rng.integers(-5, 5, starts[-1]), columns, starts), (30, 9))
    rows = SparseRows.of(matrix, np.dtype(dtype))[4:25]
    assert rows.columns.dtype == index_type
    weight, gradient = (rng.integers(-5, 5, (n, width)).astype(dtype) for n in (9, 21))

    logits, total = np.full((21, width), np.nan, dtype), np.ones((width, 9), dtype, "F")
    algebra.multiply(rows, weight, logits, add=False)
    algebra.multiply(gradient.T, rows, total, add=True)
    np.testing.assert_array_equal(logits, matrix[4:25] @ weight)
    np.testing.assert_array_equal(total, 1 + gradient.T @ matrix[4:25].toarray())
