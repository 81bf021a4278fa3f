"""Inline content: the text and inline codes of one paragraph, cue or message, independent of its format."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from transformer.text.spans import Span, SpanRole
from transformer.text.units import TextUnit, UnitTranslation, merge_text

ARGUMENT_ORDER_WARNING = (
    "the translation reordered unnumbered placeholders, which were put back in source order; number or name them"
)
_MAX_CODE_CHARACTERS = 256  # a code's text in a TextUnit is truncated, because it can contain a whole image
# Line terminators, and characters that XML forbids. An adapter keeps those of the source as codes.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\n-\x1f\x85\u2028\u2029\ud800-\udfff\ufffe\uffff]+")


@dataclass(frozen=True, eq=False)
class InlineCode:
    """Markup or a placeholder, which moves with the translation and is never changed by it."""

    role: SpanRole
    text: str  # not empty
    value: Any = None  # what the adapter needs to write the code, if `text` is not enough
    opens: Hashable = None  # identifies the element that this code starts
    closes: Hashable = None  # identifies the element that this code ends
    is_ordered: bool = False  # must keep its order among such codes of the same role, as "%s" must

    @classmethod
    def for_tag(cls, text: str, name: str, is_end_tag: bool, value: Any = None) -> Self:
        """A start or end tag, which pairs with the nearest one of the same `name`."""
        key = ("tag", name)
        return cls(SpanRole.MARKUP, text, value, None if is_end_tag else key, key if is_end_tag else None)


type InlineItem = str | InlineCode


def contains_letters(items: Iterable[InlineItem]) -> bool:
    return any(isinstance(item, str) and any(map(str.isalpha, item)) for item in items)


def replace_delimiters(text: str) -> str:
    """For syntaxes with no escape sequence: replace what would open a tag or a placeholder with a similar character."""
    return re.sub(r"<(?![\s\d=])|<(?=\d++/?>)", "‹", text).replace("{", "(").replace("}", ")")


def split_at_matches(text: str, pattern: re.Pattern[str]) -> Iterator[str | re.Match[str]]:
    """Yield the matches of `pattern`, and the text between them."""
    cursor = 0
    for match in pattern.finditer(text):
        yield from (text[cursor : match.start()], match)
        cursor = match.end()
    yield text[cursor:]


def _find_pairs(codes: Sequence[InlineCode]) -> dict[int, int]:
    """Map the indices of both codes of each properly nested pair to the index of its opening code."""
    pairs: dict[int, int] = {}
    stack: list[int] = []
    open_indices: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, code in enumerate(codes):
        if code.opens is not None:
            stack.append(index)
            open_indices[code.opens].append(index)
        elif open_indices[code.closes]:
            opening_index = open_indices[code.closes][-1]
            pairs[index] = pairs[opening_index] = opening_index
            while stack and stack[-1] >= opening_index:
                open_indices[codes[stack.pop()].opens].pop()
    return pairs


class InlineContent:
    """`target` equals `source` until a translation is set. `location` identifies the content in messages."""

    def __init__(self, items: Iterable[InlineItem], location: str) -> None:
        self.source = self.target = merge_text(items)
        self.codes = [item for item in self.source if isinstance(item, InlineCode)]
        self.location = location
        self.warnings: tuple[str, ...] = ()

    @property
    def is_changed(self) -> bool:
        return self.target != self.source

    def list_unit_texts(self) -> list[str]:
        return [item if isinstance(item, str) else item.text[:_MAX_CODE_CHARACTERS] for item in self.source]

    def build_unit(self) -> TextUnit:
        pairs = _find_pairs(self.codes)
        texts = self.list_unit_texts()
        spans: list[Span] = []
        offset = 0
        for item, text in zip(self.source, texts, strict=True):
            start, offset = offset, offset + len(text)
            if isinstance(item, InlineCode):
                pair = pairs.get(len(spans))
                # A tag whose partner is elsewhere must not move relative to other tags.
                is_unmatched = pair is None and (item.opens, item.closes) != (None, None)
                role = SpanRole.BREAK if is_unmatched else item.role
                spans.append(Span(start, offset, role, pair if role is SpanRole.MARKUP else None))
        return TextUnit("".join(texts), tuple(spans))

    def set_translation(self, translation: UnitTranslation) -> None:
        self.warnings = translation.warnings
        target = merge_text(part if isinstance(part, str) else self.codes[part] for part in translation.parts)
        if target == self.source:
            return
        self.target = [_CONTROL_CHARACTERS.sub(" ", item) if isinstance(item, str) else item for item in target]
        ordered_codes = {
            role: iter([code for code in self.codes if code.is_ordered and code.role is role]) for role in SpanRole
        }
        for index, item in enumerate(target):
            if isinstance(item, InlineCode) and item.is_ordered:
                self.target[index] = code = next(ordered_codes[item.role])
                if code is not item and code.role is SpanRole.WORD:
                    self.warnings = (*translation.warnings, ARGUMENT_ORDER_WARNING)
