"""Shares translation among the ranks that torchrun started. Only rank 0 reads the input and writes the output."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from transformer.errors import UserError
from transformer.runtime.distributed import DistributedContext
from transformer.translation.pipeline import Pipeline
from transformer.translation.translator import Translator

type _Task = tuple[Callable[..., list[Any]], list[Any], tuple[Any, ...]]  # a Pipeline method, its items and the rest


class _ShardedPipeline(Pipeline):
    """Rank 0 broadcasts each chunk of lines, and every rank processes and decodes its share."""

    def __init__(self, translator: Translator, context: DistributedContext) -> None:
        super().__init__(translator.model, translator.backend, translator.glossary, translator.memory)
        self.context, self.rank_count = context, context.world_size

    def translate_lines(self, texts: list[str], *arguments: Any) -> Any:
        return self.run_task((Pipeline.translate_lines, texts, arguments))

    def translate_units(self, units: list[Any], *arguments: Any) -> Any:
        return self.run_task((Pipeline.translate_units, units, arguments))

    def run_task(self, task: _Task | None) -> list[Any] | None:
        """Runs the task of rank 0 on all ranks. Returns None if rank 0 has none left."""
        if (shared_task := self.context.run_on_rank_zero(lambda: task)) is None:
            return None
        method, items, arguments = shared_task
        return self.context.map_shards(lambda shard: method(self, shard, *arguments), items)

    def serve_tasks(self) -> None:
        while True:
            with suppress(UserError):  # rank 0 reports it
                if self.run_task(None) is None:
                    return


def run_sharded(translator: Translator, context: DistributedContext, job: Callable[[], object]) -> None:
    """Calls `job` on rank 0. Until it returns, all ranks share the lines and units that it gives to `translator`."""
    if context.world_size == 1:
        job()
        return
    context.check_equal_on_all_ranks(translator.model.compute_fingerprint(), "The model differs between ranks.")
    translator.pipeline = pipeline = _ShardedPipeline(translator, context)
    if not context.is_rank_zero:
        pipeline.serve_tasks()
        return
    try:
        job()
    except (UserError, OSError):  # the other ranks would report a lost connection instead of this cause
        pipeline.run_task(None)
        raise
    pipeline.run_task(None)
