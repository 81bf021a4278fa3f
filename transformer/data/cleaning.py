"""Corpus filtering and deduplication. Filters use only hashes and token counts, so no text is kept in memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from transformer.config import DataConfig
from transformer.data.readers.reader import Pair
from transformer.text.normalization import normalize_text

type PairMask = NDArray[np.bool_]  # (pairs,)

_MAX_VALIDATION_PAIRS = 1000
_VALIDATION_FRACTION = 0.05
_LENGTH_SMOOTHING = 5  # tokens added to both lengths in the length ratio, which varies most for short sentences


def hash_text(normalized_text: bytes) -> int:
    return xxh3_64_intdigest(normalized_text)


class CorpusFilter:
    """Tracks which training pairs are kept, and how many were dropped for each reason.

    The reason strings are saved in the cache's summary.json.
    """

    def __init__(self, hashes: NDArray[np.uint64], direction_ids: NDArray[np.uint16]) -> None:
        """hashes: (pairs, 2), the `hash_text` of each source and target. direction_ids: (pairs,), from 0."""
        self.hashes, self.direction_ids = hashes, direction_ids
        self.keep_mask: PairMask = np.ones(len(hashes), dtype=bool)
        self.drop_counts: dict[str, int] = {}

    def drop_pairs(self, reason: str, drop_mask: PairMask) -> None:
        if count := int((drop_mask & self.keep_mask).sum()):
            self.drop_counts[reason] = self.drop_counts.get(reason, 0) + count
            self.keep_mask &= ~drop_mask

    def drop_empty_pairs(self) -> None:
        is_empty = self.hashes == np.uint64(hash_text(b""))
        self.drop_pairs("with an empty side", is_empty[:, 0] | is_empty[:, 1])

    def drop_duplicates(self, corpus_ends: Sequence[int], corpus_order: Sequence[int]) -> None:
        """Keep the first occurrence of each pair, searching the corpora in `corpus_order`."""
        corpus_starts = [0, *corpus_ends]
        indices = np.concatenate([np.arange(corpus_starts[index], corpus_ends[index]) for index in corpus_order])
        pair_hashes = self.hashes[:, 0] * np.uint64(0x9E3779B97F4A7C15) + self.hashes[:, 1] + self.direction_ids
        is_duplicate = np.ones_like(self.keep_mask)
        is_duplicate[indices[np.unique(pair_hashes[indices], return_index=True)[1]]] = False
        self.drop_pairs("duplicate", is_duplicate)

    def drop_held_out_overlap(self, held_out_pairs: Sequence[Pair], split_name: str) -> None:
        """Prevent data leakage: drop pairs whose source or target also occurs on that side of `held_out_pairs`.

        With several directions, one's source language can be another's target, so either side counts.
        """
        if self.direction_ids.any():
            held_out_pairs = [*held_out_pairs, *((target, source) for source, target in held_out_pairs)]
        for side in (0, 1):
            sentences = (normalize_text(pair[side]).encode() for pair in held_out_pairs)
            hashes = np.array(list(map(hash_text, sentences)), dtype=np.uint64)
            self.drop_pairs(f"sharing a sentence with the {split_name} set", np.isin(self.hashes[:, side], hashes))

    def hold_out_validation_pairs(self, direction_id: int) -> PairMask:
        """Drop a validation split from the training pairs of one direction, and return its mask.

        Pairs are selected by hash, so the split depends on neither the seed nor the corpus order.
        """
        candidates = np.flatnonzero(self.keep_mask & (self.direction_ids == direction_id))
        pair_count = min(_MAX_VALIDATION_PAIRS, max(1, int(len(candidates) * _VALIDATION_FRACTION)))
        hash_order = np.argsort(self.hashes[candidates].sum(axis=1), kind="stable")
        validation_mask = np.zeros_like(self.keep_mask)
        validation_mask[candidates[hash_order[:pair_count]]] = True
        self.drop_pairs("moved to the validation set", validation_mask)
        return validation_mask

    def drop_by_length(self, lengths: NDArray[np.int32], config: DataConfig) -> None:
        """Apply data.max_length and data.max_length_ratio. lengths: (pairs, 2), in tokens."""
        self.drop_pairs(f"longer than {config.max_length} tokens", lengths.max(axis=1) > config.max_length)
        ratios = (lengths[:, 0] + _LENGTH_SMOOTHING) / (lengths[:, 1] + _LENGTH_SMOOTHING)
        for direction_id in np.unique(self.direction_ids[self.keep_mask]):
            mask = self.keep_mask & (self.direction_ids == direction_id)
            ratios[mask] /= np.median(ratios[mask])  # one language may systematically need more tokens
        self.drop_pairs("with badly matched lengths", np.maximum(ratios, 1 / ratios) > config.max_length_ratio)


def format_cleaning_summary(kept_count: int, drop_counts: dict[str, int]) -> str:
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in drop_counts.items())
    total_count = kept_count + sum(drop_counts.values())
    return f"Kept {kept_count:,} of {total_count:,} training pairs. Dropped: {reasons or 'none'}."
