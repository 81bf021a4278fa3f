"""Searches and scores in ONNX Runtime, with one batch per worker thread."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer.data.shortlist import add_spacing_variants
from transformer.decoding.attention_weights import record_attention
from transformer.decoding.backend import AttentionWeights, Backend, Hypothesis, SearchOptions, TokenPair
from transformer.decoding.batching import (
    Batches,
    attend_one_batch,
    batch_pairs,
    batch_sources,
    score_one_batch,
    search_one_batch,
)
from transformer.decoding.ensemble import average_logits, combine_decoders
from transformer.decoding.onnx.cross_attention import CrossAttentionModel
from transformer.decoding.onnx.decoder import OnnxDecoder
from transformer.decoding.onnx.model import OnnxModel
from transformer.decoding.search import IncrementalDecoder
from transformer.runtime.threads import get_worker_count, get_worker_pool
from transformer.storage import TranslationModel

_CPU = torch.device("cpu")
_MIN_SENTENCES_PER_WORKER = 4  # with fewer, intra-op parallelism is faster than one batch per worker
_MIN_INTRA_OP_WEIGHT_BYTES = 2**22  # for a smaller decoder, synchronizing threads costs more than it saves
_multithreaded_sessions: weakref.WeakSet[Any] = weakref.WeakSet()

type _OnnxModels = Sequence[OnnxModel | CrossAttentionModel]


def _leak_multithreaded_sessions() -> None:
    """In a forked child, a session's destructor would wait forever for threads that exist only in the parent."""
    for session in _multithreaded_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_leak_multithreaded_sessions)


def _get_intra_op_thread_count(onnx_models: _OnnxModels, batch_count: int) -> int:
    if batch_count > 1:  # each worker counts as one of the session's threads, and the workers share the others
        return torch.get_num_threads() - get_worker_count(_CPU) + 1
    weight_bytes = max(onnx_model.weight_bytes for onnx_model in onnx_models)
    return torch.get_num_threads() if weight_bytes >= _MIN_INTRA_OP_WEIGHT_BYTES else 1


def _run_batches[T, R](
    onnx_models: _OnnxModels, batched: Batches[T], run_batch: Callable[[int, list[T]], list[R]]
) -> list[R]:
    """`run_batch` takes the sessions' thread count and a batch."""
    if not batched.batches:
        return []
    thread_count = _get_intra_op_thread_count(onnx_models, len(batched.batches))
    for onnx_model in onnx_models:
        sessions = onnx_model.get_sessions(thread_count)  # create them before the workers request them concurrently
        if thread_count > 1:
            _multithreaded_sessions.update(sessions)
    # torch gets one thread per worker, because its idle threads would spin on ONNX Runtime's cores.
    pool = get_worker_pool(get_worker_count(_CPU), threads_per_worker=1)
    return batched.restore_order(pool.map(partial(run_batch, thread_count), batched.batches))


class OnnxBackend(Backend):
    def __init__(self, model: TranslationModel, int8: bool) -> None:
        """Raises UnsupportedModelError if the network uses an operation that the tracer lacks."""
        self.model, self.int8 = model, int8
        shortlist = model.shortlist if int8 and model.info.decode.shortlist else None
        shortlist = shortlist and add_spacing_variants(shortlist, model.tokenizer)
        # One for each member of an ensemble. They share the shortlist, so that their logit columns are the same tokens.
        self.onnx_models = [OnnxModel(network, int8, shortlist) for network in model.networks]
        if not all(onnx_model.shortlist_output for onnx_model in self.onnx_models):
            self.onnx_models = self.full_vocabulary_models

    @cached_property
    def full_vocabulary_models(self) -> list[OnnxModel]:
        """Without the shortlist, for results that depend on exact probabilities."""
        return [OnnxModel(x.network, self.int8) if x.shortlist_output else x for x in self.onnx_models]

    @cached_property
    def cross_attention_model(self) -> CrossAttentionModel:
        return CrossAttentionModel(self.model.network, self.int8)

    def search_batch(self, sources: list[list[int]], options: SearchOptions) -> list[list[Hypothesis]]:
        onnx_models = self.onnx_models if options.shortlist and options.seed is None else self.full_vocabulary_models

        def search_sources(thread_count: int, batch: list[list[int]]) -> list[list[Hypothesis]]:
            def create_decoder(sources: list[list[int]], beam: int, max_steps: int) -> IncrementalDecoder:
                return combine_decoders([OnnxDecoder(x, thread_count, sources, beam) for x in onnx_models])

            return search_one_batch(create_decoder, self.model.tokenizer, options, batch)

        sentences_per_worker = max(_MIN_SENTENCES_PER_WORKER, -(-len(sources) // get_worker_count(_CPU)))
        return _run_batches(
            onnx_models, batch_sources(sources, options.batch_size, sentences_per_worker), search_sources
        )

    def score_pairs(self, pairs: list[TokenPair]) -> list[float]:
        onnx_models = self.full_vocabulary_models

        def score_batch(thread_count: int, batch: list[TokenPair]) -> list[float]:
            def compute_logits(sources: list[list[int]], targets: Tensor) -> Tensor:
                decoders = (OnnxDecoder(x, thread_count, sources, targets.size(1)) for x in onnx_models)
                return average_logits(decoder.run_teacher_forcing(targets) for decoder in decoders)

            return score_one_batch(compute_logits, self.model, _CPU, batch)

        return _run_batches(onnx_models, batch_pairs(pairs, _CPU, len(self.model.tokenizer)), score_batch)

    def compute_cross_attention(self, pairs: list[TokenPair]) -> list[np.ndarray]:
        onnx_model, tokenizer = self.cross_attention_model, self.model.tokenizer

        def attend_batch(thread_count: int, batch: list[TokenPair]) -> list[np.ndarray]:
            return attend_one_batch(partial(onnx_model.compute_weights, thread_count), tokenizer, batch)

        return _run_batches([onnx_model], batch_pairs(pairs, _CPU, len(tokenizer)), attend_batch)

    def compute_attention(self, pairs: list[TokenPair]) -> list[AttentionWeights]:
        """In torch and in fp32, because the graphs do not output their attention weights."""
        return [record_attention(self.model.network, self.model.tokenizer, pair) for pair in pairs]
