"""Detects and removes the repetition loops that weak models generate."""

import re

from transformer.text.scripts import UNSPACED

_LETTER = r"[^\W\d_]"
# A word or a phrase, and its immediate repetitions.
_REPEATED_PHRASE = re.compile(rf"\b({_LETTER}{{2,}}+(?:,?[ -]\w++){{0,7}}?)((?:[ ,-]++\1\b)++)")
# Three or more repetitions of a few letters: inside a word, or in a script without spaces.
_REPEATED_LETTERS = re.compile(rf"({_LETTER}{{2,12}}?-?)\1{{2,}}+")
_REPEATED_UNSPACED_PHRASE = re.compile(rf"([{UNSPACED}、，]{{4,30}}?)\1++")
_MIN_LOOP_WORD_LENGTH = 4
# These languages repeat a word to inflect it.
REDUPLICATING_LANGUAGES = {"id", "ms", "tl", "fil", "jv", "su", "mg", "sw", "tr", "hi", "ur", "bn", "vi", "af", "mi"}
_DOUBLED_PRONOUNS = {"nous", "vous", "that", "ihre", "ihnen"}


def _is_doubled_word(match: re.Match[str]) -> bool:
    return match[1].isalpha() and len(match[2]) < 2 * len(match[1])


def _is_grammatical_doubling(match: re.Match[str]) -> bool:
    return _is_doubled_word(match) and (len(match[1]) < _MIN_LOOP_WORD_LENGTH or match[1] in _DOUBLED_PRONOUNS)


def has_repetition(text: str) -> bool:
    """Some repetitions are grammatical, so this is a reason to prefer another hypothesis, not to edit this one."""
    if not all(map(_is_grammatical_doubling, _REPEATED_PHRASE.finditer(text))):
        return True
    return bool(_REPEATED_LETTERS.search(text) or (not text.isascii() and _REPEATED_UNSPACED_PHRASE.search(text)))


def _collapse_phrase(match: re.Match[str]) -> str:
    # A comma can separate two clauses: "Wer Geld haben will, will auch arbeiten."
    is_clause_boundary = _is_doubled_word(match) and match[1].islower() and "," in match[2]
    return match[0] if is_clause_boundary or _is_grammatical_doubling(match) else match[1]


def remove_loops(text: str) -> str:
    """Keeps one occurrence of each repeated phrase, unless the repetition may be grammatical."""
    previous_text = None
    while text != previous_text:  # a loop can contain another
        previous_text = text
        text = _REPEATED_UNSPACED_PHRASE.sub(r"\1", _REPEATED_LETTERS.sub(r"\1", text))
        text = _REPEATED_PHRASE.sub(_collapse_phrase, text)
    return text
