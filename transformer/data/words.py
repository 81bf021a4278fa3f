"""Groups subword tokens into words, without decoding them, and learns a bilingual dictionary of those words."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from transformer.data.ibm_model1 import align_words
from transformer.data.token_store import Indices, TokenStore
from transformer.text.names import HASH_BASE, HASH_MODULUS, STORED_HASH_SHIFT, hash_word
from transformer.text.scripts import WORD_CHARACTER
from transformer.text.tokenizer import SPACE_SYMBOL, Tokenizer

type Hashes = NDArray[np.uint64]

_MAX_HASHED_CHARACTERS = 64
_MAX_LINKS = 2e7  # source length times target length in tokens, summed over the sampled pairs
_MIN_LINK_COUNT = 2.0
_MIN_LINK_PROBABILITY = 0.25
_MAX_WORD_FREQUENCY = 0.0004  # a more frequent word is probably a function word
_MAX_COUNTED_PAIRS, _PAIRS_PER_CHUNK = 500_000, 10_000
_MIN_WORD_COUNT = 2
_MIN_COPY_RATE = 0.5


@dataclass(frozen=True)
class Words:
    """The words of concatenated sentences. Each field is (words,)."""

    sentence_indices: Indices
    starts: Indices  # the offset of the first token
    lengths: Indices  # in tokens
    hashes: Hashes  # of the characters, so they do not depend on the tokenization
    has_space: NDArray[np.bool_]  # whether a space precedes the word; that space is part of its tokens
    first_tokens: np.ndarray  # the first token that is more than a space


def make_keys(hashes: Hashes, sentence_indices: Indices) -> Hashes:
    """Identifies a word in one sentence."""
    return hashes * np.uint64(2**20 + 7) + sentence_indices.astype(np.uint64)


class WordSplitter:
    """A punctuation token is a word of its own, and so is a token of a script without spaces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [tokenizer.get_piece(token) for token in range(len(tokenizer))]
        self.texts = [piece.removeprefix(SPACE_SYMBOL) for piece in pieces]
        # Each array is (vocab_size,).
        self.has_space = np.array([piece.startswith(SPACE_SYMBOL) for piece in pieces])
        self.is_alphanumeric = np.array([text.isalnum() for text in self.texts])
        self.is_digit = np.array([text.isdigit() for text in self.texts])
        self.is_capitalized = np.array([text[:1].isupper() for text in self.texts])
        self._is_joinable = np.array([bool(re.fullmatch(f"{WORD_CHARACTER}*", text)) for text in self.texts])
        self._character_counts = np.array(list(map(len, self.texts)))
        self._hashes = np.array(list(map(hash_word, self.texts)), np.uint64)
        exponents = range(_MAX_HASHED_CHARACTERS + 1)
        self._powers = np.array([pow(HASH_BASE, exponent, HASH_MODULUS) for exponent in exponents], np.uint64)

    def split_words(self, tokens: np.ndarray, sentence_lengths: Indices) -> Words:
        """tokens: (tokens,), concatenated sentences; sentence_lengths: (sentences,)."""
        sentence_indices = np.repeat(np.arange(len(sentence_lengths)), sentence_lengths)
        is_joinable = self._is_joinable[tokens]
        is_start = self.has_space[tokens] | ~is_joinable
        is_start[1:] |= ~is_joinable[:-1] | (sentence_indices[1:] != sentence_indices[:-1])
        is_start[:1] = True
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=len(tokens))
        # A polynomial hash of the characters: each token's hash is shifted by its character offset in the word.
        offsets = self._character_counts[tokens].cumsum() - self._character_counts[tokens]
        offsets = np.minimum(offsets - np.repeat(offsets[starts], lengths), _MAX_HASHED_CHARACTERS)
        hashes = np.add.reduceat(self._hashes[tokens] * self._powers[offsets], starts)
        first_tokens = tokens[starts + ((self._character_counts[tokens[starts]] == 0) & (lengths > 1))]
        return Words(sentence_indices[starts], starts, lengths, hashes, self.has_space[tokens[starts]], first_tokens)


def look_up_hashes(keys: Hashes, queries: Hashes) -> Indices:
    """The index of each query in the sorted `keys`, or -1: (queries,)."""
    if not len(keys):
        return np.full(len(queries), -1)
    indices = np.minimum(np.searchsorted(keys, queries), len(keys) - 1)
    return np.where(keys[indices] == queries, indices, -1)


def learn_dictionary(store: TokenStore, splitter: WordSplitter) -> tuple[Hashes, Hashes]:
    """Returns the sorted hashes of source content words, and the hash of the usual translation of each."""
    stride = int(store.lengths.prod(axis=1, dtype=np.int64).sum() // _MAX_LINKS) + 1
    pairs = store.select_pairs(np.arange(0, len(store), stride))
    words = splitter.split_words(pairs.tokens, pairs.lengths.ravel())
    vocabulary, word_ids, word_counts = np.unique(words.hashes, return_inverse=True, return_counts=True)
    lengths = np.bincount(words.sentence_indices, minlength=2 * len(pairs)).reshape(-1, 2)
    links = align_words(TokenStore.from_lengths(word_ids, lengths), np.arange(len(pairs)), len(vocabulary))
    source_ids, target_ids, weights = (tensor.numpy() for tensor in links)

    keys, key_indices = np.unique(source_ids * len(vocabulary) + target_ids, return_inverse=True)
    link_counts = np.bincount(key_indices, weights)
    source_ids, target_ids = np.divmod(keys, len(vocabulary))
    is_kept = link_counts >= np.maximum(_MIN_LINK_COUNT, _MIN_LINK_PROBABILITY * word_counts[source_ids])
    is_kept &= np.maximum(word_counts[source_ids], word_counts[target_ids]) <= _MAX_WORD_FREQUENCY * len(word_ids)
    order = np.flatnonzero(is_kept)[np.argsort(-link_counts[is_kept], kind="stable")]
    best = order[np.unique(source_ids[order], return_index=True)[1]]
    return vocabulary[source_ids[best]], vocabulary[target_ids[best]]


def learn_translated_words(store: TokenStore, splitter: WordSplitter) -> NDArray[np.int32] | None:
    """Returns the hashes for a `NameDetector`, or None if the corpus does not usually copy rare capitalized words.

    That is the case if the target language transliterates or inflects names, or if the source capitalizes all nouns.
    """
    pair_indices, columns = np.arange(0, len(store), len(store) // _MAX_COUNTED_PAIRS + 1), []
    capitalization_deltas = np.array(
        [(hash_word(text[:1].upper()[:1]) - hash_word(text[:1])) % HASH_MODULUS for text in splitter.texts], np.uint64
    )
    for start in range(0, len(pair_indices), _PAIRS_PER_CHUNK):
        pairs = store.select_pairs(pair_indices[start : start + _PAIRS_PER_CHUNK])
        words = splitter.split_words(pairs.tokens, pairs.lengths.ravel())
        is_source, first_tokens = words.sentence_indices % 2 == 0, words.first_tokens
        keys = make_keys(words.hashes, words.sentence_indices // 2)
        is_capitalized = splitter.is_capitalized[first_tokens]
        is_copied = np.zeros(len(keys), bool)
        is_copied[is_source & is_capitalized] = np.isin(
            keys[is_source & is_capitalized], keys[~is_source & is_capitalized]
        )
        hashes = (words.hashes + capitalization_deltas[first_tokens]) >> np.uint64(STORED_HASH_SHIFT)
        columns.append([x[is_source] for x in (hashes.astype(np.int32), is_capitalized, is_copied)])
    hashes, is_capitalized, is_copied = map(np.concatenate, zip(*columns, strict=True))
    hashes, word_ids, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    capitalized_counts, copy_counts = np.bincount(word_ids, is_capitalized), np.bincount(word_ids, is_copied)
    is_rare = (counts == 1) & (capitalized_counts == 1)
    if not is_rare.any() or copy_counts[is_rare].mean() < _MIN_COPY_RATE:
        return None
    is_name = (copy_counts >= _MIN_WORD_COUNT) & (copy_counts > _MIN_COPY_RATE * counts)
    return hashes[(counts - copy_counts >= 1) & (counts >= _MIN_WORD_COUNT) & ~is_name]
