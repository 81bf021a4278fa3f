"""CPU mocks of CUDA graphs and of flash attention, for training and decoding."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

SYNCHRONIZING_OPERATORS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.is_nonzero}


class _GraphRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.saved_values = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (func.is_view and func is not aten.lift_fresh.default) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.overloadpacket in SYNCHRONIZING_OPERATORS or func is aten.lift_fresh.default:
            raise RuntimeError(f"{func} is not permitted during a capture")
        values = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write and values.get(argument.name) is not None:
                self.saved_values += [(x.detach(), x.clone()) for x in tree_leaves(values[argument.name])]
        result = func(*args, **kwargs)
        if func.namespace == "aten":  # as aliases, because a later operator may change a tensor's shape in place
            self.calls.append(tree_map_only(torch.Tensor, torch.detach, (func, args, kwargs, result)))
        return result


class MockGraphDriver:
    """As on a GPU, a capture changes no tensor, and a replay runs no Python and sees only the captured tensors."""

    def __init__(self, device):
        self.capture_count = self.replay_count = 0

    def run_on_capture_stream(self, function):
        function()

    def capture_graph(self, function):
        self.capture_count += 1
        recorder = _GraphRecorder()
        try:
            with recorder:
                function()
        finally:
            for tensor, value in reversed(recorder.saved_values):
                tensor.data.copy_(value)

        def replay_graph():
            self.replay_count += 1
            with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
                for func, args, kwargs, result in recorder.calls:
                    new_result = func(*args, **kwargs)
                    if not func._schema.is_mutable:
                        for buffer, value in zip(tree_leaves(result), tree_leaves(new_result), strict=True):
                            if isinstance(buffer, torch.Tensor):
                                buffer.data.copy_(value)

        return replay_graph

    def limit_queued_steps(self):
        pass

    def renew_pool(self):
        pass


class FailingGraphDriver(MockGraphDriver):
    def capture_graph(self, function):
        raise RuntimeError("injected capture failure\nwith a second line")


class StaleGraphDriver(MockGraphDriver):
    """From the second capture on, a replay does nothing."""

    def capture_graph(self, function):
        replay_graph = super().capture_graph(function)
        return replay_graph if self.capture_count == 1 else lambda: None


class RecordOperators(TorchDispatchMode):
    """Records the operators that would launch a kernel or synchronize, outside of replays."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.operators.append(func.overloadpacket)
        return func(*args, **(kwargs or {}))

    def count_synchronizations(self):
        return sum(operator in SYNCHRONIZING_OPERATORS for operator in self.operators)


def compute_dense_varlen_attention(q, k, v, query_offsets, key_offsets, max_query_length, max_key_length, window_size):
    """`varlen_attn` by a dense mask. Like the kernel, it gives wrong results beyond the maximum lengths."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    sentences, is_in_range = [], []
    for x, offsets, max_length in ((q, query_offsets, max_query_length), (k, key_offsets, max_key_length)):
        indices = torch.arange(len(x), dtype=torch.int32)
        sentences.append(torch.bucketize(indices, offsets[1:], right=True))
        is_in_range.append(indices - offsets[sentences[-1]] < max_length)
    mask = (sentences[0][:, None] == sentences[1]) & is_in_range[0][:, None] & is_in_range[1]
    mask = mask.tril() if {(-1, 0): True, (-1, -1): False}[window_size] else mask
    return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask).transpose(0, 1)


@contextmanager
def use_mock_graphs(driver_class=MockGraphDriver, free_bytes=2**34):
    """Objects that are created inside keep their mock driver. Training must also run inside."""
    with ExitStack() as stack:
        stack.enter_context(patch("transformer.runtime.cuda_graphs.GraphDriver", driver_class))
        for module in ("decoding.cuda.backend", "training.step.factory"):
            stack.enter_context(patch(f"transformer.{module}.get_free_memory", return_value=free_bytes))
        yield


@contextmanager
def use_mock_graph_training(driver_class=MockGraphDriver, free_bytes=2**34):
    """Makes the factory select `CudaGraphStep` for the CPU, in any precision."""
    with (
        use_mock_graphs(driver_class, free_bytes),
        patch("transformer.training.step.factory.supports_graph_step", return_value=True),
        patch("transformer.training.step.varlen_attention.varlen_attn", compute_dense_varlen_attention),
    ):
        yield
