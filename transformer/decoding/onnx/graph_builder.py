"""Builds ONNX graphs, and creates ONNX Runtime sessions for them."""

import os
import runpy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from transformer.runtime.allocator import configure_malloc, request_huge_pages

_TYPE_NAMES = {"float32": "FLOAT", "int64": "INT64", "int8": "INT8", "uint8": "UINT8"}
_ATTRIBUTE_FIELDS = {int: ("INT", "i"), float: ("FLOAT", "f"), list: ("INTS", "ints")}
_CONTRIB_DOMAIN, _CONTRIB_OPERATORS = "com.microsoft", {"FusedMatMul", "GatedAdd", "MatMulIntegerToFloat", "QuickGelu"}

type Message = dict[str, Any]  # the fields of a protobuf message


@cache
def _import_onnxruntime() -> Any:
    """With telemetry off. By default ONNX Runtime stores a device id and reports usage to Microsoft."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the program has already imported it
    return onnxruntime


def get_runtime_version() -> str:
    return _import_onnxruntime().__version__


@cache
def _load_protobuf_classes() -> dict[str, Any]:
    """Loads only the protobuf module, because importing all of `onnx` takes over half a second."""
    package: Any = find_spec("onnx")
    return runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))


def wrap_array(array: np.ndarray) -> Any:
    """An OrtValue that shares the memory of `array`, which must be contiguous and must outlive it."""
    return _import_onnxruntime().OrtValue.ortvalue_from_numpy(array)


def get_type_code(dtype: Any) -> int:
    return _load_protobuf_classes()["TensorProto"].DataType.Value(_TYPE_NAMES[np.dtype(dtype).name])


def _convert_to_array(constant: Any) -> np.ndarray:
    return np.asarray(constant.detach() if isinstance(constant, Tensor) else constant)


def _make_value_info(name: str, dtype: Any) -> Message:
    return {"name": name, "type": {"tensor_type": {"elem_type": get_type_code(dtype)}}}


def _make_attribute(name: str, value: int | float | list[int]) -> Message:
    attribute_type, field = _ATTRIBUTE_FIELDS[type(value)]
    return {"name": name, "type": attribute_type, field: value}


@dataclass(frozen=True)
class Value:
    """An input of a graph, or the output of one of its nodes."""

    name: str
    graph: "GraphBuilder"

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> "Value":
        """Add a node whose first operand is this value."""
        return self.graph.add_node(operator, self, *operands, **attributes)


@dataclass(frozen=True)
class Graph:
    message: Message
    input_names: frozenset[str]
    weights: dict[str, np.ndarray]  # external initializers, which each session copies and packs
    shared_inputs: dict[str, np.ndarray]  # constants that the caller must feed, and that no session copies

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    def create_session(self, thread_count: int) -> Any:
        onnxruntime = _import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # no gain, slower start
        options.enable_mem_pattern = False  # it would keep an allocation plan for every input shape
        options.enable_cpu_mem_arena = not configure_malloc()  # workers would contend for the arena's lock
        options.add_session_config_entry("session.force_spinning_stop", "1")  # another session needs the cores next
        options.add_external_initializers(list(self.weights), list(map(wrap_array, self.weights.values())))
        opsets = [{"version": 21}, {"domain": _CONTRIB_DOMAIN, "version": 1}]
        model = _load_protobuf_classes()["ModelProto"](ir_version=10, opset_import=opsets, graph=self.message)
        request_huge_pages(2 * self.weight_bytes)  # ONNX Runtime copies the weights, then packs them
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class GraphBuilder:
    def __init__(self) -> None:
        self._inputs: dict[str, Message] = {}
        self._initializers: dict[str, Message] = {}
        self._nodes: list[Message] = []
        self._weights: dict[str, np.ndarray] = {}
        self._shared_inputs: dict[str, np.ndarray] = {}
        self._memoized_values: dict[Hashable, Value] = {}

    def add_input(self, name: str, dtype: Any = np.float32) -> Value:
        self._inputs[name] = _make_value_info(name, dtype)
        return Value(name, self)

    def add_shared_input(self, constant: Tensor) -> Value:
        """For a large constant that needs no packing. See `Graph.shared_inputs`."""
        name, array = f"shared{len(self._shared_inputs)}", np.ascontiguousarray(_convert_to_array(constant))
        self._shared_inputs[name] = array
        return self.add_input(name, array.dtype)

    def get_or_create_value(self, key: Hashable, create_value: Callable[[], Value]) -> Value:
        if key not in self._memoized_values:
            self._memoized_values[key] = create_value()
        return self._memoized_values[key]

    def _get_constant(self, array: np.ndarray) -> Value:
        if array.size > 2:
            return self._add_initializer(array)
        return self.get_or_create_value(
            (array.dtype, array.shape, array.tobytes()), lambda: self._add_initializer(array)
        )

    def _add_initializer(self, array: np.ndarray) -> Value:
        name = f"constant{len(self._initializers)}"
        tensor: Message = {"name": name, "dims": array.shape, "data_type": get_type_code(array.dtype)}
        if array.ndim < 2:
            tensor["raw_data"] = array.tobytes()
        else:  # outside the serialized graph, which is limited to 2 GB and is copied several times
            tensor |= {"data_location": "EXTERNAL", "external_data": [{"key": "location", "value": name}]}
            self._weights[name] = np.ascontiguousarray(array)
        self._initializers[name] = tensor
        return Value(name, self)

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Value:
        """An operand is a Value, or a constant: a tensor or anything that numpy converts to an array."""
        inputs = [x if isinstance(x, Value) else self._get_constant(_convert_to_array(x)) for x in operands]
        name = f"{operator}{len(self._nodes)}"
        node = {
            "op_type": operator,
            "domain": _CONTRIB_DOMAIN if operator in _CONTRIB_OPERATORS else "",
            "input": [value.name for value in inputs],
            "output": [name],
            "attribute": [_make_attribute(*item) for item in attributes.items()],
        }
        self._nodes.append(node)
        return Value(name, self)

    def extract_graph(self, outputs: Mapping[Value, Any]) -> Graph:
        """The subgraph that `outputs` depend on. The mapping gives the dtype of each output."""
        names = {value.name for value in outputs}
        for node in reversed(self._nodes):
            if node["output"][0] in names:
                names.update(node["input"])

        def select_used[T](items: dict[str, T]) -> dict[str, T]:
            return {name: item for name, item in items.items() if name in names}

        inputs = select_used(self._inputs)
        message = {
            "name": "transformer",
            "input": list(inputs.values()),
            "output": [_make_value_info(value.name, dtype) for value, dtype in outputs.items()],
            "node": [node for node in self._nodes if node["output"][0] in names],
            "initializer": list(select_used(self._initializers).values()),
        }
        return Graph(message, frozenset(inputs), select_used(self._weights), select_used(self._shared_inputs))


@cache
def create_inplace_operator(operator: str) -> Callable[[np.ndarray], None]:
    """A function that applies a unary operator to a contiguous fp32 array, and overwrites it with the result."""
    builder = GraphBuilder()
    output = builder.add_input("x").apply(operator)
    session = builder.extract_graph({output: np.float32}).create_session(thread_count=1)

    def apply_operator(array: np.ndarray) -> None:
        binding, ort_value = session.io_binding(), wrap_array(array)
        binding.bind_ortvalue_input("x", ort_value)
        binding.bind_ortvalue_output(output.name, ort_value)
        session.run_with_iobinding(binding)

    return apply_operator
