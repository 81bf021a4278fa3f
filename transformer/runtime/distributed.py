"""The processes of one run: a single process, or the ranks that torchrun started."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from transformer.errors import UserError
from transformer.runtime.devices import select_device

_STEP_TIMEOUT = timedelta(minutes=20)  # how long a step waits for an unresponsive rank
_LONG_TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    # Both process groups use gloo, so their collectives never synchronize with a GPU.
    step_group: Any = None  # for the all-reduce before each step
    long_timeout_group: Any = None  # for waiting while data is prepared or rank 0 validates

    @property
    def is_rank_zero(self) -> bool:
        """Only rank 0 reads and writes the run directory, so hosts need no shared file system."""
        return self.rank == 0

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and broadcast its result or its UserError to all ranks."""
        if self.world_size == 1:
            return function()
        result: list[Any] = [None]
        if self.is_rank_zero:
            try:
                result = [function()]
            except UserError as error:
                result = [error]
        dist.broadcast_object_list(result, src=0, group=self.long_timeout_group)
        if isinstance(result[0], UserError):
            raise result[0]
        return result[0]

    def all_gather_object[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.long_timeout_group)
        return values

    def check_equal_on_all_ranks(self, fingerprint: str, message: str) -> None:
        """Raises a UserError that starts with `message`, on every rank, if `fingerprint` differs between them."""
        if len(set(self.all_gather_object(fingerprint))) > 1:
            raise UserError(f"{message} Give every host the same files.")

    def map_shards[T, R](self, function: Callable[[list[T]], list[R]], items: list[T]) -> list[R]:
        """`function(items)` on every rank, of which each computes its share. A UserError is raised on all ranks."""
        shard_results: list[R] | UserError
        try:
            shard_results = function(items[self.rank :: self.world_size])
        except UserError as error:
            shard_results = error
        results: list[Any] = [None] * len(items)
        for rank, gathered in enumerate(self.all_gather_object(shard_results)):
            if isinstance(gathered, UserError):
                raise gathered
            results[rank :: self.world_size] = gathered
        return results

    def all_reduce_max(self, values: list[float]) -> list[float]:
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.step_group)
        return tensor.tolist()

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place. `tensor` is on this rank's device."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrites `tensors`, which are on this rank's device, with those of rank 0."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor.detach(), src=0)


@contextmanager
def initialize_distributed(device_name: str) -> Iterator[DistributedContext]:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    device = select_device(device_name)
    if world_size > 1:
        device = select_device(f"cuda:{os.environ['LOCAL_RANK']}" if device.type == "cuda" else "cpu")
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if world_size == 1:
        yield DistributedContext(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_STEP_TIMEOUT)
    groups = [dist.new_group(backend="gloo", timeout=timeout) for timeout in (_STEP_TIMEOUT, _LONG_TIMEOUT)]
    try:
        yield DistributedContext(device, dist.get_rank(), world_size, *groups)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise UserError(f"Communication with another rank failed. Run the same command again. ({error})") from None
    dist.destroy_process_group()  # not after a failure, when it could block on ranks that have exited
