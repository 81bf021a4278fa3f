"""A soft alignment between the words of a sentence and of its translation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

_ORDER_WEIGHT = 0.3  # of the words on each side of a boundary, relative to the word next to it


@dataclass(frozen=True)
class WordAlignment:
    source: str
    target: str
    source_words: np.ndarray  # (source words, 2): the start and end offset of each WORD_OR_SYMBOL
    target_words: np.ndarray  # (target words, 2)
    weights: np.ndarray  # (target words, source words); each row sums to 1

    @cached_property
    def is_at_hyphen(self) -> np.ndarray:
        """Whether each target word boundary is next to the hyphen of a compound: (target words + 1,)."""
        starts, ends = self.target_words.T
        is_hyphen = np.array([self.target[offset] == "-" for offset in starts.tolist()])
        return np.concatenate([[False], (starts[1:] == ends[:-1]) & (is_hyphen[1:] | is_hyphen[:-1]), [False]])

    def select_source_words(self, start: int, end: int) -> np.ndarray:
        """A mask of the words that overlap source[start:end]: (source words,)."""
        return (self.source_words[:, 1] > start) & (self.source_words[:, 0] < end)

    def score_boundaries(self, offset: int, attaches_left: bool) -> np.ndarray:
        """How well each target word boundary corresponds to `offset` in the source: (target words + 1,)."""
        left_count = int(np.count_nonzero(self.source_words[:, 0] < offset))
        scores = _ORDER_WEIGHT * np.append(0, (2 * self.weights[:, :left_count].sum(axis=1) - 1).cumsum())
        if attaches_left and left_count:
            scores[1:] += self.weights[:, left_count - 1]
        elif left_count < len(self.source_words):
            scores[:-1] += self.weights[:, left_count]
        return scores

    def split_target_words(self) -> Self:
        """The same alignment, with each character of the target as a word."""
        starts = np.concatenate([np.arange(start, end) for start, end in self.target_words])
        weights = self.weights.repeat(self.target_words[:, 1] - self.target_words[:, 0], axis=0)
        return type(self)(self.source, self.target, self.source_words, np.stack([starts, starts + 1], axis=1), weights)
