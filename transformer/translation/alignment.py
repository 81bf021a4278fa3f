"""Word alignment from cross-attention."""

import re
from bisect import bisect_right
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np

from transformer.decoding.backend import Backend
from transformer.storage import TranslationModel
from transformer.text.scripts import WORD_OR_SYMBOL
from transformer.text.spans import MARKER_PATTERN
from transformer.text.tokenizer import BYTE_PIECE, SPACE_SYMBOL
from transformer.text.word_alignment import WordAlignment

_MARKER = re.compile(MARKER_PATTERN)
_EQUAL_WORD_WEIGHT = 2.0  # added to the attention between equal words, whose total is 1 for each target word
_EPSILON = 1e-6

type Link = tuple[int, int]  # a source offset and a target offset


def _find_words(text: str) -> np.ndarray:
    return np.array([match.span() for match in WORD_OR_SYMBOL.finditer(text)]).reshape(-1, 2)


class Aligner:
    def __init__(self, model: TranslationModel, backend: Backend) -> None:
        self.tokenizer, self.language_tag, self.backend = model.tokenizer, model.info.language_tag, backend

    @cached_property
    def _character_counts(self) -> np.ndarray:
        """The characters of each token, without spaces: (vocab_size,). Of a character's bytes, the first one counts."""
        tokenizer = self.tokenizer

        def count_characters(piece: str) -> int:
            if match := BYTE_PIECE.fullmatch(piece):
                return not 0x80 <= int(match[1], 16) < 0xC0
            return 0 if piece in tokenizer.language_tags else len(piece.replace(SPACE_SYMBOL, ""))

        counts = np.array([count_characters(tokenizer.get_piece(token)) for token in range(len(tokenizer))])
        counts[tokenizer.unk_id] = 1
        return counts

    def _compute_overlaps(self, token_ids: list[int], words: np.ndarray) -> np.ndarray:
        """The number of characters that each word and each token share: (words, tokens)."""
        word_lengths, token_lengths = words[:, 1] - words[:, 0], self._character_counts[token_ids]
        # The totals differ if the tokenizer normalizes text, or has unknown tokens.
        token_lengths = token_lengths * (word_lengths.sum() / max(1, token_lengths.sum()))
        word_ends, token_ends = word_lengths.cumsum()[:, None], token_lengths.cumsum()
        starts = np.maximum(word_ends - word_lengths[:, None], token_ends - token_lengths)
        return np.maximum(0, np.minimum(word_ends, token_ends) - starts)

    def align_sentences(self, triples: list[tuple[str, str, str]]) -> list[WordAlignment]:
        """Each item is a language tag or "", a source and its translation. Neither text is blank."""
        tokenizer, pairs = self.tokenizer, []
        for language_tag, source, target in triples:
            source = tokenizer.add_language_tag(language_tag + _MARKER.sub("X", source), self.language_tag)
            pairs.append((tokenizer.encode(source), tokenizer.encode(_MARKER.sub("X", target), target=True)))
        alignments = []
        for (_, source, target), (source_ids, target_ids), attention in zip(
            triples, pairs, self.backend.compute_cross_attention(pairs) if pairs else [], strict=True
        ):
            source_words, target_words = _find_words(source), _find_words(target)
            # Lower decoder layers attend mostly to context, and upper layers to the word that is being translated.
            token_weights = attention[(len(attention) - 1) // 2 :, :-1, :-1].mean(axis=0)
            source_overlaps = self._compute_overlaps(source_ids, source_words)
            source_overlaps /= source_overlaps.sum(axis=0) + _EPSILON
            weights = self._compute_overlaps(target_ids, target_words) @ token_weights @ source_overlaps.T + _EPSILON
            weights /= weights.sum(axis=1, keepdims=True)
            weights /= weights.sum(axis=0)  # every source word is translated, even one that gets little attention
            weights /= weights.sum(axis=1, keepdims=True)
            source_texts, target_texts = (np.array(WORD_OR_SYMBOL.findall(text)) for text in (source, target))
            equal_weights = weights * (target_texts[:, None] == source_texts)
            weights += _EQUAL_WORD_WEIGHT * equal_weights / (equal_weights.sum(axis=1, keepdims=True) + _EPSILON**2)
            weights /= weights.sum(axis=1, keepdims=True)
            alignments.append(WordAlignment(source, target, source_words, target_words, weights))
        return alignments


def _map_words(plain_text: str, text: str) -> list[list[int]]:
    """For each word of `plain_text`, the offsets of its words in `text`, which also has tags and protected spans."""
    matches = list(WORD_OR_SYMBOL.finditer(text))
    plain_words = [word.lower() for word in WORD_OR_SYMBOL.findall(plain_text)]
    matcher = SequenceMatcher(None, plain_words, [match[0].lower() for match in matches], autojunk=len(matches) > 1000)
    offsets: list[list[int]] = []
    for _, plain_start, plain_end, start, end in matcher.get_opcodes():
        block = [match.start() for match in matches[start:end]]
        is_parallel = len(block) == plain_end - plain_start
        offsets += [[offset] for offset in block] if is_parallel else [block] * (plain_end - plain_start)
    return offsets


def extract_links(alignment: WordAlignment, source: str, target: str) -> list[Link]:
    """Links each target word to its best source word. `source` and `target` are the texts with their spans."""
    source_offsets, target_offsets = _map_words(alignment.source, source), _map_words(alignment.target, target)
    return [
        (source_offset, target_offset)
        for target_index, source_index in enumerate(alignment.weights.argmax(axis=1).tolist())
        if alignment.target[alignment.target_words[target_index, 0]].isalnum()
        or alignment.weights[target_index].max() > 0.5
        for source_offset in source_offsets[source_index][:1]
        for target_offset in target_offsets[target_index][:1]
    ]


def index_links(links: list[Link], source: str, target: str) -> tuple[tuple[int, int], ...]:
    """From offsets to the sorted indices of words in `source.split()` and `target.split()`."""
    source_starts, target_starts = ([match.start() for match in re.finditer(r"\S+", text)] for text in (source, target))
    indices = {(bisect_right(source_starts, x) - 1, bisect_right(target_starts, y) - 1) for x, y in links}
    return tuple(sorted(indices))
