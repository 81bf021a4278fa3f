"""Label-smoothed cross-entropy (section 5.4), computed in chunks so that a batch's logits are never all in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer.model import Layout, Transformer
from transformer.training.step.collate import PackedBatch
from transformer.training.step.sampled_softmax import Candidates

# On a CPU a chunk should fit in the cache. A GPU is fastest with few, large matmuls.
_CPU_CHUNK_LOGITS, _ACCELERATOR_CHUNK_LOGITS = 2**22, 2**28


@dataclass(frozen=True)
class LossOptions:
    label_smoothing: float = 0
    candidates: Candidates | None = None  # for sampled softmax; None scores the whole vocabulary
    # Rows 2i and 2i + 1 predict one token under different dropout masks, and each takes the other's distribution as a
    # soft target with this weight (after R-Drop, Liang et al. 2021). The term is in the gradient, but not in the value.
    consistency: float = 0


def _get_compute_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradient in the forward pass, while its logits exist. `backward` only scales it."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        label_mask: Tensor | None,
        smoothing_probs: Tensor,
        options: LossOptions,
        needs_gradient: bool,
    ) -> Tensor:
        """smoothing_probs: (vocabulary,), the target probability that label smoothing gives each token.

        `states` is zero where `label_mask` is False.
        """
        label_count = len(labels) if label_mask is None else label_mask.sum()
        dtype, label_prob = _get_compute_dtype(states), 1 - options.label_smoothing
        chunk_logits = _CPU_CHUNK_LOGITS if states.is_cpu else _ACCELERATOR_CHUNK_LOGITS
        chunk_rows = 2 ** max(7, (chunk_logits // len(weight)).bit_length() - 1)
        with torch.autocast(states.device.type, enabled=False):
            # The smoothing term is linear in the logits, so it needs no pass over them.
            state_sum, smoothed_weight = states[: len(labels)].sum(0, dtype=weight.dtype), smoothing_probs @ weight
            loss = -state_sum @ smoothed_weight - (0 if bias is None else label_count * smoothing_probs @ bias)
            if needs_gradient:
                state_gradient, weight_gradient = torch.zeros_like(states), torch.outer(-smoothing_probs, state_sum)
                bias_gradient = -label_count * smoothing_probs if ctx.needs_input_grad[2] else None
            matrix, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
            for start in range(0, len(labels), chunk_rows):
                x, y = states[start : start + chunk_rows].to(dtype), labels[start : start + chunk_rows]
                buffer = F.linear(x, matrix, bias)  # holds the logits, then the probabilities, then their gradient
                unpadded, label_indices = buffer[: len(y)], (torch.arange(len(y), device=y.device), y)
                label_logits = unpadded[label_indices].to(loss.dtype)
                # logsumexp = logit - log(probability) for any token. Using the label's saves two passes, but its
                # probability can underflow.
                use_label = needs_gradient and dtype != torch.float16
                reference_logits = label_logits if use_label else unpadded.amax(1).to(loss.dtype)
                torch.softmax(unpadded, 1, out=unpadded)
                probs = unpadded[label_indices].clamp(min=torch.finfo(dtype).tiny) if use_label else unpadded.amax(1)
                losses = reference_logits - probs.to(loss.dtype).log() - label_prob * label_logits
                mask = None if label_mask is None else label_mask[start : start + chunk_rows]
                loss += (losses if mask is None else losses * mask).sum()
                if not needs_gradient:
                    continue
                if options.consistency:
                    difference = unpadded[0::2] - unpadded[1::2]
                    unpadded[0::2].add_(difference, alpha=options.consistency)
                    unpadded[1::2].sub_(difference, alpha=options.consistency)
                unpadded[label_indices] -= label_prob
                buffer[len(y) :].zero_()
                state_gradient[start : start + len(y)] = (buffer @ matrix)[: len(y)] - smoothed_weight
                if bias_gradient is not None:
                    bias_gradient += buffer.sum(dim=0) if mask is None else mask.to(dtype) @ buffer
                if dtype == weight.dtype:
                    weight_gradient.addmm_(buffer.T, x)
                else:
                    weight_gradient += buffer.T @ x
        if needs_gradient:
            ctx.save_for_backward(state_gradient, weight_gradient, bias_gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), *[None] * 5


def compute_cross_entropy(
    states: Tensor, generator: nn.Linear, labels: Tensor, options: LossOptions, label_mask: Tensor | None = None
) -> Tensor:
    """The summed loss of `generator(states)`. labels: (tokens,); states: (tokens + padding, d_model).

    With a `label_mask`, labels are padded like the states, and only those where it is True count.
    """
    if label_mask is not None:
        assert not options.candidates, "sampled softmax does not support label_mask"
        states = states * label_mask[:, None]
    weight: Tensor = generator.weight
    bias: Tensor | None = generator.bias
    smoothing_probs = weight.new_full((len(weight),), options.label_smoothing / len(weight))
    correction: Tensor | float = 0.0
    if options.candidates:
        # A candidate takes the probability, and the smoothing mass, of all the tokens that it represents.
        ids, importance = options.candidates.ids, options.candidates.weights.to(weight.dtype)
        weight, bias = weight.index_select(0, ids), importance.log() + (0 if bias is None else bias[ids])
        labels, smoothing_probs = (
            torch.searchsorted(ids, labels),
            options.label_smoothing * importance / importance.sum(),
        )
        correction = len(labels) * (smoothing_probs * importance.log()).sum()
    arguments = states, weight, bias, labels, label_mask, smoothing_probs, options, torch.is_grad_enabled()
    return _ChunkedCrossEntropy.apply(*arguments) + correction


class BatchLoss(nn.Module):
    """The network and its loss as one module, for DistributedDataParallel to wrap."""

    def __init__(self, network: Transformer) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: PackedBatch, options: LossOptions, layouts: Sequence[Layout] | None = None) -> Tensor:
        """The summed loss. `batch` is on the network's device. `layouts` replace those of its attention index."""
        network = self.network
        # One lookup for both sides, because each lookup produces a dense gradient the size of the embedding table.
        positions = torch.cat([batch.source_positions, batch.target_positions])
        embedded = network.embed(torch.cat([batch.source, batch.target]), positions)
        dtype = _get_compute_dtype(embedded)
        if embedded.is_cpu:  # otherwise autocast would convert before and after every matmul
            embedded = embedded.to(dtype)
        x, y = embedded.split([len(batch.source), len(batch.target)])
        if layouts:  # compiled layers would be compiled again for a view
            x, y = x.clone(), y.clone()
        encoder_layout, decoder_layout, cross_layout = layouts or batch.attention_index.create_layouts(dtype)
        states = network.decoder(y, network.encoder(x, encoder_layout), decoder_layout, cross_layout)
        if batch.label_order is not None:
            states = states.index_select(0, batch.label_order)
        return compute_cross_entropy(states, network.generator, batch.labels, options, batch.label_mask)
