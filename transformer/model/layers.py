"""The two kinds of layer in Figure 1 (section 3.1)."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Mask, MultiHeadAttention, causal_mask

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}


class FeedForward(nn.Module):
    """Equation 2: max(0, x W_1 + b_1) W_2 + b_2, applied to each position independently."""

    def __init__(self, d_model: int, d_ff: int, activation: str) -> None:
        super().__init__()
        self.w_1 = nn.Linear(d_model, d_ff)
        self.activation = ACTIVATIONS[activation]
        self.w_2 = nn.Linear(d_ff, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.activation(self.w_1(x)))


class AddAndNorm(nn.Module):
    """LayerNorm(x + Dropout(Sublayer(x))). `pre_norm` moves the norm into the branch, which trains more easily."""

    def __init__(self, d_model: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(sublayer(self.norm(x)))
        return self.norm(x + self.dropout(sublayer(x)))


class EncoderLayer(nn.Module):
    """Self-attention, then feed-forward."""

    def __init__(
        self,
        d_model: int = 512,
        num_heads: int = 8,
        d_ff: int = 2048,
        dropout: float = 0.1,
        pre_norm: bool = False,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(d_model, num_heads)
        self.feed_forward = FeedForward(d_model, d_ff, activation)
        self.around_self_attention = AddAndNorm(d_model, dropout, pre_norm)
        self.around_feed_forward = AddAndNorm(d_model, dropout, pre_norm)

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        """x and the result: (batch, length, d_model)."""
        x = self.around_self_attention(x, lambda x: self.self_attention(x, x, x, mask))
        return self.around_feed_forward(x, self.feed_forward)


class DecoderLayer(nn.Module):
    """Masked self-attention, attention to the encoder's output (`memory`), then feed-forward.

    Without `cross_attention` the second sublayer is omitted, as in GPT.
    """

    def __init__(
        self,
        d_model: int = 512,
        num_heads: int = 8,
        d_ff: int = 2048,
        dropout: float = 0.1,
        pre_norm: bool = False,
        activation: str = "relu",
        cross_attention: bool = True,
    ) -> None:
        super().__init__()
        self.has_cross_attention = cross_attention
        self.self_attention = MultiHeadAttention(d_model, num_heads)
        self.around_self_attention = AddAndNorm(d_model, dropout, pre_norm)
        if cross_attention:
            self.cross_attention = MultiHeadAttention(d_model, num_heads)
            self.around_cross_attention = AddAndNorm(d_model, dropout, pre_norm)
        self.feed_forward = FeedForward(d_model, d_ff, activation)
        self.around_feed_forward = AddAndNorm(d_model, dropout, pre_norm)

    def forward(self, x: Tensor, memory: Tensor | None = None, mask: Mask = None, memory_mask: Mask = None) -> Tensor:
        """x and the result: (batch, length, d_model); memory: (batch, source length, d_model).

        Without a `mask`, self-attention is causal.
        """
        if mask is None:
            mask = causal_mask(x.size(-2), x.device)
        x = self.around_self_attention(x, lambda x: self.self_attention(x, x, x, mask))
        if self.has_cross_attention:
            x = self.around_cross_attention(x, lambda x: self.cross_attention(x, memory, memory, memory_mask))
        return self.around_feed_forward(x, self.feed_forward)
