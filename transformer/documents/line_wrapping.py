"""Wraps the text of a subtitle into lines of similar width."""

import math
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, groupby

from transformer.documents.inline import InlineItem
from transformer.text.units import merge_text


def get_display_width(text: str) -> int:
    """East Asian wide characters count twice."""
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _is_break_opportunity(previous: str, current: str) -> bool:
    """A line can break at a space, or between wide characters: not before punctuation, nor after a bracket."""
    if current == " ":
        return previous not in " -–—"
    if get_display_width(previous + current) < 4 or "\uac00" <= current <= "\ud7a3":  # Korean has spaces
        return False
    return unicodedata.category(current) == "Lo" and unicodedata.category(previous) != "Ps"


def _wrap_turn(items: Sequence[InlineItem], line_limits: tuple[int, int], width: int) -> list[InlineItem]:
    atoms: list[InlineItem] = [atom for item in items for atom in (item if isinstance(item, str) else [item])]
    characters = [(index, atom) for index, atom in enumerate(atoms) if isinstance(atom, str)]
    text = "".join(character for _, character in characters).rstrip()
    columns = [0, *accumulate(map(get_display_width, text))]
    first_offset = len(text) - len(text.lstrip())
    offsets = [i for i in range(first_offset + 1, len(text)) if _is_break_opportunity(text[i - 1], text[i])]
    line_count = min(max(line_limits[0], math.ceil(columns[-1] / width)), line_limits[1])
    for line_index in range(1, line_count if offsets else 0):
        column = (columns[-1] - 1) * line_index / line_count
        nearest = bisect_left(offsets, column, key=columns.__getitem__)
        offset = min(offsets[max(0, nearest - 1) : nearest + 1], key=lambda offset: abs(columns[offset] - column))
        atoms[characters[offset][0]] = "\n" + text[offset].strip(" ")
    return merge_text(atoms)


def wrap_lines(items: Sequence[InlineItem], line_count: int, width: int) -> list[InlineItem]:
    """Insert line breaks to give `line_count` lines, or two in place of one that would be wider than `width`.

    If `items` has line breaks as codes, only the parts between them that are wider than `width` are wrapped.
    """
    groups = [
        (is_break, list(group))
        for is_break, group in groupby(items, lambda item: not isinstance(item, str) and item.text == "\n")
    ]
    break_count = sum(is_break for is_break, _ in groups)
    limits = (1, line_count - break_count) if break_count else (line_count, max(2, line_count))
    return [item for is_break, group in groups for item in (group if is_break else _wrap_turn(group, limits, width))]
