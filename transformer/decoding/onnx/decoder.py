"""Incremental decoding in ONNX Runtime: binds the inputs of an `OnnxModel`, and manages its KV cache.

A sentence's hypotheses share one set of cache slots, and a mask selects each hypothesis's ancestors, so nothing is
copied between beams. Reading the cache takes much of a step, so a slot that is no hypothesis's ancestor is reused.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from transformer.decoding.onnx.graph_builder import create_inplace_operator, wrap_array
from transformer.decoding.onnx.model import OnnxModel
from transformer.decoding.padding import get_bucket_length, get_token_indices, make_length_mask
from transformer.decoding.search import IncrementalDecoder
from transformer.decoding.topk import ScoreMatrix
from transformer.runtime.tensors import make_additive_mask

# A lookup table is several times faster than torch for the small mask of each step.
_MASK_VALUES = make_additive_mask(torch.tensor([False, True]), torch.float32).numpy()


def look_up_mask(may_attend: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Boolean (sentences, queries, keys) -> additive (sentences, 1, queries, keys)"""
    return _MASK_VALUES.take(may_attend[:, None], out=out, mode="clip")  # the default mode would copy `out`


def _make_padding_inputs(side: str, mask: np.ndarray, head_count: int) -> dict[str, np.ndarray]:
    """mask: (sentences, columns), True at tokens."""
    heads, width, (rows, columns) = np.arange(head_count), mask.shape[1], mask.nonzero()
    return {
        f"{side}_pad_indices": (get_token_indices(mask) * head_count)[:, None] + heads[:, None],
        f"{side}_unpad_indices": (rows * (head_count * width) + columns)[:, None] + heads * width,
    }


def make_side_inputs(
    side: str, sentences: Sequence[list[int]], mask: np.ndarray, head_count: int
) -> dict[str, np.ndarray]:
    """The inputs for whole sentences, except the attention mask. mask: (sentences, columns), True at tokens."""
    return _make_padding_inputs(side, mask, head_count) | {
        f"{side}_tokens": np.concatenate(sentences),
        f"{side}_positions": np.arange(mask.shape[1]),
        f"{side}_position_rows": mask.nonzero()[1],
    }


class OnnxDecoder(IncrementalDecoder):
    def __init__(self, model: OnnxModel, thread_count: int, sources: Sequence[list[int]], beam: int) -> None:
        """Runs the encoder. Each source includes its end token."""
        self.model, self.shortlist_output = model, model.shortlist_output
        encoder_session, self.session = model.get_sessions(thread_count)
        mask = make_length_mask(sources)
        self.source_inputs = {"source_mask": look_up_mask(mask[:, None])}  # the decoder's inputs that never change
        inputs = make_side_inputs("source", sources, mask, model.head_count) | self.source_inputs
        # The token id of each logit column: (sentences, columns).
        self.column_ids = np.broadcast_to(np.arange(model.vocab_size), (len(sources), model.vocab_size))
        if self.shortlist_output:
            padded = np.full(mask.shape, model.network.pad_id)
            padded[mask] = inputs["source_tokens"]
            self.column_ids, inputs["candidate_ids"] = self.shortlist_output.select_columns(torch.from_numpy(padded))
        inputs = {name: array for name, array in inputs.items() if name in model.encoder.input_names}
        outputs = encoder_session.run(list(model.encoder_output_names.values()), inputs | model.encoder.shared_inputs)
        self.source_inputs |= zip(model.encoder_output_names, outputs, strict=True)

        self.caches = [np.empty((len(sources), model.head_count, 0, x.width), x.dtype) for x in model.caches]
        self.ancestor_mask = np.zeros((len(sources), beam, 0), dtype=bool)  # (sentences, beam, slots)
        self.sentence_indices = np.arange(len(sources))  # one for each batch row
        self.step_count, self.position = 0, np.zeros(1, np.int64)
        # torch aligns its memory to cache lines, and numpy does not.
        self.logits = torch.empty(len(sources) * beam, self.column_ids.shape[1], dtype=torch.float32).numpy()
        self.row_scales = np.ones((len(self.logits), 1), np.float32)
        self.binding, self.bound_active_mask = self.session.io_binding(), b""
        self._bind_inputs(model.decoder.shared_inputs | {"target_positions": self.position})

    def _bind_inputs(self, inputs: dict[str, np.ndarray]) -> None:
        """Binds by reference, so later writes to the arrays reach the session."""
        for name, array in inputs.items():
            if name in self.model.decoder.input_names:
                self.binding.bind_cpu_input(name, array)

    def _bind_active_rows(self, active_mask: np.ndarray) -> None:
        """Binds everything whose shape depends on `active_mask`, unless it is the same as in the previous step."""
        if active_mask.tobytes() == self.bound_active_mask:  # faster than array_equal; the column count is constant
            return
        self.bound_active_mask, rows = active_mask.tobytes(), active_mask.nonzero()[0]
        head_count = self.model.head_count
        self.token_ids, position_rows = np.zeros((2, len(rows)), np.int64)
        self.slots = np.empty((len(rows), head_count, 3), dtype=np.int64)  # sentence, head and slot
        self.slots[:, :, 0], self.slots[:, :, 1] = rows[:, None], np.arange(head_count)
        self._bind_inputs(_make_padding_inputs("target", active_mask, head_count))
        self._bind_inputs(
            {"target_tokens": self.token_ids, "target_position_rows": position_rows, "slots": self.slots.reshape(-1, 3)}
        )
        if self.shortlist_output:
            indices = {"token_indices": get_token_indices(active_mask), "cell_indices": np.flatnonzero(active_mask)}
            self._bind_inputs(indices)
        for name, array in zip(self.model.logit_names, (self.logits, self.row_scales), strict=False):
            self.binding.bind_ortvalue_output(name, wrap_array(array[: len(rows)]))

    def _bind_caches(self) -> None:
        self.target_mask = look_up_mask(self.ancestor_mask)
        self._bind_inputs(self.source_inputs | {"target_mask": self.target_mask})
        for cache, ort_value in zip(self.model.caches, map(wrap_array, self.caches), strict=True):
            self.binding.bind_ortvalue_input(cache.input_name, ort_value)
            self.binding.bind_ortvalue_output(cache.output.name, ort_value)  # the same memory, for an in-place update

    def _grow_cache(self, slot_count: int) -> None:
        sentence_count, head_count, old_count, _ = self.caches[0].shape
        if slot_count <= old_count:
            return
        slot_count = get_bucket_length(slot_count)
        self.ancestor_mask = np.pad(self.ancestor_mask, ((0, 0), (0, 0), (0, slot_count - old_count)))
        for index, old in enumerate(self.caches):
            new = self.caches[index] = np.empty((sentence_count, head_count, slot_count, old.shape[3]), old.dtype)
            new[:, :, :old_count], new[:, :, old_count:] = old, 0  # a masked NaN would still propagate
        self._bind_caches()

    def _run_decoder(self, token_ids: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """token_ids, slots: (tokens,). Returns logits (tokens, columns), which the next call overwrites."""
        self.token_ids[:], self.slots[:, :, 2] = token_ids, slots[:, None]
        look_up_mask(self.ancestor_mask, out=self.target_mask)
        self.session.run_with_iobinding(self.binding)
        logits = self.logits[: len(slots)]
        if self.shortlist_output:
            logits[:, -1] += self.shortlist_output.remainder_bias
        return logits

    def _allocate_slots(self, active_mask: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A free slot for each active hypothesis. `rows` holds their batch rows."""
        if active_mask.shape[1] == 1:  # with beam=1, no slot is ever freed
            self._grow_cache(self.step_count + 1)
            return np.full(len(rows), self.step_count)
        self.ancestor_mask &= active_mask[:, :, None]
        ranks = active_mask.cumsum(axis=1)
        self._grow_cache(int((self.ancestor_mask.any(axis=1).sum(axis=1) + ranks[:, -1]).max()))
        # The lowest free slots, so that a token's slot does not depend on the other sentences in the batch.
        return self.ancestor_mask.any(axis=1).argsort(axis=1, kind="stable")[rows, ranks[active_mask] - 1]

    def decode_step(self, tokens: np.ndarray, active_mask: np.ndarray) -> np.ndarray:
        rows, beams = active_mask.nonzero()
        slots = self._allocate_slots(active_mask, rows)
        self.ancestor_mask[rows, beams, slots] = True
        self._bind_active_rows(active_mask)
        self.position[0] = self.step_count
        self.step_count += 1
        return self._run_decoder(self.column_ids[self.sentence_indices[rows], tokens[active_mask]], slots)

    def apply_row_scales(self, logits: ScoreMatrix) -> ScoreMatrix:
        if len(self.model.logit_names) > 1:
            logits *= self.row_scales[: len(logits)]
        return logits

    def compute_log_probs(self, logits: ScoreMatrix, normalize: bool) -> ScoreMatrix:
        if normalize:
            create_inplace_operator("LogSoftmax")(np.asarray(logits))  # twice torch's speed
        if self.shortlist_output:
            logits[:, -1] = -np.inf  # the remainder column takes probability mass, but is not a token
        return logits

    def run_teacher_forcing(self, targets: Tensor) -> Tensor:
        """Decodes all of targets (sentences, length) in one call, on a new decoder with beam = length.

        Position i is treated as beam i, under a causal ancestor mask. Returns logits: (sentences, length, vocabulary).
        """
        active_mask, length = np.ones(targets.shape, bool), targets.size(1)
        self._grow_cache(length)
        self.ancestor_mask[:] = np.tri(*self.ancestor_mask.shape[1:], dtype=bool)
        self._bind_active_rows(active_mask)
        positions = np.tile(np.arange(length), len(targets))
        self._bind_inputs({"target_positions": np.arange(length), "target_position_rows": positions})
        logits = self._run_decoder(targets.numpy().ravel(), slots=positions)
        return torch.as_tensor(self.apply_row_scales(logits)).view(*targets.shape, -1)

    def reorder_beams(self, parents: np.ndarray) -> None:
        self.ancestor_mask = self.ancestor_mask[np.arange(len(parents))[:, None], parents]

    def compact_batch(self, rows: np.ndarray) -> None:
        for to_row in np.flatnonzero(rows != np.arange(len(rows))).tolist():
            from_row = int(rows[to_row])
            for array in [*self.source_inputs.values(), *self.caches]:
                array[to_row] = array[from_row]
        self.source_inputs = {name: array[: len(rows)] for name, array in self.source_inputs.items()}
        self.caches, self.ancestor_mask = [cache[: len(rows)] for cache in self.caches], self.ancestor_mask[rows]
        self.sentence_indices = self.sentence_indices[rows]
        self._bind_caches()

    def get_token_ids(self, sentence_index: int, columns: list[int]) -> list[int]:
        return self.column_ids[sentence_index, columns].tolist() if self.shortlist_output else columns
