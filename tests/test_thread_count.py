"""The thread count keeps within every limit that a machine or a program sets."""

import builtins
import io
import os

import numpy as np
import pytest
import threadpoolctl
import torch

import natloss as nl
from natloss._kernels import blas_threads, thread_count, threads
from natloss._kernels.cpu import algebra

LARGE = np.zeros((8000, 1000), np.float32)


@pytest.fixture
def eight_processors(monkeypatch):
    monkeypatch.setattr(thread_count, "_chosen", None)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    limit_container(monkeypatch, "max")
    yield
    thread_count._processors.cache_clear()


def limit_container(monkeypatch, quota):
    path, exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, builtins.open

    def fake_open(name, *arguments, **options):
        if name == path:
            return io.StringIO(f"{quota} 100000\n")
        return real_open(name, *arguments, **options)

    monkeypatch.setattr(os.path, "exists", lambda name: name == path or exists(name))
    monkeypatch.setattr(builtins, "open", fake_open)
    thread_count._processors.cache_clear()


def threads_used_on(array):
    helpers = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads._pool, "offer", lambda work, count: helpers.append(count))
        nl.entropy(nl.Logits(array))
    return 1 + max(helpers)


@pytest.mark.usefixtures("eight_processors")
class TestLimits:
    @pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
    def test_a_container_s_quota(self, monkeypatch, convert):
        monkeypatch.setattr(blas_threads, "set_by_user", lambda: [8])
        assert threads_used_on(convert(LARGE)) > 3
        limit_container(monkeypatch, 250_000)
        assert threads_used_on(convert(LARGE)) == 3

    def test_omp_num_threads(self, monkeypatch):
        monkeypatch.setattr(blas_threads, "set_by_user", lambda: [8])
        monkeypatch.setenv("OMP_NUM_THREADS", "3,2")
        assert nl.get_num_threads() == 3

    @pytest.mark.parametrize("user_api", [None, "blas"])
    def test_threadpool_limits(self, user_api):
        if not blas_threads.set_by_user():
            pytest.skip("threadpoolctl sees no BLAS here")
        with threadpoolctl.threadpool_limits(2, user_api):
            assert threads_used_on(LARGE) == 2
            with threadpoolctl.threadpool_limits(1, user_api):
                assert threads_used_on(LARGE) == 1
            with blas_threads.limited_to(1):  # natloss's own, as in a fit
                assert nl.get_num_threads() == 2

    def test_blas_keeps_within_the_quota_too(self, monkeypatch):
        counts, run_workers = [], algebra.run_workers

        def watched(operands, plan, work):
            counts.append(plan.workers * plan.threads_each)
            run_workers(operands, plan, work)

        monkeypatch.setattr(algebra, "run_workers", watched)
        monkeypatch.setattr(blas_threads, "set_by_user", lambda: [8])
        limit_container(monkeypatch, 200_000)
        nl.entropy(nl.Linear(np.ones((400, 100)), np.ones((20_000, 100))))
        assert counts == [2]

    def test_a_chosen_count_comes_first(self, monkeypatch):
        limit_container(monkeypatch, 100_000)
        nl.set_num_threads(3)
        assert threads_used_on(LARGE) == threads_used_on(torch.from_numpy(LARGE)) == 3


def counts_in_worker(_):
    before = threads_used_on(LARGE), threads_used_on(torch.from_numpy(LARGE))
    nl.set_num_threads(3)
    return *before, threads_used_on(LARGE)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_data_loader_worker_has_one_thread_until_it_chooses(two_threads):
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=counts_in_worker, multiprocessing_context="fork", timeout=100
    )
    assert list(loader) == [(1, 1, 3)]
