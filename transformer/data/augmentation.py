"""Copy augmentation (train.copy_augmentation): teaches a model to copy what the translation pipeline gives it.

A word that is the same on both sides of a pair is replaced, on both sides, by a placeholder or by a random name or
number. A word with a known translation is replaced in the same way, or only in the source by that translation
(code-switching, as in Song et al. 2019), which is how glossary terms reach the model.
"""

from itertools import chain

import numpy as np

from transformer.data.token_store import Indices, TokenStore, get_sequence_positions
from transformer.data.words import Hashes, Words, WordSplitter, look_up_hashes, make_keys
from transformer.text.placeholders import PLACEHOLDER_LETTERS
from transformer.text.tokenizer import Tokenizer

_RANDOM_STREAM = 23  # separates these random numbers from the others that derive from the seed and the step
_NAME_COUNT, _NUMBER_COUNT = 8192, 2048
_MAX_SYLLABLE_LENGTH = 4
# In a pair that is augmented, the probabilities that a copied and a translated word are replaced, and that the
# replacement is a placeholder.
_COPIED_RATE, _COPIED_PLACEHOLDER_RATE = 0.8, 0.45
_TRANSLATED_RATE, _TRANSLATED_PLACEHOLDER_RATE = 0.3, 0.35
_INLINE_RATE = 0.8  # of the other translated words; the rest become random names
_LETTER_SHIFT_RATE = 0.4  # the pipeline assigns the letters in order, so the last ones would otherwise be too rare


def _generate_names(splitter: WordSplitter, rng: np.random.Generator) -> list[str]:
    """Concatenations of short subwords. A vocabulary without capital letters gives placeholders instead."""
    syllables = [text for text in splitter.texts if text.isalpha() and len(text) <= _MAX_SYLLABLE_LENGTH]
    prefixes = [text for text in syllables if text[0].isupper()]
    suffixes = [text for text in syllables if text.islower()]
    if not (prefixes and suffixes):
        return [PLACEHOLDER_LETTERS[0]] * _NAME_COUNT
    weights = np.array([3.0 ** -len(text) for text in suffixes])
    tails = rng.choice(suffixes, (_NAME_COUNT, 3), p=weights / weights.sum()).tolist()
    heads, counts = rng.choice(prefixes, _NAME_COUNT).tolist(), rng.integers(1, 4, _NAME_COUNT)
    return [head + "".join(tail[:count]) for head, tail, count in zip(heads, tails, counts, strict=True)]


def _encode_replacements(texts: list[str], tokenizer: Tokenizer) -> TokenStore:
    """Pair 2 * i is texts[i] without a leading space, on both sides, and pair 2 * i + 1 is the same with one."""
    without_space, with_space = (
        zip(encode(texts), encode(texts, True), strict=True)
        for encode in (tokenizer.encode_without_space, tokenizer.encode_batch)
    )
    return TokenStore.from_ids(list(chain.from_iterable(zip(without_space, with_space, strict=True))))


class CopyAugmenter:
    def __init__(
        self, tokenizer: Tokenizer, dictionary: tuple[Hashes, Hashes], rate: float, max_length: int, seed: int
    ) -> None:
        """Augments about `rate` of the pairs. No replacement makes a sentence longer than `max_length` tokens."""
        self.dictionary, self.rate, self.max_length, self.seed = dictionary, rate, max_length, seed
        self.splitter, rng = WordSplitter(tokenizer), np.random.default_rng(seed)
        numbers = [str(int(10**exponent)) for exponent in rng.uniform(1, 5, _NUMBER_COUNT)]
        texts = [*PLACEHOLDER_LETTERS, *_generate_names(self.splitter, rng), *numbers]
        self.replacements = _encode_replacements(texts, tokenizer)

    def _link_words(self, words: Words) -> tuple[Indices, Indices]:
        """Source words, and the copy or else the translation of each in its target. Both occur once in their sentence.

        Sentence 2 * i is the source of sentence 2 * i + 1.
        """
        keys, indices, counts = np.unique(
            make_keys(words.hashes, words.sentence_indices), return_index=True, return_counts=True
        )
        keys, indices = keys[counts == 1], indices[counts == 1]
        sources = np.sort(indices[words.sentence_indices[indices] % 2 == 0])
        hashes, target_sentences = words.hashes[sources], words.sentence_indices[sources] + 1
        matches = look_up_hashes(keys, make_keys(hashes, target_sentences))
        entries = look_up_hashes(self.dictionary[0], hashes)
        is_open = (matches < 0) & (entries >= 0)
        translations = self.dictionary[1][entries[is_open]]
        matches[is_open] = look_up_hashes(keys, make_keys(translations, target_sentences[is_open]))
        sources, targets = sources[matches >= 0], indices[matches[matches >= 0]]
        is_unique = np.bincount(targets)[targets] == 1
        return sources[is_unique], targets[is_unique]

    def _select_edits(self, pairs: TokenStore, rng: np.random.Generator) -> tuple[Indices, Indices, Indices, Indices]:
        """Each edit's start and length in `pairs.tokens`, then those of the tokens that replace it.

        The latter index the concatenation of `pairs.tokens` and `self.replacements.tokens`.
        """
        splitter, words = self.splitter, self.splitter.split_words(pairs.tokens, pairs.lengths.ravel())
        sources, targets = self._link_words(words)
        first_tokens = words.first_tokens
        is_copied, is_number = words.hashes[sources] == words.hashes[targets], splitter.is_digit[first_tokens[sources]]
        is_name = splitter.is_capitalized[first_tokens[sources]]
        rates = np.where(is_copied, _COPIED_RATE * (is_name | is_number), _TRANSLATED_RATE)
        is_selected = rng.random(len(sources)) < rates * splitter.is_alphanumeric[first_tokens[sources]]
        sources, targets, is_copied, is_number = (x[is_selected] for x in (sources, targets, is_copied, is_number))

        pair_indices, count = words.sentence_indices[sources] // 2, len(sources)
        is_masked = rng.random(count) < np.where(is_copied, _COPIED_PLACEHOLDER_RATE, _TRANSLATED_PLACEHOLDER_RATE)
        letter_count = len(PLACEHOLDER_LETTERS)
        shifts = rng.integers(letter_count, size=len(pairs)) * (rng.random(len(pairs)) < _LETTER_SHIFT_RATE)
        names, numbers = rng.integers(_NAME_COUNT, size=count), _NAME_COUNT + rng.integers(_NUMBER_COUNT, size=count)
        text_indices = letter_count + np.where(is_number, numbers, names)
        ranks = get_sequence_positions(np.bincount(pair_indices[is_masked]))
        text_indices[is_masked] = (ranks + shifts[pair_indices[is_masked]]) % letter_count

        is_inline = ~is_masked & ~is_copied & (rng.random(count) < _INLINE_RATE)
        is_inline &= words.has_space[sources] == words.has_space[targets]
        edits = [(sources[is_inline], words.starts[targets[is_inline]], words.lengths[targets[is_inline]])]
        for side, indices in enumerate((sources[~is_inline], targets[~is_inline])):
            rows = 2 * text_indices[~is_inline] + words.has_space[indices]
            lengths = self.replacements.lengths[rows]
            starts = len(pairs.tokens) + self.replacements.starts[rows] + side * lengths[:, 0]
            edits.append((indices, starts, lengths[:, side]))
        indices, new_starts, new_lengths = map(np.concatenate, zip(*edits, strict=True))
        return words.starts[indices], words.lengths[indices], new_starts, new_lengths

    def augment_pairs(self, store: TokenStore, pair_indices: Indices, step: int) -> tuple[TokenStore, Indices]:
        """Returns a new store and its indices, with the pairs in the same order. The result depends only on `step`."""
        rng = np.random.default_rng([self.seed, step, _RANDOM_STREAM, _RANDOM_STREAM])
        selected = np.flatnonzero(rng.random(len(pair_indices)) < self.rate)
        if not len(selected):
            return store, pair_indices
        pairs = store.select_pairs(pair_indices[selected])
        starts, lengths, new_starts, new_lengths = self._select_edits(pairs, rng)

        # Each token becomes a range of `tokens`: itself, nothing, or for the first token of an edit its replacement.
        tokens = np.concatenate([pairs.tokens, self.replacements.tokens])
        range_starts, range_lengths = np.arange(len(pairs.tokens)), np.ones(len(pairs.tokens), np.int64)
        range_lengths[np.repeat(starts, lengths) + get_sequence_positions(lengths)] = 0
        range_starts[starts], range_lengths[starts] = new_starts, new_lengths
        sentence_ends = np.append(0, range_lengths.cumsum())[pairs.lengths.cumsum()]
        augmented = TokenStore.from_lengths(
            tokens[np.repeat(range_starts, range_lengths) + get_sequence_positions(range_lengths)],
            np.diff(sentence_ends, prepend=0).reshape(-1, 2),
        )
        indices, fits = np.arange(len(pair_indices)), augmented.lengths.max(axis=1) <= self.max_length
        indices[selected[fits]] = len(pair_indices) + np.flatnonzero(fits)
        return TokenStore.concatenate([store.select_pairs(pair_indices), augmented]), indices
