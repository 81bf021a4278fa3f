"""Sampled softmax: each step scores a subset of the vocabulary (importance sampling, as in Jean et al. 2015).

In a small model the output layer is nearly half of all FLOPs, and most of those go to improbable tokens.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from transformer.data.token_store import TokenStore
from transformer.runtime.devices import copy_to_device
from transformer.runtime.tensors import round_matmul_size
from transformer.text.tokenizer import Tokenizer

_MAX_COUNTED_PAIRS = 100_000


@dataclass(frozen=True)
class Candidates:
    ids: Tensor  # (candidates,), ascending; includes every label of the batch
    weights: Tensor  # (candidates,): importance weights, the number of tokens that each represents

    def to(self, device: torch.device) -> Self:
        return type(self)(copy_to_device(self.ids, device), copy_to_device(self.weights, device))


class CandidateSampler:
    """Samples about `fraction` of the vocabulary, in proportion to the square root of each token's target count."""

    def __init__(self, store: TokenStore, tokenizer: Tokenizer, fraction: float) -> None:
        self.eos_id, self.fraction = tokenizer.eos_id, fraction
        pair_indices = np.arange(0, len(store), -(-len(store) // _MAX_COUNTED_PAIRS))
        self.importance = np.sqrt(np.bincount(store.get_tokens(pair_indices, 1), minlength=len(tokenizer)) + 1)

    def sample_candidates(self, labels: np.ndarray, rng: np.random.Generator) -> Candidates | None:
        """Priority sampling (Duffield et al. 2007), whose weighted sums are unbiased. None means all tokens."""
        importance = self.importance.copy()
        importance[labels] = importance[self.eos_id] = np.inf
        candidate_count = round_matmul_size(int(max(self.fraction * len(importance), 1.5 * np.isinf(importance).sum())))
        if candidate_count >= len(importance):
            return None
        priorities = importance / (1 - rng.random(len(importance)))
        order = np.argpartition(-priorities, candidate_count)
        ids = np.sort(order[:candidate_count])
        weights = np.maximum(1, priorities[order[candidate_count]] / importance[ids]).astype(np.float32)
        return Candidates(torch.from_numpy(ids), torch.from_numpy(weights))
