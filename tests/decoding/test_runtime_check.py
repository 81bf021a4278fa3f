"""An ONNX Runtime that treats a use outside an operator's schema differently must not give wrong output silently."""

import logging
import re
from importlib.metadata import version
from unittest.mock import patch

import numpy as np
import pytest

from tests.helpers import make_untrained_model
from transformer import UnsupportedModelError
from transformer.decoding import factory
from transformer.decoding.eager import EagerBackend
from transformer.decoding.onnx import graph_builder, runtime_check
from transformer.decoding.onnx.backend import OnnxBackend
from transformer.decoding.onnx.graph_builder import Graph, GraphBuilder, Value

add_node = GraphBuilder.add_node


@pytest.fixture(autouse=True)
def _clear_process_caches():
    def clear_caches():
        runtime_check._run_check.cache_clear()
        graph_builder.create_inplace_operator.cache_clear()

    clear_caches()
    yield
    clear_caches()


def replace_operand(monkeypatch, operator, operand_index, replace):
    """Simulates a runtime whose `operator` reads `replace(operand)`. Constant operands are not replaced."""

    def add_changed_node(builder, name, *operands, **attributes):
        operands = list(operands)
        if name == operator and isinstance(operands[operand_index], Value):
            operands[operand_index] = replace(operands[operand_index])
        return add_node(builder, name, *operands, **attributes)

    monkeypatch.setattr(GraphBuilder, "add_node", add_changed_node)


def repeat_first_element(value):
    return value.apply("Reshape", [-1]).apply("Gather", [0]).apply("Expand", value.apply("Shape"))


@pytest.mark.parametrize(
    ("operator", "operand_index"),
    [
        ("MatMulIntegerToFloat", 2),  # a_scale
        ("MatMulIntegerToFloat", 3),  # the shortlist's b_scale
        ("QuantizeLinear", 1),
        ("DequantizeLinear", 1),
        ("GatedAdd", 2),
    ],
)
def test_runtime_that_reads_only_the_first_scale_is_refused_in_int8(monkeypatch, operator, operand_index):
    replace_operand(monkeypatch, operator, operand_index, repeat_first_element)
    message = rf"onnxruntime {re.escape(version('onnxruntime'))} failed .*\b{operator}\b.*differs from numpy"
    with pytest.raises(UnsupportedModelError, match=message):
        OnnxBackend(make_untrained_model(), int8=True)
    OnnxBackend(make_untrained_model(), int8=False)


def test_runtime_that_propagates_nan_from_a_zero_scale_is_refused(monkeypatch):
    replace_operand(monkeypatch, "MatMulIntegerToFloat", 2, lambda x: x.apply("Mul", x).apply("Div", x))
    with pytest.raises(UnsupportedModelError, match="by up to nan"):
        OnnxBackend(make_untrained_model(), int8=True)


def test_runtime_error_is_reported(monkeypatch):
    replace_operand(monkeypatch, "MatMulIntegerToFloat", 2, lambda scales: scales.apply("Reshape", [7]))
    with pytest.raises(UnsupportedModelError, match=r"(?s)int8 linear layers.*ONNXRuntimeError"):
        OnnxBackend(make_untrained_model(), int8=True)


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("operator", ["ScatterND", "LogSoftmax"])
def test_runtime_that_clears_an_output_that_aliases_its_input_is_refused(monkeypatch, operator, int8):
    replace_operand(monkeypatch, operator, 0, lambda x: x.apply("Mul", np.float32(0)))
    with pytest.raises(UnsupportedModelError, match=operator):
        OnnxBackend(make_untrained_model(), int8)


def test_runtime_that_copies_bound_inputs_is_refused(monkeypatch):
    binding_class = graph_builder._import_onnxruntime().IOBinding
    bind_input = binding_class.bind_cpu_input
    monkeypatch.setattr(binding_class, "bind_cpu_input", lambda self, name, x: bind_input(self, name, x.copy()))
    with pytest.raises(UnsupportedModelError, match="KV cache update"):
        OnnxBackend(make_untrained_model(), int8=False)


def test_factory_falls_back_to_eager_with_a_warning(monkeypatch, caplog):
    replace_operand(monkeypatch, "MatMulIntegerToFloat", 2, repeat_first_element)
    monkeypatch.setattr(factory, "logger", logging.getLogger(__name__))  # the command line turns propagation off
    backend = factory.create_backend(make_untrained_model(), factory.BackendOptions(device="cpu"))
    assert type(backend) is EagerBackend
    assert re.search("onnxruntime .*MatMulIntegerToFloat.*eager backend", caplog.text)


def test_checks_run_once_per_process():
    model = make_untrained_model()
    with patch.object(Graph, "create_session", autospec=True, side_effect=Graph.create_session) as create_session:
        OnnxBackend(model, int8=True)
        session_count = create_session.call_count
        OnnxBackend(model, int8=True)
        OnnxBackend(model, int8=False)
    assert create_session.call_count == session_count > 0
