"""Incremental decoding in torch, with a KV cache.

The layers see one flat row per active hypothesis. Attention pads these to (sentences, beam), and treats a sentence's
hypotheses as its query positions. So source keys are stored once per sentence, and target keys are never reordered or
copied between beams: a mask selects each hypothesis's ancestors.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from transformer.decoding.padding import PaddingIndex, make_length_mask
from transformer.decoding.search import IncrementalDecoder
from transformer.model import QKV, Layout, MultiHeadAttention, Transformer
from transformer.runtime.devices import copy_to_device
from transformer.runtime.tensors import make_additive_mask

_SIMD_WIDTH = 16  # fp32 elements in a vector register


def _compute_cpu_softmax(scores: Tensor) -> Tensor:
    """`scores.softmax(-1)`. torch's CPU kernel is ten times slower on rows that are shorter than a vector register."""
    width = scores.size(-1)
    if width >= _SIMD_WIDTH:
        return scores.softmax(-1)
    return F.pad(scores, (0, _SIMD_WIDTH - width), value=-torch.inf).softmax(-1)[..., :width]


def _pad_heads(x: Tensor, index: PaddingIndex) -> Tensor:
    """(tokens, heads, d_k) -> (sentences, heads, columns, d_k)"""
    return index.pad_tokens(x).transpose(1, 2)


class PaddedLayout(Layout):
    """Self-attention for flat tokens: each attends to the keys in its row of `queries`."""

    def __init__(self, query_index: PaddingIndex, mask: Tensor | None) -> None:
        """mask: (sentences, 1, queries or 1, keys), additive."""
        self.query_index, self.mask = query_index, mask

    @property
    def uses_matmuls(self) -> bool:
        """On a CPU, two matmuls are faster than torch's fused kernel, unless each sentence has only one query."""
        return self.query_index.device.type == "cpu" and self.query_index.shape[1] > 1

    def project(self, attention: MultiHeadAttention, query: Tensor, key: Tensor, value: Tensor) -> QKV:
        q, k, v = attention.project(query, key, value)
        return q, _pad_heads(k, self.query_index), _pad_heads(v, self.query_index)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q and the result: (tokens, heads, d_k); k, v: (sentences, heads, keys, d_k)."""
        q = _pad_heads(q, self.query_index)
        if self.uses_matmuls:
            scores = (q @ k.mT).mul_(q.size(-1) ** -0.5)
            if self.mask is not None:
                scores += self.mask
            output = _compute_cpu_softmax(scores) @ v
        else:
            output = F.scaled_dot_product_attention(q, k, v, self.mask)
        return self.query_index.unpad_tokens(output.transpose(1, 2))


class KVCache(PaddedLayout):
    """Keeps each layer's keys and values between steps. Layers are identified by call order: they may share modules."""

    def __init__(self, query_index: PaddingIndex, mask: Tensor | None) -> None:
        super().__init__(query_index, mask)
        self.kv_by_layer: dict[int, tuple[Tensor, Tensor]] = {}  # (sentences, heads, keys, d_k) each
        self.layer_indices = itertools.count()

    def begin_step(self, query_index: PaddingIndex) -> None:
        self.query_index, self.layer_indices = query_index, itertools.count()

    def move_rows(self, from_rows: Tensor, to_rows: Tensor, row_count: int, key_count: int | None = None) -> None:
        """Copy the first `key_count` keys of `from_rows` over `to_rows`, then keep the first `row_count` rows."""
        if self.mask is not None:
            self.mask = self.mask.index_copy_(0, to_rows, self.mask[from_rows])[:row_count]
        for layer, (k, v) in self.kv_by_layer.items():
            for tensor in (k[:, :, :key_count], v[:, :, :key_count]) if len(to_rows) else ():
                tensor.index_copy_(0, to_rows, tensor.index_select(0, from_rows))
            self.kv_by_layer[layer] = k[:row_count], v[:row_count]


class CrossAttentionCache(KVCache):
    """Stores the source's keys and values at the first step. Later steps use only the queries of `project`."""

    def __init__(self, query_index: PaddingIndex, source: PaddedLayout) -> None:
        super().__init__(query_index, source.mask)
        self.source_index = source.query_index

    def project(self, attention: MultiHeadAttention, query: Tensor, key: Tensor, value: Tensor) -> QKV:
        q, k, v = attention.project(query, key, value)
        layer = next(self.layer_indices)
        if layer not in self.kv_by_layer:
            k, v = _pad_heads(k, self.source_index), _pad_heads(v, self.source_index)
            # q @ k.mT is faster if k.mT is contiguous.
            self.kv_by_layer[layer] = k.mT.contiguous().mT if self.uses_matmuls else k.contiguous(), v.contiguous()
        return q, *self.kv_by_layer[layer]


class SelfAttentionCache(KVCache):
    """Slot step * beam + b holds the key and value of beam b at that step. `mask` selects each beam's ancestors."""

    def __init__(self, query_index: PaddingIndex, initial_steps: int, dtype: torch.dtype) -> None:
        sentence_count, self.beam = query_index.shape
        self.initial_slot_count, self.used_slot_count = initial_steps * self.beam, 0
        # Among the slots of the current step, each beam attends only to its own.
        self.step_mask = make_additive_mask(torch.eye(self.beam, dtype=torch.bool, device=query_index.device), dtype)
        super().__init__(
            query_index, self.step_mask.new_empty(sentence_count, 1, self.beam, 0) if self.beam > 1 else None
        )

    def begin_step(self, query_index: PaddingIndex) -> None:
        super().begin_step(query_index)
        self.used_slot_count += self.beam
        if self.mask is not None:
            self.mask = torch.cat([self.mask, self.step_mask.expand(len(self.mask), 1, -1, -1)], dim=3)

    def project(self, attention: MultiHeadAttention, query: Tensor, key: Tensor, value: Tensor) -> QKV:
        q, k, v = super().project(attention, query, key, value)
        layer = next(self.layer_indices)
        keys, values = self.kv_by_layer.get(layer) or (k[:, :, :0], v[:, :, :0])
        slot_count = self.used_slot_count
        if keys.size(2) < slot_count:
            keys, values = self.kv_by_layer[layer] = self._grow_cache(keys), self._grow_cache(values)
        keys.narrow(2, slot_count - self.beam, self.beam).copy_(k)
        values.narrow(2, slot_count - self.beam, self.beam).copy_(v)
        return q, keys.narrow(2, 0, slot_count), values.narrow(2, 0, slot_count)

    def _grow_cache(self, cache: Tensor) -> Tensor:
        sentence_count, head_count, slot_count, d_k = cache.shape
        grown = cache.new_empty(sentence_count, head_count, max(self.initial_slot_count, 2 * slot_count), d_k)
        grown[:, :, :slot_count] = cache
        return grown

    def reorder_beams(self, parents: Tensor) -> None:
        """parents: (sentences, beam)"""
        if self.mask is not None:
            self.mask = self.mask.gather(2, parents[:, None, :, None].expand_as(self.mask))


class CachedDecoder(IncrementalDecoder):
    """Decodes with any module that has `embedding`, `embed`, `decoder` and `generator` as `Transformer` does."""

    def __init__(self, network: Transformer, sources: Sequence[list[int]], beam: int, max_steps: int) -> None:
        """Each source includes its end token. For a network without an encoder, every source is empty."""
        weight = network.embedding.weight
        self.network, self.device = network, weight.device
        self.all_beams_index = PaddingIndex(np.ones((len(sources), beam), bool), self.device)
        self.memory: Tensor | None = None
        self.cross_cache = KVCache(self.all_beams_index, None)
        if any(sources):
            self._encode_sources(sources)
        # Few translations approach the limit, and touching new pages is slow. So the cache starts smaller, and grows.
        self.self_cache = SelfAttentionCache(self.all_beams_index, -(-max_steps // 3), weight.dtype)
        self.position = torch.zeros(1, dtype=torch.long, device=self.device)

    def _encode_sources(self, sources: Sequence[list[int]]) -> None:
        mask = make_length_mask(sources)
        tokens, positions = (copy_to_device(x, self.device) for x in (np.concatenate(sources), mask.nonzero()[1]))
        x = self.network.embed(tokens, positions)
        additive_mask = make_additive_mask(copy_to_device(mask[:, None, None, :], self.device), x.dtype)
        layout = PaddedLayout(PaddingIndex(mask, self.device), additive_mask)
        self.memory = self.network.encoder(x, layout)
        self.cross_cache = CrossAttentionCache(self.all_beams_index, layout)

    def forward(self, tokens: Tensor, active_index: PaddingIndex) -> Tensor:
        """`decode_step`, for tokens (sentences, beam) that are on the device."""
        self.cross_cache.begin_step(active_index)
        self.self_cache.begin_step(active_index)
        x = self.network.embed(active_index.unpad_tokens(tokens), self.position)
        self.position += 1
        states = self.network.decoder(x, self.memory, self.self_cache, self.cross_cache)
        if self.memory is not None:
            self.memory = self.memory[:1]  # its keys and values are now cached, but `project` still needs an input
        return self.network.generator(states)

    def decode_step(self, tokens: np.ndarray, active_mask: np.ndarray) -> Tensor:
        return self.forward(copy_to_device(tokens, self.device), PaddingIndex(active_mask, self.device))

    def read(self, prompt: Sequence[int]) -> None:
        """Prefill every hypothesis with `prompt`, before the search starts."""
        for token in prompt:
            self.forward(torch.full(self.all_beams_index.shape, token, device=self.device), self.all_beams_index)

    def reorder_beams(self, parents: np.ndarray) -> None:
        self.self_cache.reorder_beams(copy_to_device(parents, self.device))

    def compact_batch(self, rows: np.ndarray) -> None:
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        from_rows, to_rows = copy_to_device(rows[moved], self.device), copy_to_device(moved, self.device)
        self.cross_cache.move_rows(from_rows, to_rows, len(rows))
        self.self_cache.move_rows(from_rows, to_rows, len(rows), self.self_cache.used_slot_count)
