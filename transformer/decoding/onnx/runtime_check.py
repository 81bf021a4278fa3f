"""Checks, once per process, the behavior of ONNX Runtime that the backend needs and that no schema guarantees.

A later release could change it without raising an error. Each check builds its graph with the backend's own functions,
and compares the result with numpy's. Add a check here for any new use of an operator outside its schema.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from transformer.decoding.onnx.attention import Int8Attention
from transformer.decoding.onnx.graph_builder import (
    GraphBuilder,
    Value,
    create_inplace_operator,
    get_runtime_version,
    wrap_array,
)
from transformer.decoding.onnx.quantization import (
    SIGNED_RANGE,
    UNSIGNED_RANGE,
    WEIGHT_RANGE,
    QuantizationRange,
    quantize_rows,
)
from transformer.errors import UnsupportedModelError

_FEATURE_COUNT = 32
_MAX_RELATIVE_ERROR = 1e-4
_MAX_ATTENTION_ERROR = 0.02  # the attention weights are rounded to 8 bits, which gives under 0.01


def _make_values(shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
    """Pseudorandom fp32 values between `low` and `high`. Importing numpy.random takes as long as all the checks."""
    fractions = np.arange(1, math.prod(shape) + 1) ** 2 * math.sqrt(2) % 1
    return (low + (high - low) * fractions).reshape(shape).astype(np.float32)


def _make_rows(shape: tuple[int, ...], integer_range: QuantizationRange) -> np.ndarray:
    """(*shape, features) in fp32. Each row has its own scale, and `integer_range` represents it without rounding."""
    limit = integer_range.max_magnitude
    integers = _make_values((*shape, _FEATURE_COUNT), -limit, limit).round()
    integers[..., :2] = limit  # the largest pair of products, which must not saturate a 16-bit sum
    return integers * _make_values((*shape, 1), 0.2, 2) / limit


def _compute_log_softmax(x: np.ndarray) -> np.ndarray:
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def _compare_rows(actual: np.ndarray, expected: np.ndarray, tolerance: float = _MAX_RELATIVE_ERROR) -> None:
    """Raises ValueError if the error of any row exceeds `tolerance` times the row's norm, or is NaN."""
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {actual.shape}, expected {expected.shape}")
    if not (np.linalg.norm(actual - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all():
        raise ValueError(f"the result differs from numpy's by up to {np.abs(actual - expected).max():.3g}")


def _compile_graph(*outputs: Value) -> Callable[..., list[np.ndarray]]:
    """A function from the graph's inputs, as keyword arguments, to its fp32 `outputs`."""
    session = outputs[0].graph.extract_graph(dict.fromkeys(outputs, np.float32)).create_session(thread_count=1)
    return lambda **inputs: session.run(None, inputs)


def _check_linear_layers() -> None:
    """Outside the schemas: the a_scale of MatMulIntegerToFloat is (..., rows, 1).

    For the shortlist, its b_scale has a batch dimension. QuantizeLinear gets scales of 0, and a block_size that exceeds
    the axis.
    """
    limit = WEIGHT_RANGE.max_magnitude
    weights = _make_values((2, _FEATURE_COUNT, 20), -limit, limit).astype(np.int8)
    weights[:, :2] = limit
    scales = _make_values((2, 1, 20), 0.2, 2)
    signed, unsigned = (_make_rows((6,), integer_range) for integer_range in (SIGNED_RANGE, UNSIGNED_RANGE))
    signed[1], unsigned[1] = 0, -1  # both get a scale of 0

    builder = GraphBuilder()
    signed_rows = quantize_rows(builder.add_input("signed"), SIGNED_RANGE)
    run_graph = _compile_graph(
        signed_rows.multiply_matrix(weights[0], scales[0, 0]),  # a constant matrix is prepacked, and an input is not
        quantize_rows(builder.add_input("unsigned"), UNSIGNED_RANGE).multiply_matrix(weights[0], scales[0, 0]),
        signed_rows.gather_rows(builder.add_input("indices", np.int64)).multiply_matrix(
            builder.add_input("weights", np.int8), builder.add_input("scales")
        ),
    )
    matrices = weights * scales
    for row_count, indices in (6, np.arange(6).reshape(2, 3)), (1, np.zeros((2, 1), np.int64)):
        x, y = signed[:row_count], unsigned[:row_count]
        results = run_graph(signed=x, unsigned=y, indices=indices, weights=weights, scales=scales)
        expected_results = x @ matrices[0], y.clip(min=0) @ matrices[0], x[indices] @ matrices
        for actual, expected in zip(results, expected_results, strict=True):
            _compare_rows(actual, expected)


def _check_attention() -> None:
    """Outside the schemas: DequantizeLinear gets int32 with a block_size that exceeds the axis, and scales of 0."""
    builder, kernel = GraphBuilder(), Int8Attention(_FEATURE_COUNT)
    kv = kernel.encode_kv(builder.add_input("k"), builder.add_input("v"))
    run_graph = _compile_graph(kernel.attend(builder.add_input("q"), kv, builder.add_input("mask"), False))
    k, v = _make_rows((2, 2, 3, 16), WEIGHT_RANGE)
    k[:, :, -1] = v[:, :, -1] = 0  # an unused cache slot
    mask = np.where(np.arange(16) < 14, 0, -1e30).astype(np.float32)
    for query_count in (4, 1):
        q = _make_rows((2, 3, query_count), SIGNED_RANGE)
        expected = np.exp(_compute_log_softmax(q @ k.swapaxes(2, 3) * _FEATURE_COUNT**-0.5 + mask)) @ v
        [actual] = run_graph(q=q, k=k, v=v, mask=mask)
        _compare_rows(actual, expected.reshape(-1, _FEATURE_COUNT), _MAX_ATTENTION_ERROR)


def _check_cache_update() -> None:
    """Undocumented: an output may share an input's memory, and bind_cpu_input does not copy its array."""
    builder = GraphBuilder()
    output = builder.add_input("cache").apply("ScatterND", builder.add_input("slots", np.int64), builder.add_input("x"))
    session = builder.extract_graph({output: np.float32}).create_session(thread_count=1)
    cache = _make_values((4, _FEATURE_COUNT), 0, 1)
    expected, slots, x = cache.copy(), np.zeros((1, 1), np.int64), np.zeros((1, _FEATURE_COUNT), np.float32)
    binding, ort_value = session.io_binding(), wrap_array(cache)
    binding.bind_cpu_input("slots", slots)
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_input("cache", ort_value)
    binding.bind_ortvalue_output(output.name, ort_value)
    for slot in (1, 3):
        slots[:] = slot
        x[:] = expected[slot] = _make_values((_FEATURE_COUNT,), slot, slot + 1)
        session.run_with_iobinding(binding)
    _compare_rows(cache, expected)


def _check_inplace_log_softmax() -> None:
    """Undocumented: the output may share the input's memory."""
    logits = _make_values((3, 100), -5, 5)
    expected = _compute_log_softmax(logits)
    create_inplace_operator("LogSoftmax")(logits)
    _compare_rows(logits, expected)


type _Check = Callable[[], None]

_COMMON_CHECKS: dict[str, _Check] = {
    "the in-place KV cache update (ScatterND)": _check_cache_update,
    "the in-place LogSoftmax": _check_inplace_log_softmax,
}
_INT8_CHECKS: dict[str, _Check] = {
    "int8 linear layers (QuantizeLinear, MatMulIntegerToFloat)": _check_linear_layers,
    "int8 attention (MatMulInteger, DequantizeLinear, GatedAdd)": _check_attention,
}


@cache
def _run_check(check: _Check) -> str | None:
    """Returns the error message, or None if `check` passes."""
    try:
        check()
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class
        return f"{type(error).__name__}: {error}"
    return None


def check_runtime(int8: bool) -> None:
    """Raises UnsupportedModelError if the installed ONNX Runtime gives an error or a wrong result in any check."""
    version = get_runtime_version()
    for description, check in (_COMMON_CHECKS | _INT8_CHECKS if int8 else _COMMON_CHECKS).items():
        if message := _run_check(check):
            raise UnsupportedModelError(
                f"onnxruntime {version} failed the check of {description} ({message}). "
                "Install another version of onnxruntime to use the ONNX backend."
            )
