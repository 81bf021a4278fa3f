"""Random access to tokenized pairs, in memory or memory-mapped from the cache that `prepare_data` writes."""

import json
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from transformer.config import LanguagePair
from transformer.data.readers.reader import HeldOutSet, Pair
from transformer.text.normalization import normalize_text
from transformer.text.tokenizer import Tokenizer, load_tokenizer

type Indices = NDArray[np.int64]


def get_token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype(np.uint16 if len(tokenizer) <= 2**16 else np.uint32)


def get_sequence_positions(lengths: Indices) -> Indices:
    """Return each element's position within its sequence, for concatenated sequences: [2, 3] -> [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


@dataclass(frozen=True)
class TokenStore:
    """Tokenized pairs, concatenated into one flat array, without BOS or EOS."""

    tokens: np.ndarray  # (total tokens,): the source ids and then the target ids of each pair
    starts: np.ndarray  # (pairs,): the offset of each pair in `tokens`
    lengths: np.ndarray  # (pairs, 2): source length and target length

    @classmethod
    def from_ids(cls, pairs: list[tuple[list[int], list[int]]]) -> Self:
        lengths = np.array([[len(source), len(target)] for source, target in pairs])
        tokens = np.fromiter(chain.from_iterable(source + target for source, target in pairs), dtype=np.int64)
        return cls.from_lengths(tokens, lengths)

    @classmethod
    def from_lengths(cls, tokens: np.ndarray, lengths: np.ndarray) -> Self:
        """For pairs that are contiguous in `tokens`."""
        pair_lengths = lengths.sum(axis=1, dtype=np.int64)
        return cls(tokens, pair_lengths.cumsum() - pair_lengths, lengths)

    @classmethod
    def concatenate(cls, stores: list[Self]) -> Self:
        """The pairs of each store must be contiguous, as `select_pairs` returns them."""
        tokens = np.concatenate([store.tokens for store in stores])
        return cls.from_lengths(tokens, np.concatenate([store.lengths for store in stores]))

    @classmethod
    def from_text(cls, pairs: list[Pair], tokenizer: Tokenizer, max_length: int) -> Self:
        """Normalize and encode `pairs`, truncating each side to `max_length` tokens."""
        sources = tokenizer.encode_batch([normalize_text(source) for source, _ in pairs])
        targets = tokenizer.encode_batch([normalize_text(target) for _, target in pairs], target=True)
        encoded_pairs = zip(sources, targets, strict=True)
        return cls.from_ids([(source[:max_length], target[:max_length]) for source, target in encoded_pairs])

    def __len__(self) -> int:
        return len(self.starts)

    def get_pair(self, index: int | np.integer) -> tuple[list[int], list[int]]:
        start = self.starts[index]
        source_length, target_length = self.lengths[index]
        ids = self.tokens[start : start + source_length + target_length].tolist()
        return ids[:source_length], ids[source_length:]

    def select_pairs(self, pair_indices: Indices) -> Self:
        """Return a contiguous copy of the given pairs, in int64."""
        lengths = self.lengths[pair_indices].astype(np.int64)
        pair_lengths = lengths.sum(axis=1)
        offsets = np.repeat(self.starts[pair_indices], pair_lengths) + get_sequence_positions(pair_lengths)
        return self.from_lengths(self.tokens[offsets].astype(np.int64), lengths)

    def get_tokens(self, pair_indices: Indices, side: int) -> np.ndarray:
        """Return the concatenated source (`side` 0) or target (`side` 1) ids of the given pairs: (tokens,)."""
        lengths = self.lengths[pair_indices].astype(np.int64)
        starts, side_lengths = self.starts[pair_indices] + side * lengths[:, 0], lengths[:, side]
        return self.tokens[np.repeat(starts, side_lengths) + get_sequence_positions(side_lengths)]

    def count_target_tokens(self, pair_indices: Indices) -> Indices:
        """Return the number of tokens that the model predicts for each pair, target length plus EOS: (pairs,)."""
        return self.lengths[pair_indices, 1].astype(np.int64) + 1


class PreparedData:
    """A loaded cache entry (tokenizer and memory-mapped training pairs), with the held-out pairs as text."""

    def __init__(self, directory: Path, fingerprint: str, valid: HeldOutSet, test: HeldOutSet) -> None:
        summary = json.loads((directory / "summary.json").read_text())
        self.fingerprint = fingerprint  # content hash of the corpora
        self.tokenizer = load_tokenizer(directory)
        self.train = TokenStore(
            np.memmap(directory / "tokens.bin", dtype=get_token_dtype(self.tokenizer), mode="r"),
            np.load(directory / "starts.npy", mmap_mode="r"),
            np.load(directory / "lengths.npy", mmap_mode="r"),
        )
        self.corpus_ends: list[int] = summary["corpus_ends"]  # exclusive end index of each corpus in `train`
        self.drop_counts: dict[str, int] = summary["dropped"]  # reason -> number of pairs
        self.valid = valid | {
            LanguagePair(*direction): [(source, target) for source, target in pairs]
            for direction, pairs in summary["split_off"]
        }
        self.test = test
