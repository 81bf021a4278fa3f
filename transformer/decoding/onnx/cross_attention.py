"""Computes the cross-attention weights of a batch of pairs in ONNX Runtime, for word alignment."""

from functools import lru_cache

import numpy as np
import torch

from transformer.decoding.onnx.attention import FloatAttention
from transformer.decoding.onnx.decoder import look_up_mask, make_side_inputs
from transformer.decoding.onnx.graph_builder import GraphBuilder, Value
from transformer.decoding.onnx.model import SideInputs, TracingLayout
from transformer.decoding.padding import make_length_mask
from transformer.model import Transformer


class _RecordingAttention(FloatAttention):
    def __init__(self, d_k: int) -> None:
        super().__init__(d_k)
        self.layer_weights: list[Value] = []

    def compute_weights(self, q: Value, k: Value, mask: Value, is_transposed: bool) -> Value:
        self.layer_weights.append(super().compute_weights(q, k, mask, is_transposed))
        return self.layer_weights[-1]


class CrossAttentionModel:
    """One graph for the encoder and the teacher-forced decoder, without a KV cache or an output layer."""

    @torch.no_grad()
    def __init__(self, network: Transformer, int8: bool) -> None:
        builder = GraphBuilder()
        source, target = (SideInputs(builder, side, network, int8) for side in ("source", "target"))
        self.head_count, d_k = source.head_shape
        kernel, cross_kernel = FloatAttention(d_k), _RecordingAttention(d_k)
        x, y = (network.embed(side.tokens, side.positions) for side in (source, target))
        memory = network.encoder(x, TracingLayout(source, source, kernel))
        network.decoder(y, memory, TracingLayout(target, target, kernel), TracingLayout(target, source, cross_kernel))
        self.graph = builder.extract_graph(dict.fromkeys(cross_kernel.layer_weights, np.float32))
        self.output_names = [value.name for value in cross_kernel.layer_weights]
        self.get_sessions = lru_cache(maxsize=2)(lambda thread_count: (self.graph.create_session(thread_count),))
        self.weight_bytes = self.graph.weight_bytes

    def compute_weights(self, thread_count: int, sources: list[list[int]], targets: list[list[int]]) -> np.ndarray:
        """The mean over the heads: (pairs, layers, padded target length, padded source length)."""
        source_mask, target_mask = make_length_mask(sources), make_length_mask(targets)
        inputs = self.graph.shared_inputs | make_side_inputs("source", sources, source_mask, self.head_count)
        inputs |= make_side_inputs("target", targets, target_mask, self.head_count)
        inputs["source_mask"] = look_up_mask(source_mask[:, None])
        inputs["target_mask"] = look_up_mask(np.tri(target_mask.shape[1], dtype=bool)[None])
        [session] = self.get_sessions(thread_count)
        outputs = session.run(self.output_names, {name: inputs[name] for name in self.graph.input_names})
        return np.stack([weights.mean(axis=1) for weights in outputs], axis=1)
