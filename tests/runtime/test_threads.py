import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from transformer.runtime.threads import WorkerPool, get_worker_count, map_parallel, reserve_threads_for_workers


def test_reserved_threads_are_split_among_workers_and_restored_on_exit():
    torch.set_num_threads(4)
    try:
        with reserve_threads_for_workers():
            assert map_parallel(lambda _: torch.get_num_threads(), jobs="ab", worker_count=2) == [2, 2]
            assert (torch.get_num_threads(), get_worker_count(torch.device("cpu"))) == (1, 4)
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(1)


def test_pool_runs_a_new_callers_job_before_the_remaining_jobs_of_an_earlier_caller():
    pool, order, has_started, may_continue = WorkerPool(1, 1), [], threading.Event(), threading.Event()

    def run_long_job(index):
        has_started.set()
        assert may_continue.wait(30)
        order.append(index)

    with ThreadPoolExecutor(2) as callers:
        long_call = callers.submit(pool.map, run_long_job, range(5))
        assert has_started.wait(30)
        short_call = callers.submit(pool.map, order.append, ["short"])
        while pool._tasks.empty():
            time.sleep(0.001)
        may_continue.set()
        long_call.result(), short_call.result()
    assert order == [0, "short", 1, 2, 3, 4]


def test_failing_job_cancels_waiting_jobs_and_awaits_running_ones():
    pool, finished, has_started = WorkerPool(2, 1), [], threading.Event()

    def run_job(index):
        if index == 0:
            assert has_started.wait(30)
            raise KeyError("first job")
        has_started.set()
        time.sleep(0.05)
        finished.append(index)

    with pytest.raises(KeyError, match="first job"):
        pool.map(run_job, range(200))
    finished_at_return = list(finished)
    assert pool.map(str, range(3)) == ["0", "1", "2"]
    time.sleep(0.1)
    assert 1 in finished_at_return and len(finished_at_return) < 199 and finished == finished_at_return
