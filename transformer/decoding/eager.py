"""The eager backend: plain torch, on any device and for any operation."""

import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from transformer.decoding.attention_weights import record_attention, record_cross_attention
from transformer.decoding.backend import AttentionWeights, Backend, Hypothesis, SearchOptions, TokenPair
from transformer.decoding.batching import (
    attend_one_batch,
    batch_pairs,
    batch_sources,
    score_one_batch,
    search_one_batch,
)
from transformer.decoding.cache import CachedDecoder
from transformer.decoding.ensemble import average_logits, combine_decoders
from transformer.decoding.padding import pad_sequences
from transformer.decoding.search import IncrementalDecoder
from transformer.model import Transformer
from transformer.runtime.threads import get_worker_count, map_parallel
from transformer.storage import TranslationModel


def _convert_network(network: Transformer, device: torch.device, dtype: torch.dtype) -> Transformer:
    weight = network.embedding.weight
    return network if (weight.device, weight.dtype) == (device, dtype) else copy.deepcopy(network).to(device, dtype)


class EagerBackend(Backend):
    def __init__(self, model: TranslationModel, device: torch.device, dtype: torch.dtype) -> None:
        """Copies each network, unless it is already on `device` and in `dtype`."""
        self.model, self.device = model, device
        self.networks = [_convert_network(network, device, dtype) for network in model.networks]
        self.network = self.networks[0]  # attention weights are those of an ensemble's first member

    def create_decoder(self, sources: list[list[int]], beam: int, max_steps: int) -> IncrementalDecoder:
        return combine_decoders([CachedDecoder(network, sources, beam, max_steps) for network in self.networks])

    def _compute_logits(self, sources: list[list[int]], targets: Tensor) -> Tensor:
        padded_sources = pad_sequences(sources, self.network.pad_id, self.device)
        return average_logits(network(padded_sources, targets) for network in self.networks)

    def search_batch(self, sources: list[list[int]], options: SearchOptions) -> list[list[Hypothesis]]:
        batched = batch_sources(sources, options.batch_size)
        search = partial(search_one_batch, self.create_decoder, self.model.tokenizer, options)
        return batched.restore_order(map_parallel(search, batched.batches, get_worker_count(self.device)))

    def score_pairs(self, pairs: list[TokenPair]) -> list[float]:
        batched = batch_pairs(pairs, self.device, len(self.model.tokenizer))
        score = partial(score_one_batch, self._compute_logits, self.model, self.device)
        return batched.restore_order(map_parallel(score, batched.batches, get_worker_count(self.device)))

    def compute_cross_attention(self, pairs: list[TokenPair]) -> list[np.ndarray]:
        batched = batch_pairs(pairs, self.device, len(self.model.tokenizer))
        attend = partial(attend_one_batch, partial(record_cross_attention, self.network), self.model.tokenizer)
        return batched.restore_order(map_parallel(attend, batched.batches, get_worker_count(self.device)))

    def compute_attention(self, pairs: list[TokenPair]) -> list[AttentionWeights]:
        return [record_attention(self.network, self.model.tokenizer, pair) for pair in pairs]
