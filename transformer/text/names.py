"""Tells names from other capitalized words, by how a model's training corpus treats each word."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from transformer.text.scripts import WORD_CHARACTER

HASH_BASE, HASH_MODULUS = 0x9E3779B97F4A7C15, 2**64
STORED_HASH_SHIFT = 33  # a model stores the top 31 bits of each hash
CAPITALIZED_WORD = re.compile(rf"[A-ZÀ-ÞČŁŚŠŽ](?<!{WORD_CHARACTER}.)[A-Za-zÀ-ɏ]{{2,}}+(?!{WORD_CHARACTER})")
_MIN_SIMILARITY = 0.6


def hash_word(word: str) -> int:
    """A polynomial hash, so that the hash of a word follows from those of its subwords."""
    result = 0
    for character in reversed(word):
        result = (result + ord(character)) * HASH_BASE % HASH_MODULUS
    return result


def correct_name(name: str, source: str, translation: str) -> str | None:
    """Replaces a misspelled copy of `name` in `translation`. None if no new capitalized word there resembles it."""
    source_words = set(CAPITALIZED_WORD.findall(source))
    matches = {match[0]: match for match in CAPITALIZED_WORD.finditer(translation) if match[0] not in source_words}
    for word in get_close_matches(name, matches, n=1, cutoff=_MIN_SIMILARITY):
        return translation[: matches[word].start()] + name + translation[matches[word].end() :]
    return None


class NameDetector:
    def __init__(self, translated_word_hashes: Iterable[int]) -> None:
        """The stored hashes of the capitalized source words that the corpus translates instead of copying them."""
        self._hashes = frozenset(translated_word_hashes)

    def is_name(self, word: str) -> bool:
        """`word` is capitalized, and does not start a sentence."""
        return all(hash_word(form) >> STORED_HASH_SHIFT not in self._hashes for form in {word, word.capitalize()})
