"""The paper's model. Read in this order: attention, positions, layers, stacks."""

from .attention import QKV, Layout, Masked, MultiHeadAttention, causal_mask, scaled_dot_product_attention
from .layers import DecoderLayer, EncoderLayer
from .positions import PositionalEncoding
from .stacks import Decoder, Encoder, Transformer

__all__ = [
    "QKV",
    "Decoder",
    "DecoderLayer",
    "Encoder",
    "EncoderLayer",
    "Layout",
    "Masked",
    "MultiHeadAttention",
    "PositionalEncoding",
    "Transformer",
    "causal_mask",
    "scaled_dot_product_attention",
]
