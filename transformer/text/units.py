"""The text that a document's parser extracts for translation, and its translation."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from transformer.text.spans import Span


@dataclass(frozen=True)
class TextUnit:
    """Plain, unescaped text, with the spans that its parser knows exactly: sorted, not empty and not overlapping.

    Outside `spans`, URLs, paths, numbers and format specifiers are detected as in a line, but text that looks like a
    tag or an entity is literal.
    """

    text: str
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True)
class UnitTranslation:
    """In `parts`, a str is plain text, and an int is an index into the unit's spans.

    Each index occurs exactly once, and pairs are properly nested, with the opening span before the closing span.
    """

    parts: tuple[str | int, ...]
    warnings: tuple[str, ...] = ()


def merge_text[T](items: Iterable[str | T]) -> list[str | T]:
    """Concatenate adjacent strings, and drop empty ones."""
    merged: list[str | T] = []
    for is_text, group in groupby((item for item in items if item != ""), lambda item: isinstance(item, str)):
        group_items = list(group)
        merged += ["".join(map(str, group_items))] if is_text else group_items
    return merged
