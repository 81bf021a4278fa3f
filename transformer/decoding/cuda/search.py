"""The search loop for batches of one shape. The host only replays graphs, and polls for finished sentences."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from transformer.decoding.cuda.beams import BeamState
from transformer.decoding.cuda.decoder import StaticDecoder
from transformer.decoding.cuda.output_layer import OutputLayer
from transformer.decoding.ensemble import average_logits
from transformer.decoding.padding import get_bucket_length
from transformer.runtime.cuda_graphs import GraphRunner
from transformer.runtime.devices import copy_into_device_tensor

POLL_INTERVAL = 4  # steps; a poll waits for the device, and a longer interval runs more steps after the last sentence
MIN_COMPACTED_ROWS = 32  # a step with fewer sentences is no faster


class StaticSearch:
    def __init__(
        self, decoders: list[StaticDecoder], output_layers: list[OutputLayer], beams: BeamState, runner: GraphRunner
    ) -> None:
        """Each member of an ensemble has a decoder and an output layer. One graph runs a step of all members."""
        self.decoders, self.output_layers, self.beams, self.runner = decoders, output_layers, beams, runner
        sentence_count, source_length = len(decoders[0].source_mask), len(decoders[0].source_positions)
        # For each sentence: its length limit, then its tokens.
        self.inputs = torch.zeros(sentence_count, 1 + source_length, dtype=torch.long, device=beams.step.device)
        # A step also writes to the KV caches, but a repeated step writes the same values.
        masks = [mask for decoder in decoders for mask in (decoder.ancestor_mask, decoder.source_mask)]
        self.outputs = [beams.step, *beams.get_row_tensors(), *masks]

    def _run_first_step(self) -> None:
        self.beams.reset_beams(self.inputs[:, :1])
        self._run_step(len(self.inputs), get_bucket_length(1), is_first_step=True)

    def _run_step(self, row_count: int, cached_step_count: int, is_first_step: bool = False) -> None:
        tokens = self.beams.tokens[:row_count]

        def compute_logits(decoder: StaticDecoder, output_layer: OutputLayer) -> Tensor:
            memory = decoder.encode_sources(self.inputs[:, 1:]) if is_first_step else None
            return output_layer.compute_logits(decoder.decode_step(tokens, self.beams.step, cached_step_count, memory))

        member_logits = map(compute_logits, self.decoders, self.output_layers)
        log_probs = average_logits(member_logits).log_softmax(dim=1, dtype=torch.float).unflatten(0, tokens.shape)
        parents = self.beams.advance_beams(log_probs, is_first_step)
        for decoder in self.decoders:
            decoder.reorder_beams(parents, cached_step_count)

    def search_batch(
        self, sources: list[list[int]], limits: list[int], uniforms: np.ndarray | None
    ) -> list[np.ndarray]:
        """Sources have their end tokens; uniforms: (sentences, up to step_count). Returns `BeamState.copy_records`."""
        self._load_inputs(sources, limits, uniforms)
        # With `self` in the keys, a reference cycle would keep the device memory until the garbage collector runs.
        self.runner.run_function((id(self), "first step"), self._run_first_step, self.outputs)
        row_count, step = len(self.inputs), 1
        while step <= max(limits):
            if step % POLL_INTERVAL == 0:
                unfinished_count = int(self.beams.get_unfinished_mask().sum())
                if not unfinished_count:
                    break
                required_count = max(MIN_COMPACTED_ROWS, 2 ** (unfinished_count - 1).bit_length())
                if required_count < row_count:
                    row_count = required_count
                    rows = self.beams.move_unfinished_rows_first()[:row_count]
                    for decoder in self.decoders:
                        decoder.compact_batch(rows, step)
            step += 1
            # Attention reads the cache up to the next bucket, so that few graphs cover all steps.
            sizes = row_count, min(get_bucket_length(step), self.beams.final_scores.size(1))
            self.runner.run_function((id(self), sizes), partial(self._run_step, *sizes), self.outputs)
        return self.beams.copy_records(step)

    def _load_inputs(self, sources: list[list[int]], limits: list[int], uniforms: np.ndarray | None) -> None:
        inputs = np.full(self.inputs.shape, self.decoders[0].network.pad_id)
        inputs[:, :2] = 0, self.beams.vocabulary.eos_id  # a padding row needs one visible key
        for row, source, limit in zip(inputs, sources, limits, strict=False):
            row[: len(source) + 1] = [limit, *source]
        copy_into_device_tensor(inputs, self.inputs)
        if uniforms is not None:
            copy_into_device_tensor(uniforms, self.beams.uniforms[: len(uniforms), : uniforms.shape[1]])
