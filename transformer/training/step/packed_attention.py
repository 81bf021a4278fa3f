"""Attention over packed sentences on any device: several sentences share a row, under a block-diagonal mask.

A CPU multiplies a few full rows of one width much faster than one short padded row per sentence, and at these lengths
torch's fused kernel is slower than either. A bucket is all the rows of one width: (rows * heads, width, d_k).
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from transformer.data.token_store import Indices, get_sequence_positions
from transformer.model import Layout
from transformer.runtime.devices import copy_to_device
from transformer.runtime.tensors import make_additive_mask, round_up

_WIDTH_MULTIPLE = 32  # bf16 elements in a vector register; torch's softmax is five times slower on a partial one


def pack_sequences(lengths: Indices) -> tuple[Indices, Indices, Indices]:
    """First-fit decreasing bin packing, where a row must hold both sides of a pair. lengths: (pairs, 2).

    Returns each pair's row, its first column on each side, and each row's width. The widest rows come first.
    """
    rows, columns = np.empty(len(lengths), np.int64), np.empty_like(lengths)
    widths: list[int] = []
    free_source, free_target = np.zeros((2, len(lengths)), np.int64)  # unused columns in each row
    for pair in np.argsort(-lengths.max(axis=1), kind="stable").tolist():
        source_length, target_length = lengths[pair].tolist()
        fits = (free_source >= source_length) & (free_target >= target_length)
        row = int(fits.argmax())
        if not fits[row]:
            row = len(widths)
            widths.append(round_up(max(source_length, target_length), _WIDTH_MULTIPLE))
            free_source[row] = free_target[row] = widths[row]
        rows[pair], columns[pair] = row, (widths[row] - free_source[row], widths[row] - free_target[row])
        free_source[row] -= source_length
        free_target[row] -= target_length
    return rows, columns, np.array(widths)


@dataclass(frozen=True)
class _SideIndex:
    """Maps one side's packed tokens to the cells of the buckets, and back.

    The packed tokens end with padding, which no loss depends on, and which counts as a sentence of one token. Empty
    cells read that padding, so the backward pass is also a gather, which is faster than a scatter.
    """

    bucket_shapes: list[tuple[int, int]]  # (rows, width)
    head_count: int
    token_indices: Tensor  # for each cell of each head, an index into (tokens * heads)
    cell_indices: Tensor  # the inverse
    segment_ids: Tensor  # for each cell, the index of its pair, or -1 if it is empty

    def to(self, device: torch.device) -> Self:
        tensors = (copy_to_device(x, device) for x in (self.token_indices, self.cell_indices, self.segment_ids))
        return type(self)(self.bucket_shapes, self.head_count, *tensors)

    def split_buckets(self, cells: Tensor, head_count: int) -> list[Tensor]:
        """(cells * head_count, ...) -> for each bucket, (rows * head_count, width, ...)"""
        parts = cells.split([row_count * head_count * width for row_count, width in self.bucket_shapes])
        return [part.unflatten(0, (-1, width)) for part, (_, width) in zip(parts, self.bucket_shapes, strict=True)]

    def gather_buckets(self, x: Tensor) -> list[Tensor]:
        """x: (tokens, heads, d_k)"""
        return self.split_buckets(x.flatten(0, 1).index_select(0, self.token_indices), self.head_count)

    def multiply_buckets(self, left: list[Tensor], right: list[Tensor]) -> Tensor:
        """A batched matmul for each bucket, gathered into (tokens * heads, d_k)."""
        cells = right[0].new_empty(len(self.token_indices), right[0].size(2))
        for a, b, output in zip(left, right, self.split_buckets(cells, self.head_count), strict=True):
            torch.bmm(a, b, out=output)
        return cells.index_select(0, self.cell_indices)


class _BlockDiagonalAttention(torch.autograd.Function):
    """Equation 1 with a manual backward pass, because autograd's would transpose and copy the buckets."""

    @staticmethod
    def forward(ctx: Any, layout: "BlockDiagonalLayout", q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qs, ks, vs = layout.queries.gather_buckets(q), layout.keys.gather_buckets(k), layout.keys.gather_buckets(v)
        ctx.layout, ctx.scale = layout, q.size(2) ** -0.5
        with torch.autocast(q.device.type, enabled=False):
            weights = [
                torch.baddbmm(mask, q, k.mT, alpha=ctx.scale).softmax(2)
                for mask, q, k in zip(layout.masks, qs, ks, strict=True)
            ]
        ctx.save_for_backward(*qs, *ks, *vs, *weights)
        return layout.queries.multiply_buckets(weights, vs).view_as(q)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, saved, bucket_count = (
            ctx.layout.queries,
            ctx.layout.keys,
            ctx.saved_tensors,
            len(ctx.layout.masks),
        )
        qs, ks, vs, weights = (saved[start : start + bucket_count] for start in range(0, len(saved), bucket_count))
        output_gradients = queries.gather_buckets(gradient)
        score_gradients = [
            torch._softmax_backward_data(torch.bmm(output_gradient, v.mT), p, 2, p.dtype).mul_(ctx.scale)
            for output_gradient, v, p in zip(output_gradients, vs, weights, strict=True)
        ]
        input_gradients = (
            queries.multiply_buckets(score_gradients, ks),
            keys.multiply_buckets([bucket.mT for bucket in score_gradients], qs),
            keys.multiply_buckets([bucket.mT for bucket in weights], output_gradients),
        )
        return None, *(x.view(-1, *gradient.shape[1:]) for x in input_gradients)


class BlockDiagonalLayout(Layout):
    def __init__(self, queries: _SideIndex, keys: _SideIndex, is_causal: bool, dtype: torch.dtype) -> None:
        self.queries, self.keys = queries, keys
        self.masks = []  # for each bucket, additive: (rows * heads, width, width)
        query_ids, key_ids = (side.split_buckets(side.segment_ids, head_count=1) for side in (queries, keys))
        for query_segments, key_segments in zip(query_ids, key_ids, strict=True):
            may_attend = query_segments[:, :, None] == key_segments[:, None, :]
            mask = make_additive_mask(may_attend.tril_() if is_causal else may_attend, dtype)
            self.masks.append(mask.repeat_interleave(queries.head_count, dim=0))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v and the result: (tokens, heads, d_k)."""
        return _BlockDiagonalAttention.apply(self, q, k, v)


@dataclass(frozen=True)
class BlockDiagonalIndex:
    source: _SideIndex
    target: _SideIndex

    @classmethod
    def from_lengths(cls, lengths: Indices, padded_sizes: tuple[int, int], head_count: int) -> Self:
        """lengths: (pairs, 2). `padded_sizes` count each side's tokens, including at least one of padding."""
        lengths = np.concatenate([lengths, [[1, 1]]])
        rows, columns, widths = pack_sequences(lengths)
        row_offsets = widths.cumsum() - widths
        bucket_shapes = [(int((widths == width).sum()), int(width)) for width in np.unique(widths)[::-1]]
        sides = []
        for side, padded_size in enumerate(padded_sizes):
            pair = np.repeat(np.arange(len(lengths)), lengths[:, side])  # for each token, like `row` and `column`
            row, column = rows[pair], columns[pair, side] + get_sequence_positions(lengths[:, side])
            segment_ids = np.full(widths.sum(), -1)
            segment_ids[row_offsets[row] + column] = pair
            cells = (row_offsets[row] * head_count + column)[:, None] + widths[row, None] * np.arange(head_count)
            token_indices = np.full(widths.sum() * head_count, cells.size - 1)
            token_indices[cells.ravel()] = np.arange(cells.size)
            cell_indices = np.pad(cells, ((0, padded_size - len(cells)), (0, 0)), "edge").ravel()
            tensors = map(torch.from_numpy, (token_indices, cell_indices, segment_ids))
            sides.append(_SideIndex(bucket_shapes, head_count, *tensors))
        return cls(*sides)

    def to(self, device: torch.device) -> Self:
        return type(self)(self.source.to(device), self.target.to(device))

    def create_layouts(self, dtype: torch.dtype) -> tuple[Layout, Layout, Layout]:
        """For encoder self-attention, decoder self-attention and cross-attention, with masks in `dtype`."""
        return (
            BlockDiagonalLayout(self.source, self.source, is_causal=False, dtype=dtype),
            BlockDiagonalLayout(self.target, self.target, is_causal=True, dtype=dtype),
            BlockDiagonalLayout(self.target, self.source, is_causal=False, dtype=dtype),
        )
