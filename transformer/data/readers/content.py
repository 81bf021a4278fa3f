"""Distinguish sentences from the metadata that corpus files store next to them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import islice, pairwise

from transformer.text.languages import identify_language
from transformer.text.normalization import normalize_text

SAMPLE_SIZE = 200  # rows or records from which a file's layout is inferred


class ContentKind(StrEnum):
    TEXT = "text"
    NUMBER = "numbers"
    ROW_NUMBER = "row numbers"
    IDENTIFIER = "identifiers"
    URL = "URLs"
    MARKUP = "markup"
    LANGUAGE_CODE = "language codes"


_MAX_METADATA_LENGTH = 2000  # a longer value is text
_PATTERNS = {
    ContentKind.NUMBER: re.compile(r"[-+]?\d[\d.,]*+(?:[eE][-+]?\d+)?%?"),
    ContentKind.URL: re.compile(r"(?:[a-z]{2,10}://|www\.)\S+", re.IGNORECASE),
    ContentKind.IDENTIFIER: re.compile(
        r"[\w.:#-]*\d"  # doc-17
        r"|[A-Za-z\d-]++(?:[._/]++[A-Za-z\d-]++)++"  # menu.open
        r"|(?=\D*\d)[\da-fA-F-]{16,}"  # a hash or a UUID
        r"|\d[\d./-]{7,9}[ T][\d:.+-]{5,}Z?",  # a timestamp
        re.ASCII,
    ),
    ContentKind.MARKUP: re.compile(r"(?:<[/?!]?[A-Za-z][^<>]*+>\s*+)++|<seg\b[^<>]*+>.*"),
}
_LANGUAGE_CODE = re.compile(r"[A-Za-z]{2,3}(?:[-_][A-Za-z\d]{2,4}){0,2}")
_MAX_DISTINCT_CODES = 10  # more distinct codes suggest a list of short words
_MIN_ROW_NUMBER_COUNT = 3
_MAX_DISPLAYED_COLUMNS = 12


def classify_value(value: str) -> ContentKind:
    value = value.strip()
    if len(value) > _MAX_METADATA_LENGTH:
        return ContentKind.TEXT
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(value)), ContentKind.TEXT)


def classify_column(values: Iterable[str], min_fraction: float = 0.5) -> ContentKind:
    """Return TEXT, unless more than `min_fraction` of the non-empty `values` are metadata."""
    values = [stripped for value in values if (stripped := value.strip())]
    kind_counts = Counter(map(classify_value, values))
    if len(values) - kind_counts.pop(ContentKind.TEXT, 0) > min_fraction * len(values):
        kind = kind_counts.most_common(1)[0][0]
        return ContentKind.ROW_NUMBER if kind == ContentKind.NUMBER and _are_consecutive(values) else kind
    distinct_values = set(values)
    if 0 < len(distinct_values) <= _MAX_DISTINCT_CODES and all(map(is_language_code, distinct_values)):
        return ContentKind.LANGUAGE_CODE
    return ContentKind.TEXT


def is_language_code(value: str) -> bool:
    """Return whether `value` is a code such as 'en', 'EN', 'eng' or 'en_US'. A capitalized word such as 'No' is not."""
    return bool(_LANGUAGE_CODE.fullmatch(value) and not value[:2].istitle() and identify_language(value))


def _are_consecutive(values: list[str]) -> bool:
    numbers = [int(value) for value in values if value.isdecimal() and len(value) < 20]
    return len(numbers) >= _MIN_ROW_NUMBER_COUNT and all(second == first + 1 for first, second in pairwise(numbers))


def abbreviate_text(text: str, max_length: int = 40) -> str:
    """Return `text` as one line without control characters, for a log record or an error message."""
    text = normalize_text(text)
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def get_column(rows: Iterable[Sequence[str]], index: int) -> list[str]:
    return [row[index] if index < len(row) else "" for row in rows]


def describe_columns(rows: Sequence[Sequence[str]]) -> str:
    """Return one line per column, with its 1-based number, its kind and its first values."""
    lines = []
    for index in range(min(max(map(len, rows), default=0), _MAX_DISPLAYED_COLUMNS)):
        values = get_column(rows, index)
        examples = ", ".join(repr(abbreviate_text(value)) for value in islice(values, 3))
        lines.append(f"\n    column {index + 1} ({classify_column(values[1:] or values)}): {examples}")
    return "".join(lines)
