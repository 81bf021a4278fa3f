"""Finds a glossary's terms in a sentence, and recognizes their translations, inflected or not."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from transformer.text.languages import get_base_code
from transformer.text.normalization import normalize_text
from transformer.text.scripts import WORD_OR_SYMBOL

_SENTENCE_OPENERS = {*'"“„«:'}
_MIN_INFLECTED_LENGTH, _MAX_SUFFIX_LENGTH = 4, 2
# In other languages, an ending can also replace the final vowel: книга, книгу.
_SUFFIXING_LANGUAGES = {"en", "de", "nl", "af", "sv", "da", "no", "nb", "nn", "fr", "es", "pt", "ca"}
_SUFFIXES = {"de": {"", "e", "em", "en", "er", "es", "n", "ns", "s"}, "en": {"", "d", "ed", "es", "s"}}
_VOWELS = "aeiouyáéíóúýąęăаеёиоуыэюяйьіїєαεηιουωάέήίόύώ"

type TermKey = tuple[str, ...]


class TermMatch(NamedTuple):
    start: int
    end: int
    target: str
    is_untranslated: bool  # the glossary's sides are equal


def _make_key(text: str) -> TermKey:
    return tuple(WORD_OR_SYMBOL.findall(text.replace("’", "'")))


class Glossary:
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Pairs with an empty side are ignored. The first pair for a source term is used."""
        self._targets: dict[TermKey, str] = {}
        self._max_lengths: dict[str, int] = {}  # of the keys, by their first word in lowercase
        self.conflict_count = 0  # pairs that were ignored, because their source term has another target
        for source, target in pairs:
            key, target = _make_key(normalize_text(source)), normalize_text(target)
            if key and target:
                self.conflict_count += self._targets.setdefault(key, target) != target
                first_word = key[0].lower()
                self._max_lengths[first_word] = max(len(key), self._max_lengths.get(first_word, 0))

    def __len__(self) -> int:
        return len(self._targets)

    @cached_property
    def _keys_by_lowercase(self) -> dict[TermKey, TermKey]:
        return {tuple(map(str.lower, key)): key for key in reversed(self._targets)}

    def _look_up_key(self, words: TermKey, starts_sentence: bool, ignore_case: bool) -> TermKey | None:
        if ignore_case:
            return self._keys_by_lowercase.get(tuple(map(str.lower, words)))
        if words not in self._targets and starts_sentence:
            words = (words[0][0].swapcase() + words[0][1:], *words[1:])
        return words if words in self._targets else None

    def find_terms(self, sentence: str, ignore_case: bool = False) -> Iterator[TermMatch]:
        """Whole-word matches in order. Where two overlap, the longer one is used."""
        words = _make_key(sentence)
        first_index = next((index for index, word in enumerate(words) if word[0].isalnum()), 0)
        found = []
        for index, word in enumerate(words):
            for length in range(min(self._max_lengths.get(word.lower(), 0), len(words) - index), 0, -1):
                starts_sentence = index <= first_index or words[index - 1] in _SENTENCE_OPENERS
                if key := self._look_up_key(words[index : index + length], starts_sentence, ignore_case):
                    found.append((index, key))
        if not found:
            return
        is_taken, selected = bytearray(len(words)), []
        for index, key in sorted(found, key=lambda match: -len("".join(match[1]))):
            if not any(is_taken[index : index + len(key)]):
                is_taken[index : index + len(key)] = b"\1" * len(key)
                selected.append((index, key))
        offsets = [match.span() for match in WORD_OR_SYMBOL.finditer(sentence)]
        for index, key in sorted(selected):
            target = self._targets[key]
            yield TermMatch(offsets[index][0], offsets[index + len(key) - 1][1], target, _make_key(target) == key)


@lru_cache(maxsize=4096)
def _split_stems(term: str, language: str) -> list[str]:
    can_replace_vowel = get_base_code(language) not in _SUFFIXING_LANGUAGES
    return [
        word[:-1] if can_replace_vowel and len(word) > _MIN_INFLECTED_LENGTH and word[-1] in _VOWELS else word
        for word in _make_key(term)
    ]


def count_term(term: str, text: str, language: str | None) -> int:
    """Counts `term` in `text` as whole words. With a `language`, it may be capitalized, and have inflected endings."""
    words, expected_words = _make_key(text), _make_key(term)
    stems = _split_stems(term, language) if language else expected_words

    def is_form(word: str, expected: str, stem: str) -> bool:
        if word == expected or not language:
            return word == expected
        word = word[0].lower() + word[1:] if stem[0].islower() else word
        suffix_length = _MAX_SUFFIX_LENGTH if len(expected) >= _MIN_INFLECTED_LENGTH and word.isalpha() else 0
        if not word.startswith(stem) or len(word) > len(expected) + suffix_length:
            return False
        suffix = word[len(stem) :]
        is_repetition = len(suffix) > 1 and stem.endswith(suffix)
        return not is_repetition and suffix in _SUFFIXES.get(get_base_code(language), [suffix])

    return sum(
        all(map(is_form, words[index : index + len(stems)], expected_words, stems))
        for index in range(len(words) - len(stems) + 1)
        if words[index][0].lower() == stems[0][0].lower()
    )
