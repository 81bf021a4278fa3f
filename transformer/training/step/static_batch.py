"""Micro-batches of one fixed shape, as a CUDA graph requires. The padding forms sentences that have no labels."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from transformer.data.token_store import get_sequence_positions
from transformer.runtime.devices import copy_into_device_tensor
from transformer.runtime.tensors import round_up
from transformer.training.step.collate import PackedBatch
from transformer.training.step.varlen_attention import VarlenIndex

TOKEN_MULTIPLE = 128  # whole tiles, for matmuls and attention
# Headroom over the mean size n, in units of sqrt(n), which is the scale on which a sum of lengths varies. The
# sampler fixes the number of target tokens, so that varies least.
_HEADROOM = np.array([3, 1, 2])  # source tokens, target tokens, sentences
_RECENT_BATCH_COUNT = 200
_MIN_SHRINK_GAIN = 1.1


class BatchShape(NamedTuple):
    source_tokens: int
    target_tokens: int
    sentences: int

    def has_room_for(self, size: "BatchShape", max_length: int) -> bool:
        """Each padding sentence has 1 to `max_length` tokens on each side."""
        *padding_tokens, padding_sentences = (capacity - used for capacity, used in zip(self, size, strict=True))
        return all(0 < padding_sentences <= count <= padding_sentences * max_length for count in padding_tokens)


def _get_varlen_index(batch: PackedBatch) -> VarlenIndex:
    assert isinstance(batch.attention_index, VarlenIndex)
    return batch.attention_index


class ShapeSelector:
    """Keeps one shape while the batches fit it, so that one graph and one set of activations are in memory."""

    def __init__(self) -> None:
        self.recent_sizes: deque[BatchShape] = deque(maxlen=_RECENT_BATCH_COUNT)
        self.shape: BatchShape | None = None

    def select_shape(self, batch: PackedBatch) -> BatchShape:
        index = _get_varlen_index(batch)
        size = BatchShape(len(batch.source), len(batch.target), len(index.source_offsets) - 1)
        self.recent_sizes.append(size)
        candidate = self._fit_recent_sizes(index.max_length)
        # The ratio of the sides changes in a run with train.both_directions, so the shape can also become too large.
        is_too_large = self.shape and sum(self.shape[:2]) > _MIN_SHRINK_GAIN * sum(candidate[:2]) + TOKEN_MULTIPLE
        if not self.shape or is_too_large or not self.shape.has_room_for(size, index.max_length):
            self.shape = candidate
        return self.shape

    def _fit_recent_sizes(self, max_length: int) -> BatchShape:
        """A shape that has room for each recent batch."""
        sizes = np.array(self.recent_sizes)
        tokens, sentences = sizes[:, :2], sizes[:, 2:]
        means = sizes.mean(axis=0)
        minimum = np.maximum(sizes.max(axis=0) + 1, means + _HEADROOM * np.sqrt(means)).astype(int)
        sentence_count = int(minimum[2])
        while True:  # more padding sentences need more padding tokens, and vice versa
            required_tokens = np.maximum(minimum[:2], (tokens + sentence_count - sentences).max(axis=0))
            capacities = round_up(required_tokens, TOKEN_MULTIPLE)
            required_count = int((sentences + -(-(capacities - tokens) // max_length)).max())
            if required_count <= sentence_count:
                return BatchShape(int(capacities[0]), int(capacities[1]), sentence_count)
            sentence_count = required_count


class StaticBatch:
    """One buffer on the device, which one copy fills."""

    def __init__(self, shape: BatchShape, template: PackedBatch, device: torch.device) -> None:
        """All batches must have the `max_length` of `template`, and a `label_order` only if it has one."""
        self.shape, self.max_length = shape, _get_varlen_index(template).max_length
        self.has_label_order = template.label_order is not None
        self.field_sizes = [shape.sentences + 1] * 2 + [shape.source_tokens] * 2 + [shape.target_tokens] * 4
        # Each field starts at an aligned address, because compiled kernels would copy it otherwise.
        self.strides = [round_up(size, TOKEN_MULTIPLE) for size in self.field_sizes]
        self.buffer = torch.zeros(sum(self.strides), dtype=torch.int32, device=device)

    def load_batch(self, batch: PackedBatch) -> None:
        """`batch` is on the host, without padding."""
        index, offsets, positions = _get_varlen_index(batch), [], []
        for side, capacity in zip(
            (index.source_offsets.numpy(), index.target_offsets.numpy()), self.shape, strict=False
        ):
            sentence_count = self.shape.sentences + 1 - len(side)
            lengths = (capacity - side[-1] + np.arange(sentence_count)) // sentence_count  # as equal as possible
            offsets.append(np.concatenate([side, side[-1] + lengths.cumsum()]))
            positions.append(get_sequence_positions(np.diff(offsets[-1])))
        labels = batch.labels.numpy() + 1  # so that 0 marks padding
        label_order = labels[:0] if batch.label_order is None else batch.label_order.numpy()
        fields = *offsets, batch.source.numpy(), positions[0], batch.target.numpy(), positions[1], labels, label_order
        values = np.zeros(len(self.buffer), np.int32)
        for start, field in zip(np.cumsum([0, *self.strides[:-1]]), fields, strict=True):
            values[start : start + len(field)] = field
        copy_into_device_tensor(values, self.buffer)

    def read_batch(self) -> PackedBatch:
        """The loaded batch, padded to `shape`, on the device."""
        fields = [part[:size] for part, size in zip(self.buffer.split(self.strides), self.field_sizes, strict=True)]
        source, source_positions, target, target_positions, labels, label_order = (x.long() for x in fields[2:])
        return PackedBatch(
            source=source,
            source_positions=source_positions,
            target=target,
            target_positions=target_positions,
            labels=(labels - 1).clamp(min=0),
            label_order=label_order if self.has_label_order else None,
            attention_index=VarlenIndex(fields[0], fields[1], self.max_length),
            label_mask=labels > 0,
        )
