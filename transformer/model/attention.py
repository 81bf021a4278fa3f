"""Attention (section 3.2)."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

type QKV = tuple[Tensor, Tensor, Tensor]


def scaled_dot_product_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Equation 1: softmax(Q K^T / sqrt(d_k)) V.

    q: (..., queries, d_k); k: (..., keys, d_k); v: (..., keys, d_v).
    mask: broadcasts to (..., queries, keys); True means "may attend".
    Returns the output (..., queries, d_v) and the weights (..., queries, keys).
    """
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    if mask is None:
        weights = scores.softmax(dim=-1)
    else:
        is_masked = mask.logical_not()
        # Not -inf: a query with no visible key gets zero weights, instead of NaN.
        weights = scores.masked_fill(is_masked, torch.finfo(scores.dtype).min).softmax(dim=-1).masked_fill(is_masked, 0)
    return weights @ v, weights


def causal_mask(length: int, device: torch.device | None = None) -> Tensor:
    """(length, length): position i may attend to positions up to i (section 3.2.3)."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


class Layout(ABC):
    """Defines which queries attend to which keys.

    Everything else in a layer treats each token independently, so only the layout differs between
    padded rows (`Masked`, below), sentences packed end to end, and decoding with a KV cache.
    """

    def project(self, attention: "MultiHeadAttention", query: Tensor, key: Tensor, value: Tensor) -> QKV:
        """A KV cache overrides this, to reuse the keys and values of earlier steps."""
        return attention.project(query, key, value)

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Equation 1 for each head. q and the result: (..., heads, d_k)."""


class Masked(Layout):
    """One sentence per row. mask: (queries, keys) or (batch, queries or 1, keys); None masks nothing."""

    def __init__(self, mask: Tensor | None = None) -> None:
        self.mask = mask.unsqueeze(1) if mask is not None and mask.dim() == 3 else mask  # the same for all heads

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(-3, -2) for x in (q, k, v))  # (batch, heads, length, d_k)
        output, weights = scaled_dot_product_attention(q, k, v, self.mask)
        self.observe(weights)
        return output.transpose(-3, -2)

    def observe(self, weights: Tensor) -> None:
        """Override to record each layer's weights: (batch, heads, queries, keys)."""


type Mask = Tensor | Layout | None  # a plain tensor means Masked(tensor)


class MultiHeadAttention(nn.Module):
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O, with head_i = Attention(Q W_i^Q, K W_i^K, V W_i^V)."""

    def __init__(self, d_model: int = 512, num_heads: int = 8) -> None:
        super().__init__()
        if d_model % num_heads:
            raise ValueError(f"d_model ({d_model}) must be a multiple of num_heads ({num_heads})")
        self.num_heads = num_heads
        # Each is the concatenation of the h heads' matrices.
        self.w_q = nn.Linear(d_model, d_model)
        self.w_k = nn.Linear(d_model, d_model)
        self.w_v = nn.Linear(d_model, d_model)
        self.w_o = nn.Linear(d_model, d_model)

    def split_heads(self, x: Tensor) -> Tensor:
        """(..., d_model) -> (..., heads, d_k)"""
        return x.unflatten(-1, (self.num_heads, -1))

    def project(self, query: Tensor, key: Tensor, value: Tensor) -> QKV:
        """Q W^Q, K W^K and V W^V: (..., d_model) each -> (..., heads, d_k) each"""
        return self.split_heads(self.w_q(query)), self.split_heads(self.w_k(key)), self.split_heads(self.w_v(value))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask = None) -> Tensor:
        """query and the result: (batch, queries, d_model); key, value: (batch, keys, d_model)."""
        layout = mask if isinstance(mask, Layout) else Masked(mask)
        q, k, v = layout.project(self, query, key, value)
        return self.w_o(layout.attend(q, k, v).flatten(-2))
