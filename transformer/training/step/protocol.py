"""The interface between the training loop and the code that runs on the device."""

from typing import Protocol

from torch import Tensor

from transformer.training.step.collate import PackedBatch, StepBatch
from transformer.training.step.optimizers import NetworkOptimizer


class TrainStep(Protocol):
    """Batches are collated on the host, before the call. No method synchronizes with a CUDA device."""

    optimizer: NetworkOptimizer

    def run_step(self, batch: StepBatch, learning_rate: float) -> Tensor:
        """Forward, backward and update. Returns this rank's summed loss: a scalar on the device."""

    def compute_loss(self, batch: PackedBatch) -> Tensor:
        """The summed cross-entropy, without label smoothing, gradients or communication between ranks."""
