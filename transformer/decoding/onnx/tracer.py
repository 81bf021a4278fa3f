"""Traces the model's modules into an ONNX graph, by calling them once with a `TensorProxy` for each tensor.

torch's exporter takes seconds. This tracer is fast enough to run at every start, so there is no export step. To support
another operation, add a method to `TensorProxy` or an entry to `_TORCH_FUNCTIONS`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import resolve_name

from transformer.decoding.onnx.graph_builder import Value, get_type_code
from transformer.decoding.onnx.quantization import (
    SIGNED_RANGE,
    UNSIGNED_RANGE,
    QuantizedRows,
    quantize_rows,
    quantize_weight,
)


class TracingError(Exception):
    """The traced code used an operation that has no translation to ONNX here."""


def _check_supported(condition: object, operation: str) -> None:
    if not condition:
        raise TracingError(operation)


@dataclass(frozen=True, eq=False)
class RowAxis:
    """The first dimension of a proxy. Its size is symbolic, so code that computes with it raises an error."""

    int8: bool  # whether linear layers over these rows are quantized
    # Functions of the position have one row per distinct position, not per token. Their axis sets these two fields:
    token_axis: "RowAxis | None" = None  # the axis that it expands to
    token_rows: Value | None = None  # (tokens,): the row of each token

    def __eq__(self, other: object) -> bool:
        _check_supported(isinstance(other, RowAxis), "a comparison with the number of tokens")
        return self is other

    __hash__ = object.__hash__


_UntypedTensor: Any = Tensor  # so that mypy does not compare the overrides below with Tensor's signatures


class TensorProxy(_UntypedTensor):
    """A tensor of shape (axis, *features). No supported operation mixes its rows.

    It subclasses Tensor so that isinstance checks take the same branch as for a real tensor, and so that every method
    or operator that is not overridden here reaches `__torch_function__`.
    """

    device, dtype = torch.device("cpu"), torch.float32

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return Tensor._make_subclass(cls, torch.empty(0))

    def __init__(
        self, value: Value | None, axis: RowAxis, features: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> None:
        """Subclasses pass no `value`. They keep their operands, so that a consumer can fuse them into its own node."""
        self._value, self.axis, self.features, self.dtype = value, axis, tuple(features), dtype

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={self.features})"

    def _emit_node(self) -> Value:
        raise NotImplementedError

    @property
    def value(self) -> Value:
        self._value = self._value or self._emit_node()
        return self._value

    @cached_property
    def quantized(self) -> QuantizedRows:
        """Shared by all linear layers that read this tensor."""
        return quantize_rows(self.value, SIGNED_RANGE, self.axis)

    def reshape_value(self, shape: list[int]) -> Value:
        return self.value.apply("Reshape", shape)

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> "TensorProxy":
        """Add a node that keeps the shape."""
        return TensorProxy(self.float().value.apply(operator, *operands, **attributes), self.axis, self.features)

    # The supported part of Tensor's interface.

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.axis, *self.features

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    ndim = property(dim)

    def float(self) -> "TensorProxy":
        if self.dtype == torch.float32:
            return self
        return TensorProxy(self.value.apply("Cast", to=get_type_code(np.float32)), self.axis, self.features)

    def to(self, dtype: torch.dtype) -> "TensorProxy":
        _check_supported(dtype == torch.float32, f"a conversion to {dtype}")
        return self.float()

    def view(self, *shape: Any) -> "TensorProxy":
        _check_supported(shape[0] is self.axis, "a reshape of the token dimension")
        features = np.empty(self.features, bool).reshape(shape[1:]).shape
        if isinstance(self, BiasAdd):
            return BiasAdd(self.input.view(self.axis, *features), self.bias.reshape(features))
        return _Reshape(self, features)

    reshape = view

    def contiguous(self) -> Self:
        return self

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "TensorProxy":
        dim %= self.dim()
        return self.view(*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    def flatten(self, start_dim: int) -> "TensorProxy":
        return self.view(*self.shape[:start_dim], -1)

    def unsqueeze(self, dim: int) -> "TensorProxy":
        dim %= self.dim() + 1
        return self.view(*self.shape[:dim], 1, *self.shape[dim:])

    def __getitem__(self, index: Any) -> "TensorProxy":
        match index:
            case (ellipsis, slice() as columns) if ellipsis is ... and self.features:
                start, stop, step = columns.indices(self.features[-1])
                width = len(range(start, stop, step))
                if width == self.features[-1]:
                    return self
                value = self.value.apply("Slice", [start], [stop], [-1], [step])
                return TensorProxy(value, self.axis, (*self.features[:-1], width), self.dtype)
        raise TracingError("indexing other than [..., start:stop]")

    def __add__(self, other: Any) -> "TensorProxy":
        if not isinstance(other, TensorProxy):
            if isinstance(other, Tensor) and other.shape == self.features:
                return BiasAdd(self.float(), other.float())
        elif other.shape == self.shape:
            if isinstance(other, BiasAdd):
                return self + other.input + other.bias
            if isinstance(other, Linear) and other.axis.int8:  # applies the row scales and adds in one pass
                return self.apply("GatedAdd", *other.emit_unscaled())
        return _apply_binary("Add", self, other)

    def __sub__(self, other: Any) -> "TensorProxy":
        return _apply_binary("Sub", self, other)

    def __mul__(self, other: Any) -> "TensorProxy":
        return _apply_binary("Mul", self, other)

    def __truediv__(self, other: Any) -> "TensorProxy":
        return _apply_binary("Div", self, other)

    __radd__, __rmul__ = __add__, __mul__
    __neg__, sin, cos = partialmethod(apply, "Neg"), partialmethod(apply, "Sin"), partialmethod(apply, "Cos")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> "TensorProxy":
        _check_supported(function in _TORCH_FUNCTIONS, resolve_name(function) or function.__name__)
        return _TORCH_FUNCTIONS[function](*args, **kwargs or {})


class Linear(TensorProxy):
    """input @ weight.T, without a bias."""

    def __init__(self, input: TensorProxy, weight: Tensor) -> None:
        super().__init__(None, input.axis, [len(weight)])
        self.input, self.weight = input, weight

    @cached_property
    def _quantized_weight(self) -> tuple[Tensor, Tensor]:
        integers, scales = quantize_weight(self.weight)
        return integers.T.contiguous(), scales

    def _emit_node(self) -> Value:
        if self.axis.int8:
            return self.input.quantized.multiply_matrix(*self._quantized_weight)
        return self.input.value.apply("Gemm", self.weight, transB=1)

    def emit_unscaled(self) -> tuple[Value, Value]:
        """In int8: the result without its row scales, (rows, outputs), and those scales, (rows, 1)."""
        rows = self.input.quantized
        return rows.multiply_matrix(*self._quantized_weight, apply_row_scales=False), rows.scales


class BiasAdd(TensorProxy):
    """input + bias, where the constant `bias` has the shape of one row."""

    def __init__(self, input: TensorProxy, bias: Tensor) -> None:
        super().__init__(None, input.axis, input.features)
        self.input, self.bias = input, bias

    def _emit_node(self) -> Value:
        return self.input.value.apply("Add", self.bias)


class _Relu(TensorProxy):
    def __init__(self, input: TensorProxy) -> None:
        super().__init__(None, input.axis, input.features)
        self.input = input

    def _emit_node(self) -> Value:
        return self.input.value.apply("Relu")

    @cached_property
    def quantized(self) -> QuantizedRows:
        return quantize_rows(self.input.value, UNSIGNED_RANGE)  # saturation at 0 computes the ReLU


class _Reshape(TensorProxy):
    def __init__(self, input: TensorProxy, features: Sequence[int]) -> None:
        super().__init__(None, input.axis, features, input.dtype)
        self.input = input

    def _emit_node(self) -> Value:
        return self.reshape_value([0, *self.features])

    def reshape_value(self, shape: list[int]) -> Value:
        return self.input.reshape_value(shape)  # consecutive reshapes need one node


def _expand_to_tokens(x: TensorProxy, other: Any) -> TensorProxy:
    """`x` with a row for each token, if it has one for each position and `other` has one for each token."""
    if isinstance(other, TensorProxy) and x.axis.token_axis is other.axis:
        return TensorProxy(x.value.apply("Gather", x.axis.token_rows), other.axis, x.features, x.dtype)
    return x


def _apply_binary(operator: str, x: TensorProxy, other: Any) -> TensorProxy:
    x = _expand_to_tokens(x.float(), other)
    if isinstance(other, TensorProxy):
        other = _expand_to_tokens(other.float(), x)
        _check_supported(other.axis is x.axis and other.dim() == x.dim(), f"{operator} across different tokens")
        operand, features = other.value, other.features
    else:
        operand = other = torch.as_tensor(other, dtype=torch.float32)
        _check_supported(other.dim() < x.dim(), f"{operator} with a constant that has a token dimension")
        features = other.shape
    return TensorProxy(x.value.apply(operator, operand), x.axis, np.broadcast_shapes(x.features, features))


def _trace_linear(x: TensorProxy, weight: Tensor, bias: Tensor | None = None) -> TensorProxy:
    has_constant_parameters = not any(isinstance(parameter, TensorProxy) for parameter in (weight, bias))
    _check_supported(
        has_constant_parameters and weight.dim() == x.dim() == 2, "linear other than on (tokens, features)"
    )
    if isinstance(x, BiasAdd):  # W (x + c) + b = W x + (W c + b)
        bias, x = F.linear(x.bias, weight, bias), x.input
    return Linear(x, weight) if bias is None else Linear(x, weight) + bias


def _trace_embedding(ids: TensorProxy, weight: Tensor, max_norm: float | None, **_: Any) -> TensorProxy:
    """The other keyword arguments affect only the gradient."""
    _check_supported(ids.dtype == torch.long and max_norm is None, "an embedding with computed indices or max_norm")
    value = ids.value.graph.add_shared_input(weight).apply("Gather", ids.value)
    return TensorProxy(value, ids.axis, (*ids.features, weight.size(1)))


def _trace_layer_norm(x: TensorProxy, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> TensorProxy:
    _check_supported(len(shape) == 1, "layer_norm over several dimensions")
    weight, bias = torch.ones(*shape) if weight is None else weight, torch.zeros(*shape) if bias is None else bias
    return x.apply("LayerNormalization", weight, bias, epsilon=eps)


def _trace_cat(tensors: Sequence[TensorProxy], dim: int = 0) -> TensorProxy:
    _check_supported(all(isinstance(x, TensorProxy) for x in tensors), "cat with a constant")
    first, *others = (x.float() for x in tensors)
    dim %= first.dim()
    _check_supported(dim and all(x.axis is first.axis for x in others), "cat across different tokens")
    features = np.concatenate([np.empty(x.features, bool) for x in tensors], dim - 1).shape
    return TensorProxy(first.value.apply("Concat", *(x.value for x in others), axis=dim), first.axis, features)


def _trace_stack(tensors: Sequence[TensorProxy], dim: int = 0) -> TensorProxy:
    _check_supported(len({x.shape for x in tensors}) == 1, "stack across different tokens")
    return _trace_cat([x.unsqueeze(dim) for x in tensors], dim)


def _trace_zeros_like(x: TensorProxy) -> TensorProxy:
    _check_supported(x.dtype == torch.float32, f"zeros_like with dtype={x.dtype}")
    return TensorProxy(x.value.graph.add_node("Expand", np.float32(0), x.value.apply("Shape")), x.axis, x.features)


def _trace_dropout(x: TensorProxy, p: float, training: bool, inplace: bool) -> TensorProxy:
    _check_supported(not (training and p), "dropout with training=True")
    return x


def _trace_gelu(x: TensorProxy, approximate: str = "none") -> TensorProxy:
    _check_supported(approximate == "none", f"gelu with approximate={approximate!r}")
    return x.apply("Gelu")


def _trace_activation(trace: Callable[[TensorProxy], TensorProxy], x: TensorProxy, inplace: bool) -> TensorProxy:
    _check_supported(not inplace, "an activation with inplace=True")
    return trace(x.float())


_TORCH_FUNCTIONS: Mapping[Callable[..., Any], Callable[..., TensorProxy]] = {
    F.linear: _trace_linear,
    F.embedding: _trace_embedding,
    F.layer_norm: _trace_layer_norm,
    F.dropout: _trace_dropout,
    F.relu: partial(_trace_activation, _Relu),
    F.silu: partial(_trace_activation, lambda x: x.apply("QuickGelu", alpha=1.0)),  # x * sigmoid(alpha * x)
    F.gelu: _trace_gelu,
    torch.cat: _trace_cat,
    torch.stack: _trace_stack,
    torch.zeros_like: _trace_zeros_like,
    Tensor.add: lambda x, y: x + y,
    Tensor.mul: lambda x, y: x * y,
}
