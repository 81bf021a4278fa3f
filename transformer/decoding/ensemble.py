"""Decodes with several networks as if they were one, by averaging their logits.

The softmax of the mean logits is the renormalized geometric mean of the members' distributions. So the search, sampling
and scoring treat an ensemble as they treat one network, and compute one softmax for all members.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from transformer.decoding.search import IncrementalDecoder
from transformer.decoding.topk import ScoreMatrix


def average_logits[T: (Tensor, np.ndarray, ScoreMatrix)](member_logits: Iterable[T]) -> T:
    """The elementwise mean, in fp32 and in place if possible. A single member's logits are returned unchanged."""
    members = iter(member_logits)
    total, member_count = next(members), 1
    for logits in members:
        total = total.float() if isinstance(total, Tensor) else total  # a sum in bf16 would lose two more bits
        total += logits
        member_count += 1
    if member_count > 1:
        total *= 1 / member_count
    return total


class EnsembleDecoder(IncrementalDecoder):
    def __init__(self, members: Sequence[IncrementalDecoder]) -> None:
        """The members decode the same batch, and each logit column is the same token in all of them."""
        self.members = members

    def decode_step(self, tokens: np.ndarray, active_mask: np.ndarray) -> ScoreMatrix:
        return average_logits(
            member.apply_row_scales(member.decode_step(tokens, active_mask)) for member in self.members
        )

    def compute_log_probs(self, logits: ScoreMatrix, normalize: bool) -> ScoreMatrix:
        return self.members[0].compute_log_probs(logits, normalize)

    def reorder_beams(self, parents: np.ndarray) -> None:
        for member in self.members:
            member.reorder_beams(parents)

    def compact_batch(self, rows: np.ndarray) -> None:
        for member in self.members:
            member.compact_batch(rows)

    def get_token_ids(self, sentence_index: int, columns: list[int]) -> list[int]:
        return self.members[0].get_token_ids(sentence_index, columns)


def combine_decoders(members: Sequence[IncrementalDecoder]) -> IncrementalDecoder:
    return EnsembleDecoder(members) if len(members) > 1 else members[0]
