"""Worker threads, and the number of intra-op threads that torch uses in each."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from queue import SimpleQueue
from threading import Barrier, Event, Thread

import torch

from transformer.errors import UserError
from transformer.runtime.allocator import HEAP_CHUNK_BYTES, request_huge_pages

_MAX_WORKERS = 4  # they contend for the GIL
_reserved_thread_count: ContextVar[int] = ContextVar("reserved_thread_count", default=0)
_is_forked_child = Event()


@cache
def limit_threads_after_fork() -> None:
    """Makes forked children single-threaded. OpenMP and ONNX Runtime would wait for threads that a child lacks."""

    def limit_child_threads() -> None:
        _is_forked_child.set()
        torch.set_num_threads(1)

    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=limit_child_threads)


def set_thread_count(thread_count: int) -> None:
    """Sets torch's intra-op thread count for the whole process."""
    if thread_count < 1:
        raise UserError(f"threads must be 1 or more; got {thread_count}.")
    if thread_count > 1 and _is_forked_child.is_set():
        raise UserError(
            f"threads={thread_count} would deadlock in a process that was forked after a model was loaded. "
            'Use threads=1, or the "spawn" or "forkserver" start method.'
        )
    torch.set_num_threads(thread_count)


@contextmanager
def use_torch_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def reserve_threads_for_workers() -> Iterator[None]:
    """Compute on one thread outside `map_parallel`, because idle OpenMP threads spin on the workers' cores."""
    token = _reserved_thread_count.set(torch.get_num_threads())
    try:
        with use_torch_threads(1):
            yield
    finally:
        _reserved_thread_count.reset(token)


def _get_thread_count() -> int:
    return _reserved_thread_count.get() or torch.get_num_threads()


def get_worker_count(device: torch.device) -> int:
    """The number of jobs to run concurrently on `device`."""
    return min(_get_thread_count(), _MAX_WORKERS) if device.type == "cpu" else 1


class WorkerPool:
    """Threads that concurrent callers share in round-robin order, one job at a time.

    Unlike ThreadPoolExecutor, it still accepts jobs after the main thread has returned.
    """

    def __init__(self, worker_count: int, threads_per_worker: int) -> None:
        self.worker_count = worker_count
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        barrier = Barrier(worker_count + 1)
        with use_torch_threads(torch.get_num_threads()):  # or every new thread would inherit the workers' setting
            for _ in range(worker_count):
                Thread(target=self._run_worker, args=(threads_per_worker, barrier), daemon=True).start()
            barrier.wait()

    def _run_worker(self, thread_count: int, barrier: Barrier) -> None:
        torch.get_num_threads()  # a thread's first call copies the process's setting, and would undo the next line
        torch.set_num_threads(thread_count)
        barrier.wait()
        request_huge_pages(3 * HEAP_CHUNK_BYTES)  # a thread's 64 MB heap cannot hold a fourth chunk
        while True:
            self._tasks.get()()

    def map[T, R](self, function: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
        """If a job or the caller raises, the jobs that have not started are cancelled, and the others are awaited."""
        futures: list[Future[R]] = [Future() for _ in jobs]
        waiting = deque(zip(jobs, futures, strict=True))

        def run_next_job() -> None:
            try:
                job, future = waiting.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(job))
                except BaseException as error:
                    future.set_exception(error)
            if waiting:
                self._tasks.put(run_next_job)  # behind the tasks of other callers

        try:
            for _ in range(min(self.worker_count, len(jobs))):
                self._tasks.put(run_next_job)
            return [future.result() for future in futures]
        except BaseException:
            # The process must not exit while a daemon thread is inside native code.
            wait([future for future in futures if not future.cancel()])
            raise


@cache
def _create_pool(worker_count: int, threads_per_worker: int, process_id: int) -> WorkerPool:
    return WorkerPool(worker_count, threads_per_worker)


def get_worker_pool(worker_count: int, threads_per_worker: int) -> WorkerPool:
    """Pools are cached per process, because a new thread must initialize its allocator and oneDNN again."""
    return _create_pool(worker_count, threads_per_worker, os.getpid())


def map_parallel[T, R](function: Callable[[T], R], jobs: Sequence[T], worker_count: int) -> list[R]:
    """`map` on worker threads. For small operators, one job per core is faster than intra-op parallelism."""
    worker_count = min(worker_count, len(jobs))
    if worker_count < 2:
        return list(map(function, jobs))
    return get_worker_pool(worker_count, _get_thread_count() // worker_count).map(function, jobs)
