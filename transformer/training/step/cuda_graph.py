"""The train step as two CUDA graphs: forward and backward for each micro-batch, then the parameter update.

Launching a step's kernels one by one takes the host several times longer than the GPU takes to run them.
"""

import torch
from torch import Tensor

from transformer.config import TrainConfig
from transformer.model import Transformer
from transformer.runtime.cuda_graphs import GraphRunner
from transformer.runtime.devices import use_autocast
from transformer.runtime.distributed import DistributedContext
from transformer.runtime.tensors import round_up
from transformer.training.step.collate import PackedBatch, StepBatch
from transformer.training.step.compilation import LayerCompiler
from transformer.training.step.loss import BatchLoss, LossOptions
from transformer.training.step.optimizers import NetworkOptimizer
from transformer.training.step.protocol import TrainStep
from transformer.training.step.static_batch import ShapeSelector, StaticBatch

_GRADIENT_ALIGNMENT = 16  # elements; torch's fused kernels use vector loads only at aligned addresses


class CudaGraphStep(TrainStep):
    """Requires batches for flash attention, without sampled softmax."""

    def __init__(
        self,
        network: Transformer,
        config: TrainConfig,
        dtype: torch.dtype,
        context: DistributedContext,
        should_compile: bool,
    ) -> None:
        """`network` is on `context.device`. `dtype` is for autocast: the weights stay in fp32."""
        self.dtype, self.context, self.device = dtype, context, context.device
        self.parameters, self.batch_loss = list(network.parameters()), BatchLoss(network)
        context.broadcast_tensors([*self.parameters, *network.buffers()])
        self.loss_options = LossOptions(config.label_smoothing, consistency=config.consistency)
        self.optimizer = NetworkOptimizer(network, config, dtype)
        self.compiler = LayerCompiler(network, should_compile and not config.enforce_eager)
        self.runner = GraphRunner(self.device, "Training", empties_cache=True)
        self.runner.is_enabled = not config.enforce_eager
        self.shape_selector = ShapeSelector()
        self.static_batch: StaticBatch | None = None
        self.has_optimizer_state = False

        self.learning_rate, self.gradient_scale, self.loss_sum = (torch.zeros((), device=self.device) for _ in range(3))
        # The gradients are views of one buffer, which one call zeroes and one all-reduce sums over the ranks.
        sizes = [round_up(parameter.numel(), _GRADIENT_ALIGNMENT) for parameter in self.parameters]
        self.gradient_buffer = torch.zeros(sum(sizes), device=self.device)
        for parameter, part in zip(self.parameters, self.gradient_buffer.split(sizes), strict=True):
            parameter.grad = part[: parameter.numel()].view_as(parameter)

    def run_step(self, batch: StepBatch, learning_rate: float) -> Tensor:
        loss = self.compute_gradients(batch)
        self.learning_rate.fill_(learning_rate)
        if self.has_optimizer_state:
            outputs = [self.gradient_buffer, *self.optimizer.get_state_tensors()]
            self.runner.run_function("update", self._update_parameters, outputs)
        else:
            self._update_parameters()
            self.has_optimizer_state = True
        self.runner.driver.limit_queued_steps()
        return loss

    def _update_parameters(self) -> None:
        self.optimizer.update_parameters(self.learning_rate)

    def compute_gradients(self, batch: StepBatch) -> Tensor:
        """Sets each `grad` to that of the mean loss per token over all ranks. Returns this rank's summed loss."""
        assert not batch.candidates
        self.gradient_buffer.zero_()
        self.loss_sum.zero_()
        self.gradient_scale.fill_(batch.loss_weight / batch.token_count)
        for index, micro_batch in enumerate(batch.micro_batches):
            self._load_micro_batch(micro_batch)
            if self.compiler.is_enabled and not self.compiler.is_verified:
                # On the default stream, it could leave autograd nodes that make a capture wait for that stream.
                self.runner.driver.run_on_capture_stream(self._check_compilation)
            outputs = [self.gradient_buffer, self.loss_sum]
            self.runner.run_function("backward", self._accumulate_gradients, outputs, batch.torch_seed + index)
        self.context.all_reduce_sum(self.gradient_buffer)
        return self.loss_sum * batch.loss_weight

    def _load_micro_batch(self, micro_batch: PackedBatch) -> None:
        shape = self.shape_selector.select_shape(micro_batch)
        if not self.static_batch or self.static_batch.shape != shape:
            self.runner.delete_graphs()
            self.static_batch = StaticBatch(shape, micro_batch, self.device)
            self.compiler.is_verified = False  # a new shape may compile new kernels
        self.static_batch.load_batch(micro_batch)

    def _run_forward_backward(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loaded micro-batch's summed loss, and the scaled gradient of each parameter."""
        assert self.static_batch
        batch = self.static_batch.read_batch()
        with self.compiler.select_kernels(batch) as layouts, use_autocast(self.device, self.dtype):
            loss = self.batch_loss(batch, self.loss_options, layouts)
        scaled_loss = self.optimizer.scaler.scale(loss * self.gradient_scale)
        return loss.detach(), torch.autograd.grad(scaled_loss, self.parameters, materialize_grads=True)

    def _check_compilation(self) -> None:
        self.compiler.check_gradients(lambda: self._run_forward_backward()[1])

    def _accumulate_gradients(self) -> None:
        loss, gradients = self._run_forward_backward()
        self.loss_sum += loss
        torch._foreach_add_([parameter.grad for parameter in self.parameters], gradients)  # type: ignore[misc, arg-type]

    @torch.no_grad()
    def compute_loss(self, batch: PackedBatch) -> Tensor:
        with torch.compiler.set_stance("force_eager"), use_autocast(self.device, self.dtype):
            return self.batch_loss(batch.to(self.device), LossOptions())
