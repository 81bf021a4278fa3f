"""Replays functions as CUDA graphs, each checked against an eager run before it is trusted.

A graph launches all of a function's kernels in one host call. It records addresses and not Python, so the function must
read its inputs from, and write its results to, tensors that keep their shape and address.
"""

import gc
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import Lock

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

type Procedure = Callable[[], None]

_MAX_RELATIVE_ERROR = 0.02  # atomic additions in half-precision kernels differ from run to run by under 1%
_MAX_QUEUED_STEPS = 2
_capture_lock = Lock()  # a process can capture only one graph at a time


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA cannot capture the default stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphDriver:
    """All the calls that need a real GPU. Its graphs share one memory pool, so they must not run concurrently."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, _get_capture_stream(device), torch.cuda.graph_pool_handle()
        self.step_events: deque[torch.cuda.Event] = deque()

    def run_on_capture_stream(self, function: Procedure) -> None:
        current_stream = torch.cuda.current_stream(self.device)
        with _capture_lock, torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            self.stream.wait_stream(current_stream)
            try:
                function()
            finally:
                current_stream.wait_stream(self.stream)

    def capture_graph(self, function: Procedure) -> Procedure:
        """Records `function`, which must have run on the capture stream before, without running its kernels."""
        graph = torch.cuda.CUDAGraph()

        def record_function() -> None:
            # The context manager torch.cuda.graph would also empty the allocator's cache, for each graph.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                self._end_capture(graph)

        def replay_graph() -> None:
            with _capture_lock:  # a replay uses the random number generator, which a capture reserves
                graph.replay()

        with _pause_garbage_collection():
            self.run_on_capture_stream(record_function)
        return replay_graph

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA invalidated the capture. torch may have left the allocator in capture mode, and also the random
            # number generator, which a complete capture resets.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self.pool)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            graph.capture_end()
            raise

    def limit_queued_steps(self) -> None:
        """Call after each step. The host may run ahead, so that the device never idles, but only by a few steps."""
        self.step_events.append(torch.cuda.current_stream(self.device).record_event())
        if len(self.step_events) > _MAX_QUEUED_STEPS:
            self.step_events.popleft().synchronize()

    def renew_pool(self) -> None:
        """Call after deleting all graphs: torch cannot reuse the pool of deleted graphs."""
        self.pool = torch.cuda.graph_pool_handle()


def _copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    with torch.no_grad():
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source)


def _check_replay(initial: list[Tensor], expected: list[Tensor], actual: list[Tensor]) -> None:
    """Compares the change to each tensor, because a step may change a weight by only a small fraction."""
    mismatches = []
    for tensors in zip(initial, expected, actual, strict=True):
        before, eager, replayed = (x.detach().float().nan_to_num(0, 0, 0) for x in tensors)
        is_different = (replayed - eager).norm() > _MAX_RELATIVE_ERROR * (eager - before).norm()
        mismatches.append(is_different | (tensors[1].isfinite() != tensors[2].isfinite()).any())
    if mismatch_count := int(torch.stack(mismatches).sum()):
        raise RuntimeError(f"the replay differs from the eager run in {mismatch_count} of {len(actual)} tensors")


def describe_error(error: Exception) -> str:
    """The type and the first line: CUDA's and the compiler's messages continue with pages of advice."""
    error = getattr(error, "inner_exception", error)  # the compiler's wrapper names only its backend
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


class GraphRunner:
    """After any failure it logs one warning, and runs all functions eagerly."""

    def __init__(self, device: torch.device, activity: str, empties_cache: bool = False) -> None:
        """`activity` begins the warning. `empties_cache` frees the eager run's memory before each capture."""
        self.driver, self.activity, self.empties_cache = GraphDriver(device), activity, empties_cache
        self.graphs: dict[Hashable, Procedure] = {}
        self.is_enabled = True

    def delete_graphs(self) -> None:
        """Required before a tensor that a graph uses is freed."""
        self.graphs.clear()
        self.driver.renew_pool()

    def run_function(self, key: Hashable, function: Procedure, outputs: list[Tensor], seed: int | None = None) -> None:
        """Has the effect of `function()`. Calls with equal keys must run the same kernels on the same tensors.

        The first call runs `function` twice, and restores `outputs` in between. So they must include each tensor that
        it both reads and changes. A function that draws random numbers needs a `seed`.
        """

        def run_seeded(procedure: Procedure) -> None:
            if seed is not None:
                torch.manual_seed(seed)
            procedure()

        initial = None if key in self.graphs or not self.is_enabled else self._clone_tensors(outputs)
        if initial is None:
            run_seeded(self.graphs.get(key, function))
            return
        self.driver.run_on_capture_stream(lambda: run_seeded(function))
        if torch.stack([output.isnan().any() for output in outputs]).any():
            return  # as after an overflow in fp16, there is nothing to compare with. The next call tries again.
        if (expected := self._clone_tensors(outputs)) is None:
            return
        try:
            if self.empties_cache:
                torch.cuda.empty_cache()
            replay = self.driver.capture_graph(function)
            _copy_tensors(outputs, initial)
            run_seeded(replay)
            _check_replay(initial, expected, outputs)
            self.graphs[key] = replay
        except Exception as error:
            self._disable_graphs(error)
        _copy_tensors(outputs, expected)

    def _clone_tensors(self, tensors: list[Tensor]) -> list[Tensor] | None:
        try:
            return [tensor.detach().clone() for tensor in tensors]
        except torch.OutOfMemoryError as error:
            self._disable_graphs(error)
            return None

    def _disable_graphs(self, error: Exception) -> None:
        logger.warning(f"{self.activity} continues without CUDA graphs, which is slower. {describe_error(error)}")
        self.is_enabled = False
        self.delete_graphs()
