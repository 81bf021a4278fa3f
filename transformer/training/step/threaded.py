"""The train step for a small model on a CPU: each worker thread takes its own micro-batch."""

import torch
from torch import Tensor

from transformer.runtime.threads import map_parallel, reserve_threads_for_workers
from transformer.training.step.collate import PackedBatch, StepBatch
from transformer.training.step.eager import EagerStep, ForwardFunction


class ThreadedStep(EagerStep):
    def run_step(self, batch: StepBatch, learning_rate: float) -> Tensor:
        with reserve_threads_for_workers():
            return super().run_step(batch, learning_rate)

    def _accumulate_gradients(self, run_forward: ForwardFunction, batch: StepBatch) -> list[Tensor]:
        """Workers return separate gradients, which are summed in a fixed order so that the result is deterministic."""

        def run_forward_backward(micro_batch: PackedBatch) -> tuple[Tensor, tuple[Tensor, ...]]:
            loss, scaled_loss = run_forward(micro_batch)
            return loss, torch.autograd.grad(scaled_loss, self.parameters)

        losses, worker_count = [], batch.worker_count
        for start in range(0, len(batch.micro_batches), worker_count):
            micro_batches = batch.micro_batches[start : start + worker_count]
            for loss, gradients in map_parallel(run_forward_backward, micro_batches, worker_count):
                losses.append(loss)
                for parameter, gradient in zip(self.parameters, gradients, strict=True):
                    parameter.grad = gradient.contiguous() if parameter.grad is None else parameter.grad.add_(gradient)
        return losses
