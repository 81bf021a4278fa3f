"""8-bit quantization with one scale per row. A scale per batch would make a token depend on the other sentences."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer.decoding.onnx.graph_builder import Value, get_type_code

WHOLE_AXIS_BLOCK_SIZE = 2**24  # a block size that exceeds any axis
_CHUNK_ROWS = 1024  # an fp32 temporary the size of the output layer would spend its time in page faults


@dataclass(frozen=True)
class QuantizationRange:
    zero_point: np.uint8 | np.int8
    max_magnitude: int  # a row's largest absolute value maps to zero_point +/- this


# Without VNNI the kernel adds pairs of products in 16 bits, so one operand must use 7 bits.
# The weights do, because activations have larger outliers.
WEIGHT_RANGE = QuantizationRange(np.int8(0), 63)
SIGNED_RANGE = QuantizationRange(np.uint8(128), 127)
UNSIGNED_RANGE = QuantizationRange(np.uint8(0), 255)


@dataclass(frozen=True)
class QuantizedRows:
    integers: Value  # (..., features)
    scales: Value  # (..., 1)
    zero_point: np.uint8 | np.int8

    def gather_rows(self, indices: Value) -> "QuantizedRows":
        integers, scales = self.integers.apply("Gather", indices), self.scales.apply("Gather", indices)
        return QuantizedRows(integers, scales, self.zero_point)

    def multiply_matrix(self, matrix: Any, column_scales: Any, apply_row_scales: bool = True) -> Value:
        """matrix: (..., features, outputs) in int8; column_scales: (..., outputs). Returns fp32: (..., outputs).

        Applying the row scales inside the matmul saves a node and a copy. The operator's schema has no such scales, so
        `runtime_check` verifies the result.
        """
        row_scales = self.scales if apply_row_scales else np.float32(1)
        return self.integers.apply("MatMulIntegerToFloat", matrix, row_scales, column_scales, self.zero_point)

    def multiply_integers(self, matrices: Value) -> Value:
        """Returns int32, with no scale applied. For many small matrices this is faster than `multiply_matrix`."""
        return self.integers.apply("MatMulInteger", matrices, self.zero_point)


def scale_column(column: Value, factor: float) -> Value:
    """factor * max(0, column). Mul processes a (rows, 1) tensor one element at a time, five times slower than Selu."""
    return column.apply("Selu", alpha=0.0, gamma=factor)


def quantize_rows(x: Value, integer_range: QuantizationRange, shape_key: Hashable = None) -> QuantizedRows:
    """x: (..., features). With UNSIGNED_RANGE, negative elements become 0.

    SIGNED_RANGE needs a zero point per row, which values with an equal `shape_key` share. Their leading dimensions
    must therefore be equal.
    """
    maxima = (x if integer_range is UNSIGNED_RANGE else x.apply("Abs")).apply("ReduceMax", [-1])
    scales, zero_point = scale_column(maxima, 1 / integer_range.max_magnitude), integer_range.zero_point

    def expand_zero_point() -> Value:
        return x.graph.add_node("Expand", zero_point, scales.apply("Shape"))

    operands = (
        [scales, x.graph.get_or_create_value(("zero_points", shape_key), expand_zero_point)] if zero_point else [scales]
    )
    # A scale of 0 gives NaNs, but the integers that they become are multiplied by that scale afterwards.
    attributes = {"axis": -1, "block_size": WHOLE_AXIS_BLOCK_SIZE, "output_dtype": get_type_code(zero_point.dtype)}
    return QuantizedRows(x.apply("QuantizeLinear", *operands, **attributes), scales, zero_point)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """weight: (outputs, features). Returns int8 values of the same shape, and scales: (outputs,)."""
    weight = weight.detach()
    scales = (torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)) / WEIGHT_RANGE.max_magnitude).clamp(min=1e-12)
    integers = torch.empty_like(weight, dtype=torch.int8)
    for start in range(0, len(weight), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        integers[rows] = (weight[rows] / scales[rows, None]).round_()
    return integers, scales
