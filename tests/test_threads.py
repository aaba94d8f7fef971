"""Rule 8: the same bits for any number of threads, from several threads and after fork."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import assert_same_bits

import natloss as nl
from natloss._kernels import blas_threads, threads
from natloss._kernels.cpu import blas

pytestmark = pytest.mark.usefixtures("two_threads")


def results(shape, seed=0):
    rng = np.random.default_rng(seed)
    p, z = rng.standard_normal((2, *shape))
    y = rng.integers(shape[1], size=shape[0])
    return [
        *nl.cross_entropy_and_grad(y, nl.Logits(z, temperature=2.0), reduction="mean"),
        nl.cross_entropy_and_grad(nl.Logits(p), nl.Logits(z[0]))[1],
        nl.kl_divergence(nl.Logits(p), nl.Logits(p + 1e-3 * z), reduction="sum"),
        nl.binary_entropy(nl.Logits(z), reduction="sum"),
    ]


def assert_all_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("shape", [(200_003, 7), (1501, 999), (9, 2**18 + 50), (1, 2**21 + 1)])
def test_the_same_bits_for_any_number_of_threads(shape):
    nl.set_num_threads(1)
    expected = results(shape)
    for count in (2, 5):
        nl.set_num_threads(count)
        assert nl.get_num_threads() == count
        assert_all_same(results(shape), expected)


def test_blocks_whose_sums_overflow_together_give_infinity():
    z, y = np.zeros((2**20, 2)), np.zeros(2**20, int)
    z[[0, -1], 0] = -1e308
    assert nl.cross_entropy(y, nl.Logits(z), reduction="sum") == np.inf


def test_calls_from_eight_threads_at_once():
    def work(seed):
        return results((700, 900), seed)

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(work, range(16)))
    for seed, answer in enumerate(found):
        assert_all_same(answer, work(seed))


def threads_that_meet():
    """Two tasks that each wait for the other can only end on two threads."""
    meeting, names = threading.Barrier(2, timeout=30), set()

    def task(_):
        meeting.wait()
        names.add(threading.get_ident())

    threads.for_each(task, 2)
    return len(names)


def in_child():
    return results((700, 900)), threads_that_meet(), nl.entropy(np.float16([1]), sample_weight=1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_call_works_with_threads_of_its_own():
    expected, stop = results((700, 900)), threading.Event()

    def keep_busy():
        while not stop.is_set():
            results((700, 900))

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(3):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                found, thread_count, entropy = pool.apply_async(in_child).get(timeout=120)
            assert_all_same(found, expected)
            assert (thread_count, entropy) == (2, 0)
    finally:
        stop.set()
        busy.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_waits_for_a_product_on_blas_s_threads(monkeypatch, two_threads):
    """OpenBLAS stops its threads before a fork, and hangs the parent if they are at work."""
    began, ended, multiply = threading.Event(), threading.Event(), blas._routine("gemm", 4, 13)

    def slowly(*arguments):
        began.set()
        time.sleep(0.3)
        ended.set()
        multiply(*arguments)

    blas_threads._libraries()
    monkeypatch.setattr(blas, "_routine", lambda *_: slowly)
    head = nl.Linear(np.ones((64, 256), np.float32), np.ones((8000, 256), np.float32))
    with ThreadPoolExecutor(1) as pool:
        entropy = pool.submit(nl.entropy, head)
        assert began.wait(60)
        if (child := os.fork()) == 0:
            os._exit(0)
        has_waited = ended.is_set()
        os.waitpid(child, 0)
    assert entropy.result() == pytest.approx(np.log(8000)) and has_waited


def test_an_error_on_a_helper_reaches_the_caller():
    meeting, caller = threading.Barrier(2, timeout=30), threading.get_ident()

    def task(_):
        meeting.wait()
        if threading.get_ident() != caller:
            raise MemoryError("on a helper")

    with pytest.raises(MemoryError, match="on a helper"):
        threads.for_each(task, 2)
    assert threads_that_meet() == 2


def test_the_caller_waits_for_a_slow_helper():
    meeting, caller, done = threading.Barrier(2, timeout=30), threading.get_ident(), []

    def task(number):
        meeting.wait()
        if threading.get_ident() != caller:
            time.sleep(0.1)
        done.append(number)

    threads.for_each(task, 2)
    assert sorted(done) == [0, 1]
