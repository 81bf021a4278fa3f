"""Replaces the paper's additive positions by rotary positions (RoPE, Su et al. 2021), then trains and translates.

python examples/rotary.py runs/rotary "The dog sees a red ball."

Packed training and cached decoding give the layers flat (tokens, d_model) tensors, whose shape says nothing about
positions. Only `embed` receives them. So it appends each token's sinusoids to its embedding, and each stack splits them
off and passes them to self-attention with the mask. No module keeps state, so threads and CUDA graphs need no care.
"""

import argparse
import math
from typing import Any

import torch
from torch import Tensor

from transformer import Decoder, Encoder, MultiHeadAttention, PositionalEncoding, Transformer, Translator, train
from transformer.model import QKV, causal_mask


class RotaryEncoding(PositionalEncoding):
    """Appends the paper's sinusoids for one head's width, d_k. They are the sines and cosines of RoPE's angles."""

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """(..., width) -> (..., width + d_k)"""
        sinusoids = super().forward(torch.zeros_like(x[..., : self.d_model]), positions)
        return torch.cat([x, sinusoids], dim=-1)


def split_sinusoids(x: Tensor, stack: Encoder | Decoder) -> tuple[Tensor, Tensor]:
    """(..., d_model + d_k) -> (..., d_model), (..., d_k)"""
    d_model = stack.layers[0].self_attention.w_q.in_features
    return x[..., :d_model].contiguous(), x[..., d_model:].contiguous()


def rotate_pairs(x: Tensor, sinusoids: Tensor) -> Tensor:
    """Rotates channels 2i and 2i + 1 by angle i. x and the result: (..., heads, d_k); sinusoids: (..., d_k)."""
    sin, cos = sinusoids[..., 0::2].unsqueeze(-2), sinusoids[..., 1::2].unsqueeze(-2)
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(x.dtype)


class RotaryAttention(MultiHeadAttention):
    """Self-attention. A KV cache stores the results of `project`, so the rotation must happen there."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: tuple[Any, Tensor]) -> Tensor:
        mask, sinusoids = mask
        return super().forward((query, sinusoids), key, value, mask)  # every layout passes its query on to `project`

    def project(self, query: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> QKV:
        query, sinusoids = query
        q, k, v = super().project(query, key, value)
        return rotate_pairs(q, sinusoids), rotate_pairs(k, sinusoids), v


class RotaryEncoder(Encoder):
    def forward(self, x: Tensor, mask: Any = None) -> Tensor:
        x, sinusoids = split_sinusoids(x, self)
        return super().forward(x, (mask, sinusoids))


class RotaryDecoder(Decoder):
    def forward(self, x: Tensor, memory: Tensor | None = None, mask: Any = None, memory_mask: Any = None) -> Tensor:
        x, sinusoids = split_sinusoids(x, self)
        mask = causal_mask(x.size(-2), x.device) if mask is None else mask
        return super().forward(x, memory, (mask, sinusoids), memory_mask)


class RotaryTransformer(Transformer):
    """Cross-attention is unchanged: a source position and a target position have no meaningful distance."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        arguments, initial_weights = self.arguments, self.state_dict()
        head_count = arguments["num_heads"]
        if self.d_model % (2 * head_count):
            raise ValueError(f"rotary positions require an even d_model / num_heads, not {self.d_model // head_count}")
        layer_keys = "d_model", "num_heads", "d_ff", "dropout", "pre_norm", "activation"
        layer_arguments = {key: arguments[key] for key in layer_keys}
        self.positional_encoding = RotaryEncoding(self.d_model // head_count)
        self.encoder = RotaryEncoder(arguments["encoder_layers"], **layer_arguments)
        self.decoder = RotaryDecoder(arguments["decoder_layers"], **layer_arguments)
        for layer in [*self.encoder.layers, *self.decoder.layers]:
            layer.self_attention = RotaryAttention(self.d_model, head_count)
        self.load_state_dict(initial_weights)  # keeps the initialization of Transformer

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """(..., length) ids -> (..., length, d_model + d_k). Dropout must not reach the sinusoids."""
        return self.positional_encoding(self.dropout(self.embedding(tokens) * math.sqrt(self.d_model)), positions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the run directory")
    parser.add_argument("text", help="an English sentence to translate")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()

    corpora = {split: {"demo": split} for split in ("train", "valid", "test")}
    shape = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 64, "num_heads": 4, "d_ff": 128, "dropout": 0}
    config = {
        "output": options.output,
        "data": {"source_lang": "en", "target_lang": "de", "vocab_size": 640, **corpora},
        "model": {"class_name": "RotaryTransformer", **shape},
        "train": {"max_steps": options.steps, "batch_tokens": 1000},
    }
    run = train(config)

    backends = {
        "eager": {"enforce_eager": True},
        "ONNX fp32": {"device": "cpu", "precision": "fp32"},
        "ONNX int8": {"device": "cpu", "precision": "int8"},
    }
    if torch.cuda.is_available():
        backends["CUDA"] = {"device": "cuda"}
    for name, arguments in backends.items():
        [translation] = Translator.load(run, **arguments).translate([options.text])
        print(f"{name}: {translation}")


if __name__ == "__main__":
    main()
