"""Finds all protected spans of a line, or of a document's text unit."""

import html
import re
import unicodedata
from collections.abc import Sequence

from transformer.text.icu import find_icu_spans
from transformer.text.spans import Span, SpanRole, find_spans, overwrite_spans
from transformer.text.units import TextUnit

_ENTITY = re.compile(r"&#?\w++;")
_ENTITY_SEQUENCE = re.compile(rf"\(?(?:{_ENTITY.pattern})++(?:\)|%*|\.[a-z]+)")  # as `find_spans` delimits it
_MASK_BY_ROLE = dict.fromkeys(SpanRole, "\x01")
_TEXT_PUNCTUATION = "'\"‘’‚“”„«»–—…¿¡\xad"


def _decode_entity(match: re.Match[str]) -> str:
    """Entities of letters and of sentence punctuation are text. Others, such as &lt; and &copy;, stay protected."""
    text = html.unescape(match[0])
    return text if len(text) == 1 and (unicodedata.category(text)[0] in "LM" or text in _TEXT_PUNCTUATION) else match[0]


def _decode_entities(line: str) -> str:
    """Decodes the entities that are outside URLs, code and tags."""
    pieces, cursor = [], 0
    for span in find_spans(line):
        if _ENTITY_SEQUENCE.fullmatch(text := line[span.start : span.end]):
            pieces += [line[cursor : span.start], _ENTITY.sub(_decode_entity, text)]
            cursor = span.end
    return "".join(pieces) + line[cursor:]


def _find_all_spans(text: str, known_spans: Sequence[Span], has_markup: bool) -> tuple[Span, ...]:
    """`known_spans`, the ICU syntax outside them, and the spans that are detected between both."""
    masked_text = overwrite_spans(text, known_spans, _MASK_BY_ROLE)
    icu_spans = [span for span in find_icu_spans(masked_text) if "\x01" not in masked_text[span.start : span.end]]
    spans, cursor = [], 0
    for span in sorted([*known_spans, *icu_spans], key=lambda span: span.start):
        spans += [*(found.shift_offsets(cursor) for found in find_spans(text[cursor : span.start], has_markup)), span]
        cursor = span.end
    return *spans, *(found.shift_offsets(cursor) for found in find_spans(text[cursor:], has_markup))


def parse_line(line: str) -> TextUnit:
    """The line with its text entities decoded, and all of its spans."""
    text = _decode_entities(line) if "&" in line else line
    return TextUnit(text, _find_all_spans(text, (), has_markup=True))


def parse_unit(unit: TextUnit) -> TextUnit:
    """Adds the spans that are detected between those of the document's parser."""
    return TextUnit(unit.text, _find_all_spans(unit.text, unit.spans, has_markup=False))
