"""The encoder, the decoder and the whole model (Figure 1)."""

import math
from typing import Any

from torch import Tensor, nn

from .attention import Mask
from .layers import DecoderLayer, EncoderLayer
from .positions import PositionalEncoding


class Encoder(nn.Module):
    """N encoder layers. Attention is bidirectional, so on its own this is BERT's architecture."""

    def __init__(
        self,
        num_layers: int = 6,
        d_model: int = 512,
        num_heads: int = 8,
        d_ff: int = 2048,
        dropout: float = 0.1,
        pre_norm: bool = False,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            EncoderLayer(d_model, num_heads, d_ff, dropout, pre_norm, activation) for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(d_model) if pre_norm else nn.Identity()  # post-norm layers end with a LayerNorm

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        """x and the result: (batch, length, d_model)."""
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x)


class Decoder(nn.Module):
    """N decoder layers. Without `cross_attention` it needs no encoder, and predicts the next token as GPT does."""

    def __init__(
        self,
        num_layers: int = 6,
        d_model: int = 512,
        num_heads: int = 8,
        d_ff: int = 2048,
        dropout: float = 0.1,
        pre_norm: bool = False,
        activation: str = "relu",
        cross_attention: bool = True,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            DecoderLayer(d_model, num_heads, d_ff, dropout, pre_norm, activation, cross_attention)
            for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(d_model) if pre_norm else nn.Identity()

    def forward(self, x: Tensor, memory: Tensor | None = None, mask: Mask = None, memory_mask: Mask = None) -> Tensor:
        """x and the result: (batch, length, d_model); memory: (batch, source length, d_model)."""
        for layer in self.layers:
            x = layer(x, memory, mask, memory_mask)
        return self.norm(x)


class Transformer(nn.Module):
    """Token ids in, next-token logits out. The defaults are the paper's base model (Table 3)."""

    def __init__(
        self,
        vocab_size: int,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        d_model: int = 512,
        num_heads: int = 8,
        d_ff: int = 2048,
        dropout: float = 0.1,
        pre_norm: bool = False,
        activation: str = "relu",
        output_bias: bool = False,
        pad_id: int = 0,
    ) -> None:
        # `Transformer(**model.arguments)` builds the same architecture.
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self.arguments: dict[str, Any] = arguments
        self.d_model, self.pad_id = d_model, pad_id
        self.embedding = nn.Embedding(vocab_size, d_model)
        self.positional_encoding = PositionalEncoding(d_model)
        self.dropout = nn.Dropout(dropout)
        self.encoder = Encoder(encoder_layers, d_model, num_heads, d_ff, dropout, pre_norm, activation)
        self.decoder = Decoder(decoder_layers, d_model, num_heads, d_ff, dropout, pre_norm, activation)
        self.generator = nn.Linear(d_model, vocab_size, bias=output_bias)
        self.generator.weight = self.embedding.weight  # section 3.4: one matrix for source, target and output

        nn.init.normal_(self.embedding.weight, std=0.4 * d_model**-0.5)  # if larger, a token predicts itself
        for module in [*self.encoder.modules(), *self.decoder.modules()]:
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight, gain=0.5)  # small residual branches stabilize deep stacks
                nn.init.zeros_(module.bias)

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """(..., length) ids -> (..., length, d_model)"""
        return self.dropout(self.positional_encoding(self.embedding(tokens) * math.sqrt(self.d_model), positions))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """source: (batch, source length); target: (batch, target length), shifted right. Both are padded at the end.

        Returns logits: (batch, target length, vocab_size).
        """
        source_mask = (source != self.pad_id).unsqueeze(1)
        memory = self.encoder(self.embed(source), source_mask)
        return self.generator(self.decoder(self.embed(target), memory, memory_mask=source_mask))
