"""Traces a network into an encoder graph and a decoder graph. Only the attention layouts are specific to ONNX.

Each side, "source" and "target", has flat tokens that fill a padded (sentences, columns) grid, and these inputs:

    {side}_tokens         (tokens,)                            ids
    {side}_positions      (positions,)                         the distinct positions
    {side}_position_rows  (tokens,)                            each token's index among them
    {side}_pad_indices    (sentences, heads, columns)          gathers the grid from (tokens * heads, d_k)
    {side}_unpad_indices  (tokens, heads)                      the inverse
    {side}_mask           (sentences, 1, columns or 1, keys)   added to the scores of that side's keys

The decoder also takes the encoder's outputs, its KV caches, and "slots": (tokens * heads, 3), the cache index to write.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from transformer.data.shortlist import Shortlist
from transformer.decoding.onnx.attention import FloatAttention, Int8Attention
from transformer.decoding.onnx.graph_builder import GraphBuilder, Value
from transformer.decoding.onnx.runtime_check import check_runtime
from transformer.decoding.onnx.shortlist import ShortlistedOutput
from transformer.decoding.onnx.tracer import BiasAdd, Linear, RowAxis, TensorProxy, TracingError
from transformer.errors import UnsupportedModelError
from transformer.model import Layout, Transformer


class CacheBinding(NamedTuple):
    """A decoder input and output that share one array of (sentences, heads, slots, width)."""

    input_name: str
    output: Value
    width: int
    dtype: type


class SideInputs:
    def __init__(self, builder: GraphBuilder, side: str, network: Transformer, int8: bool) -> None:
        def add_indices(name: str) -> Value:
            return builder.add_input(f"{side}_{name}", np.int64)

        self.axis, self.mask = RowAxis(int8), builder.add_input(f"{side}_mask")
        self.tokens = TensorProxy(add_indices("tokens"), self.axis, (), torch.long)
        position_axis = RowAxis(int8, self.axis, add_indices("position_rows"))
        self.positions = TensorProxy(add_indices("positions"), position_axis, (), torch.long)
        self.pad_indices, self.unpad_indices = add_indices("pad_indices"), add_indices("unpad_indices")
        head_count = network.arguments["num_heads"]
        self.head_shape = head_count, network.d_model // head_count

    def flatten_heads(self, x: TensorProxy) -> Value:
        """(tokens, heads, d_k) -> (tokens * heads, d_k)"""
        if x.shape != (self.axis, *self.head_shape):
            raise TracingError(f"a query, key or value that is not (tokens, heads, d_k) = (*, *{self.head_shape})")
        return x.reshape_value([-1, self.head_shape[1]])


class TracingLayout(Layout):
    """Attention within each sentence, without a cache."""

    IS_TRANSPOSED = False  # whether `_get_kv` returns the layout of `kernel.transpose_kv`

    def __init__(self, query_inputs: SideInputs, key_inputs: SideInputs, kernel: FloatAttention) -> None:
        self.query_inputs, self.key_inputs, self.kernel = query_inputs, key_inputs, kernel

    def _get_kv(self, encoded: list[Value]) -> list[Value]:
        """From the results of `kernel.encode_kv` to the operands of `kernel.attend`."""
        return [part.apply("Gather", self.key_inputs.pad_indices) for part in encoded]

    def attend(self, q: Any, k: Any, v: Any) -> Any:
        # A constant added to every key adds the same to all of a query's scores, and does not change their softmax.
        k = k.input if isinstance(k, BiasAdd) else k
        # Attention weights sum to 1, so a constant added to every value can be added to the output instead.
        v, value_bias = (v.input, v.bias) if isinstance(v, BiasAdd) else (v, None)
        kv = self._get_kv(self.kernel.encode_kv(self.key_inputs.flatten_heads(k), self.key_inputs.flatten_heads(v)))
        padded_queries = self.query_inputs.flatten_heads(q).apply("Gather", self.query_inputs.pad_indices)
        padded_output = self.kernel.attend(padded_queries, kv, self.key_inputs.mask, self.IS_TRANSPOSED)
        output = TensorProxy(padded_output.apply("Gather", self.query_inputs.unpad_indices), q.axis, q.features)
        return output if value_bias is None else output + value_bias


class _CrossAttentionLayout(TracingLayout):
    """Splits the trace in two: keys and values are outputs of the encoder graph, and inputs of the decoder graph."""

    IS_TRANSPOSED = True  # once per batch, in the encoder

    def __init__(self, query_inputs: SideInputs, key_inputs: SideInputs, kernel: FloatAttention) -> None:
        super().__init__(query_inputs, key_inputs, kernel)
        self.encoder_outputs: dict[str, tuple[Value, type]] = {}  # by the name of the decoder input

    def _get_kv(self, encoded: list[Value]) -> list[Value]:
        inputs, outputs = [], self.kernel.transpose_kv(super()._get_kv(encoded))
        for output, (_, dtype) in zip(outputs, self.kernel.cache_formats, strict=True):
            inputs.append(output.graph.add_input(f"cross_cache{len(self.encoder_outputs)}", dtype))
            self.encoder_outputs[inputs[-1].name] = output, dtype
        return inputs


class _SelfAttentionLayout(TracingLayout):
    """Writes the current keys and values to the KV caches, and attends to those."""

    def __init__(self, target: SideInputs, kernel: FloatAttention) -> None:
        super().__init__(target, target, kernel)
        self.caches: list[CacheBinding] = []

    def _get_kv(self, encoded: list[Value]) -> list[Value]:
        for part, (width, dtype) in zip(encoded, self.kernel.cache_formats, strict=True):
            cache = part.graph.add_input(f"self_cache{len(self.caches)}", dtype)
            updated = cache.apply("ScatterND", part.graph.add_input("slots", np.int64), part)
            self.caches.append(CacheBinding(cache.name, updated, width, dtype))
        return [cache.output for cache in self.caches[-len(encoded) :]]


class OnnxModel:
    def __init__(self, network: Transformer, int8: bool, shortlist: Shortlist | None = None) -> None:
        """`network` is in fp32 on the CPU, and its weights must not change afterwards.

        `shortlist` is used only in int8, and only if the output layer is a matmul without a bias.
        Raises UnsupportedModelError if the network cannot be traced, or if ONNX Runtime fails `check_runtime`.
        """
        check_runtime(int8)
        self.network = network
        try:
            self._trace_network(int8, shortlist)
        except Exception as error:  # besides TracingError, the network's code can raise anything when given a proxy
            message = f"The ONNX backend cannot trace {type(network).__name__} ({type(error).__name__}: {error})."
            raise UnsupportedModelError(message) from error
        encoder, decoder = self.encoder, self.decoder

        @lru_cache(maxsize=2)  # for a single batch, and for concurrent batches
        def get_sessions(thread_count: int) -> tuple[Any, Any]:
            """The encoder's and the decoder's. Each packs its own copy of the weights."""
            return encoder.create_session(thread_count), decoder.create_session(thread_count)

        self.get_sessions, self.weight_bytes = get_sessions, decoder.weight_bytes

    @torch.no_grad()
    def _trace_network(self, int8: bool, shortlist: Shortlist | None) -> None:
        network, builder = self.network, GraphBuilder()
        source, target = (SideInputs(builder, side, network, int8) for side in ("source", "target"))
        self.head_count, d_k = source.head_shape
        kernel = Int8Attention(d_k) if int8 else FloatAttention(d_k)
        encoder_layout = TracingLayout(source, source, FloatAttention(d_k))  # its keys are read only once
        self_layout, cross_layout = _SelfAttentionLayout(target, kernel), _CrossAttentionLayout(target, source, kernel)

        x, y = (network.embed(side.tokens, side.positions) for side in (source, target))
        logits = network.generator(network.decoder(y, network.encoder(x, encoder_layout), self_layout, cross_layout))

        self.shortlist_output, encoder_outputs = None, cross_layout.encoder_outputs
        if not (int8 and isinstance(logits, Linear)):
            logit_outputs = [logits.value]
        elif shortlist:
            self.shortlist_output = ShortlistedOutput(logits, shortlist)
            logit_outputs = [self.shortlist_output.logits]
            encoder_outputs |= self.shortlist_output.encoder_outputs
        else:
            logit_outputs = list(logits.emit_unscaled())  # greedy search does not need the row scales
        self.vocab_size, self.caches = logits.size(-1), self_layout.caches
        self.logit_names = [value.name for value in logit_outputs]  # the logits, then any row scales
        self.encoder_output_names = {name: value.name for name, (value, _) in encoder_outputs.items()}
        self.encoder = builder.extract_graph(dict(encoder_outputs.values()))
        cache_outputs = {cache.output: cache.dtype for cache in self.caches}
        self.decoder = builder.extract_graph(cache_outputs | dict.fromkeys(logit_outputs, np.float32))
