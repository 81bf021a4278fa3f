"""The network's side of a decoding step, for batches of one shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from transformer.decoding.cuda.kv_cache import StaticKVCache, create_dense_layout
from transformer.model import Transformer
from transformer.runtime.tensors import make_additive_mask


class SearchShape(NamedTuple):
    sentence_count: int
    source_length: int
    step_count: int
    beam: int

    def count_cache_slots(self) -> int:
        """For each layer's keys, and again for its values."""
        return self.sentence_count * (self.source_length + self.step_count * self.beam)


class StaticDecoder:
    """Methods work on the first rows of the batch: as many as their arguments have."""

    def __init__(self, network: Transformer, shape: SearchShape, cache_memory: Tensor) -> None:
        """cache_memory: (layers, 2, shape.count_cache_slots(), d_model). Other decoders may use it between batches."""
        self.network, self.beam, self.cache_memory = network, shape.beam, cache_memory
        sentence_count, source_length, step_count, beam = shape
        self.cross_cache, self.self_cache = (
            part.unflatten(2, (sentence_count, -1))
            for part in cache_memory.split([sentence_count * source_length, sentence_count * step_count * beam], dim=2)
        )
        self.source_mask = cache_memory.new_zeros(sentence_count, 1, 1, source_length)
        self.ancestor_mask = cache_memory.new_zeros(sentence_count, 1, beam, step_count * beam)
        self.source_positions = torch.arange(source_length, device=cache_memory.device)
        self.beam_indices = torch.arange(beam, device=cache_memory.device)
        # Among the slots of the current step, each beam attends only to its own.
        self.step_mask = make_additive_mask(self.beam_indices[:, None] == self.beam_indices, cache_memory.dtype)
        self.dummy_memory = cache_memory.new_zeros(1, network.d_model)

    def encode_sources(self, sources: Tensor) -> Tensor:
        """Starts a batch. sources: (sentences, source_length), padded. Returns (sentences * source_length, d_model)."""
        network = self.network
        self.self_cache.zero_()  # a NaN from an earlier batch would propagate through the mask
        self.ancestor_mask.fill_(-torch.inf)
        self.source_mask.copy_(make_additive_mask(sources != network.pad_id, self.source_mask.dtype)[:, None, None])
        x = network.embed(sources.flatten(), self.source_positions.repeat(len(sources)))
        return network.encoder(x, create_dense_layout(self.source_mask))

    def decode_step(self, tokens: Tensor, step: Tensor, cached_step_count: int, memory: Tensor | None) -> Tensor:
        """tokens: (rows, beam); step: (1,), less than `cached_step_count`. Returns states: (rows * beam, d_model).

        `memory` is the result of `encode_sources` at the first step, and None after it.
        """
        network, beam, row_count, slot_count = self.network, self.beam, len(tokens), cached_step_count * self.beam
        slots = torch.add(self.beam_indices, step, alpha=beam)
        mask = self.ancestor_mask[:row_count, :, :, :slot_count]
        mask.index_copy_(3, slots, self.step_mask.expand(row_count, 1, -1, -1))
        self_cache = StaticKVCache(self.self_cache[:, :, :row_count, :slot_count], mask, beam, slots)
        source_slots = None if memory is None else self.source_positions
        cross_cache = StaticKVCache(
            self.cross_cache[:, :, :row_count], self.source_mask[:row_count], beam, source_slots
        )
        memory = self.dummy_memory if memory is None else memory  # `project` needs an input, even if it is cached
        return network.decoder(network.embed(tokens.flatten(), step), memory, self_cache, cross_cache)

    def reorder_beams(self, parents: Tensor, cached_step_count: int) -> None:
        """parents: (rows, beam)"""
        if self.beam > 1:
            mask = self.ancestor_mask[: len(parents), :, :, : cached_step_count * self.beam]
            mask.copy_(mask.gather(2, parents[:, None, :, None].expand_as(mask)))

    def compact_batch(self, rows: Tensor, step_count: int) -> None:
        """Row i becomes the former row rows[i], after `step_count` steps."""
        # Layer by layer, so that the temporary copy is small.
        for cache in (*self.cross_cache, *self.self_cache[:, :, :, : step_count * self.beam]):
            cache[:, : len(rows)] = cache[:, rows]
        for mask in (self.source_mask, self.ancestor_mask):
            mask[: len(rows)] = mask[rows]
