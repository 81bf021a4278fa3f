"""Adapts a sentence to a model's vocabulary, and its translation to the source's case, punctuation and markup."""

import re
from collections.abc import Iterator, Sequence

from transformer.text.spans import FIRST_MARKER, MARKER_PATTERN
from transformer.text.tokenizer import Tokenizer

# Replacements for models whose training corpus lacked these characters.
_ASCII_PUNCTUATION = {"’": "'", "‘": "'", "“": '"', "”": '"', "„": '"', "–": "-", "—": " - ", "…": "..."}
# Not in an ellipsis, nor in an abbreviation such as "z.B.".
_FINAL_PERIOD = re.compile(r"(?<=[^.])(?<!\.\w)(?<!\. \w)( ?)[.。]$")
_UNPUNCTUATED_END = re.compile(rf"(?:[\w:%)]|{MARKER_PATTERN})$")
_CODE_START = re.compile(r"[%{<$&\[`@#].|.*://")
_ADDRESS = re.compile(r".*(?:://|www\.|@)")
_SYNTAX_PATTERNS = {"<": r"<[^<>]*>|<", "&": r"&(?!#?\w+;)", "{": r"[{}]", "*": r"\*"}


def replace_unknown_punctuation(text: str, tokenizer: Tokenizer) -> str:
    if not text.isascii():
        for character, replacement in _ASCII_PUNCTUATION.items():
            if character in text and tokenizer.has_unknown_characters(character):
                text = " ".join(text.replace(character, replacement).split())
    return text


def match_final_punctuation(source: str, translation: str) -> str:
    """Removes the period that a model adds to a heading or a label. A label keeps its colon."""
    if not _UNPUNCTUATED_END.match(source[-1:]) or source.endswith(".)"):
        return translation
    return _FINAL_PERIOD.sub(r"\1:" if source[-1] == ":" else "", translation)


def make_forbidden_pattern(source: str, span_texts: Sequence[str], has_markup: bool) -> str:
    """Matches what a translation of the plain `source` must not add: a copy of a span, or with `has_markup` syntax."""
    texts = [text for text in dict.fromkeys(span_texts) if _CODE_START.match(text) and text not in source]
    patterns = list(map(re.escape, sorted(texts, key=len, reverse=True)))
    if has_markup:
        patterns += [pattern for character, pattern in _SYNTAX_PATTERNS.items() if character not in source]
    return "|".join(patterns)


def restore_markers(text: str, line: str, protected: list[range]) -> Iterator[str | range]:
    """Splits `text` into strings, and the range of `line` that each marker represents."""
    pieces = re.split(f"({MARKER_PATTERN})", text)
    yield pieces[0]
    for marker, following_text in zip(pieces[1::2], pieces[2::2], strict=True):
        yield (line_range := protected[ord(marker) - FIRST_MARKER])
        # Without a space, adjacent letters would become part of a URL or an email address.
        is_adjacent = following_text[:1].isalnum() or following_text[:1] == "-"
        yield " " * bool(is_adjacent and _ADDRESS.match(line, line_range.start, line_range.stop)) + following_text
