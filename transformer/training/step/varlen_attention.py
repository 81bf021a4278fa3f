"""Flash attention over packed sentences. It requires half precision and compute capability 8.0."""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from transformer.data.token_store import Indices
from transformer.model import Layout
from transformer.runtime.devices import copy_to_device


class VarlenLayout(Layout):
    def __init__(self, query_offsets: Tensor, key_offsets: Tensor, max_length: int, is_causal: bool) -> None:
        self.query_offsets, self.key_offsets = query_offsets, key_offsets
        self.max_length, self.is_causal = max_length, is_causal

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v and the result: (tokens, heads, d_k)."""
        window_size = (-1, 0) if self.is_causal else (-1, -1)
        bounds = self.query_offsets, self.key_offsets, self.max_length, self.max_length
        return cast(Tensor, varlen_attn(q, k, v, *bounds, window_size=window_size))


@dataclass(frozen=True)
class VarlenIndex:
    source_offsets: Tensor  # (sentences + 1,), int32: cumulative lengths
    target_offsets: Tensor
    max_length: int  # the same for every batch, because a new value would trigger a recompilation

    @classmethod
    def from_lengths(cls, lengths: Indices, max_length: int) -> Self:
        """lengths: (pairs, 2)"""
        source, target = (torch.from_numpy(np.r_[0, side.cumsum()].astype(np.int32)) for side in lengths.T)
        return cls(source, target, max_length)

    def to(self, device: torch.device) -> Self:
        source, target = copy_to_device(self.source_offsets, device), copy_to_device(self.target_offsets, device)
        return replace(self, source_offsets=source, target_offsets=target)

    def create_layouts(self, dtype: torch.dtype) -> tuple[Layout, Layout, Layout]:
        """For encoder self-attention, decoder self-attention and cross-attention."""
        source, target = self.source_offsets, self.target_offsets
        return (
            VarlenLayout(source, source, self.max_length, is_causal=False),
            VarlenLayout(target, target, self.max_length, is_causal=True),
            VarlenLayout(target, source, self.max_length, is_causal=False),
        )
