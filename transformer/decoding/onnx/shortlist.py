"""The int8 output layer, restricted to each sentence's lexical shortlist.

Its columns are the common tokens, the sentence's candidates, and last a remainder column for all omitted tokens.
Without the remainder, the softmax would overestimate the listed tokens, most of all where the model is uncertain.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from transformer.data.shortlist import Shortlist
from transformer.decoding.onnx.graph_builder import Value
from transformer.decoding.onnx.quantization import quantize_weight
from transformer.decoding.onnx.tracer import Linear

_JENSEN_GAP = 0.5  # typical log(mean(p)) - mean(log(p)) over the omitted tokens


class ShortlistedOutput:
    def __init__(self, logits: Linear, shortlist: Shortlist) -> None:
        """`logits` is the traced output layer over the whole vocabulary.

        The encoder gathers the candidates' weights once per batch, from the input "candidate_ids". The decoder takes
        "token_indices": (sentences, beam) and "cell_indices": (tokens,), as in `PaddingIndex`.
        """
        states, weight = logits.input, logits.weight.detach()
        self.shortlist, self.remainder_id = shortlist, len(weight)
        self.remainder_bias = math.log(len(shortlist.uncommon_ids)) + _JENSEN_GAP  # the caller adds it
        graph = states.value.graph

        tables = quantize_weight(torch.cat([weight, weight[shortlist.uncommon_ids].mean(0, keepdim=True)]))
        integers, scales = (graph.add_node("Gather", x, graph.add_input("candidate_ids", np.int64)) for x in tables)
        # By the name of the decoder input that each becomes.
        self.encoder_outputs: dict[str, tuple[Value, type]] = {
            "candidate_weights": (integers.apply("Transpose", perm=[0, 2, 1]), np.int8),
            "candidate_scales": (scales.apply("Unsqueeze", [1]), np.float32),
        }

        padded_states = states.quantized.gather_rows(graph.add_input("token_indices", np.int64))
        integers, scales = (graph.add_input(name, dtype) for name, (_, dtype) in self.encoder_outputs.items())
        padded_logits = padded_states.multiply_matrix(integers, scales).apply("Flatten", axis=2)
        candidate_logits = padded_logits.apply("Gather", graph.add_input("cell_indices", np.int64))
        self.logits = Linear(states, weight[shortlist.common]).value.apply("Concat", candidate_logits, axis=1)

    def select_columns(self, sources: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """sources: (sentences, width), padded. Returns the token id of each logit column, and "candidate_ids"."""
        candidate_count = self.shortlist.get_candidate_count(sources.size(1))
        candidates = self.shortlist.select_candidates(sources, candidate_count - 1)
        candidates = F.pad(candidates, (0, 1), value=self.remainder_id)
        columns = torch.cat([self.shortlist.common.expand(len(sources), -1), candidates], dim=1)
        return columns.numpy(), candidates.numpy()
