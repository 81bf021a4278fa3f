"""Fake MPS and CUDA devices. Their tensors have a shape, a dtype and a device, but no data. CPU tensors stay real.

torch's own dispatcher, autocast, autograd nodes, optimizers and shape functions run as for the real device. No kernel
runs. Only the driver's answers, the device guard, graphs, the backward scheduler and `Module._apply` are replaced.
"""

import ctypes
import re
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.resources import files
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.mock_graphs import MockGraphDriver, use_mock_graphs

aten = torch.ops.aten

_DEVICE_TYPE_CODES = {"cuda": 1, "mps": 13, "meta": 14}  # from c10::DeviceType
_COMPOSITE_KEY = torch.DispatchKey.CompositeImplicitAutograd
_OPERATORS_WITH_HOST_OPERANDS = {aten._to_copy, aten.copy_, aten.index, aten.index_put_}


@contextmanager
def _use_noop_device_guard(device_type):
    """torch requires a device guard, which a build lacks for MPS and which needs a driver for CUDA."""
    library = ctypes.CDLL(str(files("torch") / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 15).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    index = _DEVICE_TYPE_CODES[device_type]
    original_guard, guards[index] = guards[index], guards[_DEVICE_TYPE_CODES["meta"]]
    try:
        yield
    finally:
        guards[index] = original_guard


@torch.no_grad()
def _run_backward(loss):
    """Replaces `Tensor.backward`, whose scheduler needs the device's streams. It calls the same autograd nodes."""
    pending_gradients = {loss.grad_fn: {0: torch.ones_like(loss)}}  # by node, then by the index of its input
    while pending_gradients:
        # A node that was created later runs earlier. Those that accumulate into `grad` run last.
        node = max(pending_gradients, key=lambda node: (bool(node.next_functions), node._sequence_nr()))
        gradients = pending_gradients.pop(node)
        inputs = [
            gradients[index].sum_to_size(metadata.shape).to(metadata.dtype) if index in gradients else None
            for index, metadata in enumerate(node._input_metadata)
        ]
        outputs = node.apply(*inputs) if isinstance(node, BackwardCFunction) else node(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        edges = node.next_functions
        if isinstance(node, BackwardCFunction):  # it also returns None for each argument that is not a tensor
            outputs, edges = [x for x in outputs if x is not None], [edge for edge in edges if edge[0]]
        for (next_node, index), gradient in zip(edges, outputs, strict=True):
            if next_node and gradient is not None:
                assert gradient.device == loss.device, f"{node.name()} returned a gradient on {gradient.device}"
                pending_gradients.setdefault(next_node, {})[index] = gradient  # shapes do not depend on the sum


def _compute_gradients(loss, parameters, materialize_grads):
    """Replaces `torch.autograd.grad`, for the same reason."""
    saved_gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    _run_backward(loss)
    gradients = tuple(parameter.grad for parameter in parameters)
    for parameter, gradient in zip(parameters, saved_gradients, strict=True):
        parameter.grad = gradient
    return gradients


class FakeGraphDriver(MockGraphDriver):
    """A capture calls the function, and a replay does nothing."""

    def capture_graph(self, function):
        self.capture_count += 1
        function()
        return self.replay_graph

    def replay_graph(self):
        self.replay_count += 1


@cache
def _load_operator_declarations():
    """The text of each entry of torch's native_functions.yaml, by operator name. Parsing the YAML takes seconds."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry.partition("(")[0]: entry for entry in re.sub("#.*", "", text).split("\n- func: ")}


@cache
def _has_mps_kernel(operator_name):
    """`operator_name` includes the overload, as in "add.Tensor"."""
    declaration = _load_operator_declarations().get(operator_name, "")
    if "dispatch:" not in declaration and "structured_delegate:" not in declaration:
        return True  # composed of other operators
    if re.search(r"\b(MPS|Composite\w+Autograd(NonFunctional)?)\b[\w, ]*:", declaration):
        return True
    delegate = re.search(r"structured_delegate: (\S+)", declaration)
    return bool(delegate) and _has_mps_kernel(delegate[1])


def _make_host_values(tensor, dtype):
    """Arbitrary data for a copy to the host. As token ids, a third are the end token, 3, so a search ends early."""
    with no_dispatch():
        return (torch.rand(tensor.shape) if dtype.is_floating_point else torch.randint(3, 6, tensor.shape)).to(dtype)


def _make_fake(tensor):
    return tensor if isinstance(tensor, FakeTensor) else torch.empty(tensor.shape, dtype=tensor.dtype)


class _DeviceOperatorMode(TorchDispatchMode):
    """Runs CPU operators on real data, and rejects what FakeTensorMode accepts but the device would not."""

    def __init__(self, device):
        super().__init__()
        self.device, self.operators = device, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            return args[0]
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(_COMPOSITE_KEY):  # inference mode does not decompose it beforehand
            with self:
                return func._op_dk(_COMPOSITE_KEY, *args, **kwargs)
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        host_inputs = [x for x in inputs if not isinstance(x, FakeTensor)]
        if kwargs.get("device") == torch.device("meta"):  # `new_tensor` reads the device that backs a fake tensor
            kwargs = kwargs | {"device": self.device}
        output_device_type = getattr(kwargs.get("device"), "type", None)
        if func is aten._pin_memory.default:
            assert self.device.type == "cuda", f"pin_memory for device={self.device}"
            return args[0]
        if len(host_inputs) == len(inputs) and output_device_type in (None, "cpu"):
            with no_dispatch():
                return func(*args, **kwargs)

        self.operators.append(func)
        if func is aten._local_scalar_dense.default:
            # Every value is 0, but `x.isfinite().all()` holds.
            return self.operators[-2] is aten.all.default if args[0].dtype == torch.bool else 0.0
        if output_device_type == "cpu":
            return _make_host_values(args[0], kwargs.get("dtype") or args[0].dtype)
        if func.overloadpacket not in _OPERATORS_WITH_HOST_OPERANDS and any(x.dim() for x in host_inputs):
            raise RuntimeError(f"{func} got tensors on both cpu and {self.device}")
        if self.device.type == "mps" and not _has_mps_kernel(func.name().removeprefix("aten::")):
            raise NotImplementedError(f"{func} has no MPS kernel")
        if host_inputs:
            args, kwargs = tree_map_only(torch.Tensor, _make_fake, (args, kwargs))
        result = func(*args, **kwargs)
        if self.device.type == "mps" and any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves(result)):
            raise TypeError(f"{func} returns float64, which MPS does not support")
        return result


class _HostReadMode(TorchFunctionMode):
    """`tolist` reads a fake tensor without calling an operator, so it needs an explicit copy to the host."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.tolist and isinstance(args[0], FakeTensor):
            args = (args[0].cpu(),)
        return func(*args, **kwargs or {})


def _convert_parameters(network, convert):
    """Replaces `Module._apply`, which unties shared parameters if the results are fake, and only then."""
    converted = {p: nn.Parameter(convert(p.detach()), p.requires_grad) for p in network.parameters()}
    for module in network.modules():
        module._parameters.update({name: converted[p] for name, p in module._parameters.items() if p is not None})
    return network


@contextmanager
def use_fake_device(device_type, capability=(8, 0)):
    """Yields the device, and a list that records its operators. `capability` is CUDA's compute capability."""
    device = torch.device(device_type, 0)
    driver_queries = {
        "mps": {"torch.backends.mps.is_available": True, "torch.cuda.device_count": 0},
        "cuda": {
            "torch.cuda.device_count": 1,
            "torch.cuda.get_device_capability": capability,
            "torch.cuda.is_bf16_supported": True,
            "torch.cuda.amp.common.amp_definitely_not_available": False,
        },
    }
    with ExitStack() as stack:
        for name, value in driver_queries[device_type].items():
            stack.enter_context(patch(name, return_value=value))
        stack.enter_context(_use_noop_device_guard(device_type))
        stack.enter_context(patch.object(torch.Tensor, "backward", _run_backward))
        stack.enter_context(patch("torch.autograd.grad", _compute_gradients))
        stack.enter_context(use_mock_graphs(FakeGraphDriver))
        stack.enter_context(patch("torch.utils._foreach_utils._foreach_supported_types", [FakeTensor]))
        stack.enter_context(patch.object(nn.Module, "_apply", _convert_parameters))
        stack.enter_context(patch.object(FakeTensorMode, "__deepcopy__", lambda mode, _: mode, create=True))
        stack.enter_context(FakeTensorMode(allow_fallback_kernels=False))
        stack.enter_context(_HostReadMode())
        yield device, stack.enter_context(_DeviceOperatorMode(device)).operators
