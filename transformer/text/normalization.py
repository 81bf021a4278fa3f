"""Unicode and whitespace normalization of model input and output."""

import re
import unicodedata

# Unicode whitespace (line breaks included), control characters, byte-order marks and lone surrogates.
_WHITESPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ufeff\ud800-\udfff]+")
# Soft hyphen, word joiner and zero-width space. After a character in U+0E00 to U+17FF (Thai to Khmer), a zero-width
# space is a word separator, so it is kept.
_LINE_BREAK_HINT = re.compile(r"[\xad\u2060]|(?<![\u0e00-\u17ff])\u200b")
# Terminal escape sequences: CSI (colours, cursor movement), OSC (hyperlinks, titles) and character set selection.
_TERMINAL_ESCAPE = re.compile(r"\x1b(?:\[[0-9:;?]*+[A-Za-z]|\][^\x07\x1b]*+(?:\x07|\x1b\\)|\([0B])")


def normalize_text(text: str) -> str:
    """Return `text` as one line in NFC, with whitespace stripped at the ends and collapsed to single spaces."""
    if not text.isprintable() or "  " in text:  # fast path: most lines skip the regular expressions
        if "\x1b" in text:
            text = _TERMINAL_ESCAPE.sub("", text)
        text = _WHITESPACE_OR_CONTROL.sub(" ", _LINE_BREAK_HINT.sub("", text))
    return unicodedata.normalize("NFC", text.strip())
