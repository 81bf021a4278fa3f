"""Equation 1 in ONNX operators, over an fp32 or int8 KV cache.

The keys and values of a batch exceed the CPU's caches, and each step reads them all, so memory bandwidth limits it.
"""

import numpy as np

from transformer.decoding.onnx.graph_builder import Value
from transformer.decoding.onnx.quantization import (
    SIGNED_RANGE,
    UNSIGNED_RANGE,
    WEIGHT_RANGE,
    WHOLE_AXIS_BLOCK_SIZE,
    quantize_rows,
    scale_column,
)


def _transpose_keys(keys: Value) -> Value:
    return keys.apply("Transpose", perm=[0, 1, 3, 2])


class FloatAttention:
    def __init__(self, d_k: int) -> None:
        self.d_k = d_k

    @property
    def cache_formats(self) -> list[tuple[int, type]]:
        """The width and the dtype of each result of `encode_kv`."""
        return [(self.d_k, np.float32)] * 2

    def encode_kv(self, k: Value, v: Value) -> list[Value]:
        """k, v: (tokens * heads, d_k). Returns what the cache stores: (tokens * heads, width) each."""
        return [k, v]

    def transpose_kv(self, kv: list[Value]) -> list[Value]:
        """From (sentences, heads, keys, width) each, to the memory layout that `attend` reads fastest."""
        k, v = kv
        return [_transpose_keys(k), v]

    def attend(self, q: Value, kv: list[Value], mask: Value, is_transposed: bool) -> Value:
        """q: (sentences, heads, queries, d_k); `mask` is additive. Returns (sentences * heads * queries, d_k)."""
        k, v = kv
        return self.compute_weights(q, k, mask, is_transposed).apply("MatMul", v).apply("Reshape", [-1, self.d_k])

    def compute_weights(self, q: Value, k: Value, mask: Value, is_transposed: bool) -> Value:
        """Returns (sentences, heads, queries, keys)."""
        scores = q.apply("FusedMatMul", k, transB=int(not is_transposed), alpha=self.d_k**-0.5)
        return scores.apply("Add", mask).apply("Softmax")


class Int8Attention(FloatAttention):
    """Each head of each token has its own scale."""

    @property
    def cache_formats(self) -> list[tuple[int, type]]:
        return [(self.d_k, np.int8), (1, np.float32)] * 2

    def encode_kv(self, k: Value, v: Value) -> list[Value]:
        keys, values = quantize_rows(k, WEIGHT_RANGE), quantize_rows(v, WEIGHT_RANGE)
        return [keys.integers, scale_column(keys.scales, self.d_k**-0.5), values.integers, values.scales]

    def transpose_kv(self, kv: list[Value]) -> list[Value]:
        key_scales, value_scales = (scales.apply("Reshape", [0, 0, 1, -1]) for scales in kv[1::2])
        return [_transpose_keys(kv[0]), key_scales, kv[2], value_scales]

    def attend(self, q: Value, kv: list[Value], mask: Value, is_transposed: bool) -> Value:
        k, key_scales, v, value_scales = kv if is_transposed else self.transpose_kv(kv)
        queries = quantize_rows(q, SIGNED_RANGE, shape_key="padded_queries")
        scores = queries.multiply_integers(k).apply(
            "DequantizeLinear", key_scales, axis=2, block_size=WHOLE_AXIS_BLOCK_SIZE
        )
        expanded_mask = q.graph.get_or_create_value(mask, lambda: mask.apply("Expand", scores.apply("Shape")))
        probabilities = expanded_mask.apply("GatedAdd", scores, queries.scales).apply("Softmax")
        # The matmul sums over tokens, so the per-token scales of the values must be applied to the other operand.
        weights = quantize_rows(probabilities.apply("Mul", value_scales), UNSIGNED_RANGE)
        sums = weights.multiply_integers(v).apply("Reshape", [-1, self.d_k])
        return sums.apply("DequantizeLinear", weights.scales.apply("Reshape", [-1]), axis=0)
