"""The train step in plain torch, on any device and any number of ranks."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from transformer.config import TrainConfig
from transformer.model import Transformer
from transformer.runtime.devices import use_autocast
from transformer.runtime.distributed import DistributedContext
from transformer.training.step.collate import PackedBatch, StepBatch
from transformer.training.step.dropout import dropout_generator
from transformer.training.step.loss import BatchLoss, LossOptions
from transformer.training.step.optimizers import NetworkOptimizer
from transformer.training.step.protocol import TrainStep

# From a micro-batch to its detached loss sum, and the scaled loss to differentiate.
type ForwardFunction = Callable[[PackedBatch], tuple[Tensor, Tensor]]


class EagerStep(TrainStep):
    def __init__(
        self, network: Transformer, config: TrainConfig, dtype: torch.dtype, context: DistributedContext
    ) -> None:
        """`network` is on `context.device`. `dtype` is for autocast: the weights stay in fp32."""
        self.network, self.config, self.dtype, self.context = network, config, dtype, context
        self.parameters = list(network.parameters())
        self.local_loss = BatchLoss(network)
        self.distributed_loss: nn.Module = self.local_loss
        if context.world_size > 1:
            self.distributed_loss = DistributedDataParallel(self.local_loss, gradient_as_bucket_view=True)
        self.optimizer = NetworkOptimizer(network, config, dtype)

    def run_step(self, batch: StepBatch, learning_rate: float) -> Tensor:
        loss = self.compute_gradients(batch)
        self.optimizer.update_parameters(learning_rate)
        return loss

    def compute_gradients(self, batch: StepBatch) -> Tensor:
        """Sets each `grad` to that of the mean loss per token over all ranks. Returns this rank's summed loss."""
        device, config = self.context.device, self.config
        torch.manual_seed(batch.torch_seed)
        options = LossOptions(
            config.label_smoothing, batch.candidates and batch.candidates.to(device), config.consistency
        )
        # DistributedDataParallel averages gradients over ranks, and the loss is a sum over them.
        gradient_scale = batch.loss_weight * self.context.world_size / batch.token_count

        def run_forward(micro_batch: PackedBatch) -> tuple[Tensor, Tensor]:
            dropout_generator.set(micro_batch.dropout_generator)
            with use_autocast(self.context.device, self.dtype):
                loss = self.distributed_loss(micro_batch.to(device), options)
            return loss.detach(), self.optimizer.scaler.scale(loss * gradient_scale)

        for parameter in self.parameters:
            parameter.grad = None
        return torch.stack(self._accumulate_gradients(run_forward, batch)).sum() * batch.loss_weight

    def _accumulate_gradients(self, run_forward: ForwardFunction, batch: StepBatch) -> list[Tensor]:
        """Returns each micro-batch's loss."""
        losses, module = [], self.distributed_loss
        for micro_batch in batch.micro_batches:
            is_last = micro_batch is batch.micro_batches[-1]  # gradients are all-reduced only after the last
            with module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext():
                loss, scaled_loss = run_forward(micro_batch)
                scaled_loss.backward()
            losses.append(loss)
        return losses

    @torch.no_grad()
    def compute_loss(self, batch: PackedBatch) -> Tensor:
        with use_autocast(self.context.device, self.dtype):
            return self.local_loss(batch.to(self.context.device), LossOptions())
