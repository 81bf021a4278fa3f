"""The interface between text processing and the code that runs a network."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from transformer.config import DecodeConfig

type TokenPair = tuple[list[int], list[int]]  # source and target ids, without start or end tokens


class SearchOptions(DecodeConfig):
    """A model's decoding settings, and those that belong to one call."""

    seed: NonNegativeInt | None = None  # if set, sample from the model's distribution
    temperature: float = 1.0  # for sampling
    need_scores: bool = True  # if False, greedy search skips the softmax and returns NaN scores
    max_length: PositiveInt | None = None  # in target tokens; by default it depends on the source length

    @model_validator(mode="after")
    def _check_sampling_beam(self) -> Self:
        if self.seed is not None and self.beam != 1:
            raise ValueError(f"sampling requires beam=1, not beam={self.beam}")
        return self

    def get_length_limit(self, source_length: int) -> int:
        return self.max_length or 2 * source_length + 10


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]  # without start or end tokens
    score: float  # log-probability, end token included, divided by the length penalty
    hit_limit: bool  # the length limit ended it, not the model


@dataclass(frozen=True)
class AttentionWeights:
    """For one pair. Each is (layers, heads, queries, keys), in fp32 on the CPU.

    Source positions end with the end token, and target positions begin with the start token.
    """

    encoder: Tensor
    decoder: Tensor
    cross: Tensor


class Backend(Protocol):
    """Runs a model's own modules, and never mutates them. Methods take any number of items and keep their order."""

    def search_batch(self, sources: list[list[int]], options: SearchOptions) -> list[list[Hypothesis]]:
        """The hypotheses of each source, best first. Sources have no end token."""

    def score_pairs(self, pairs: list[TokenPair]) -> list[float]:
        """The `Hypothesis.score` of each target, given its source."""

    def compute_cross_attention(self, pairs: list[TokenPair]) -> list[np.ndarray]:
        """`AttentionWeights.cross`, averaged over the heads and computed in batches: (layers, queries, keys) each."""

    def compute_attention(self, pairs: list[TokenPair]) -> list[AttentionWeights]:
        """The attention weights of a teacher-forced forward pass over each pair."""
