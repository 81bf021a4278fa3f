"""KV caches that are views of preallocated memory. The slots and masks are those of `decoding.cache`."""

import numpy as np
from torch import Tensor

from transformer.decoding.cache import KVCache, PaddedLayout
from transformer.decoding.padding import PaddingIndex
from transformer.model import QKV, MultiHeadAttention


def create_dense_layout(mask: Tensor) -> PaddedLayout:
    """Self-attention for all the cells of a padded batch. mask: (sentences, 1, 1, length), additive."""
    return PaddedLayout(PaddingIndex(np.ones((len(mask), mask.size(3)), bool), mask.device), mask)


class StaticKVCache(KVCache):
    """Serves one decoding step."""

    def __init__(self, storage: Tensor, mask: Tensor, beam: int, write_slots: Tensor | None) -> None:
        """storage: (layers, 2, sentences, slots, d_model); mask: (sentences, 1, beam or 1, slots), additive.

        The keys and values that the layers project are written to `write_slots`, or discarded if it is None.
        """
        super().__init__(PaddingIndex(np.ones((len(mask), beam), bool), mask.device), mask)
        self.storage, self.write_slots = storage, write_slots

    def project(self, attention: MultiHeadAttention, query: Tensor, key: Tensor, value: Tensor) -> QKV:
        q, k, v = attention.project(query, key, value)
        cached = []
        for storage, x in zip(self.storage[next(self.layer_indices)], (k, v), strict=True):
            storage = storage.unflatten(2, x.shape[1:])  # (sentences, slots, heads, d_k)
            if self.write_slots is not None:
                storage.index_copy_(1, self.write_slots, x.unflatten(0, (len(storage), -1)))
            cached.append(storage.transpose(1, 2))
        return q, cached[0], cached[1]
