"""Character classes and word boundaries that depend on the writing system."""

import re

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han: scripts without spaces between words.
UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
# `\w` excludes combining marks. These ranges hold those of the Latin, Hebrew, Arabic and Indic scripts.
_MARKS = r"\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
# A letter, digit or combining mark of a script that separates words with spaces.
WORD_CHARACTER = rf"(?:[^\W_{UNSPACED}]|[{_MARKS}])"
# A word, or any other single character except whitespace. Glossary lookup and word alignment work on these.
WORD_OR_SYMBOL = re.compile(rf"{WORD_CHARACTER}++|\S")
_WORD_CHARACTER = re.compile(WORD_CHARACTER)


def is_word_character(text: str) -> bool:
    """Return whether `text` starts with a WORD_CHARACTER."""
    return _WORD_CHARACTER.match(text) is not None
