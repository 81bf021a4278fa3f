"""Parses CommonMark with GitHub's extensions, by pyromark, a binding of pulldown-cmark that gives source ranges."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyromark
from pyromark import Options

EMPHASIS_TAGS = {"Emphasis": "em", "Strong": "strong", "Strikethrough": "del"}
_OPTIONS = (
    Options.ENABLE_TABLES
    | Options.ENABLE_FOOTNOTES
    | Options.ENABLE_STRIKETHROUGH
    | Options.ENABLE_TASKLISTS
    | Options.ENABLE_HEADING_ATTRIBUTES
    | Options.ENABLE_DEFINITION_LIST
    | Options.ENABLE_MATH
    | Options.ENABLE_GFM
)


@dataclass(slots=True)
class MarkdownEvent:
    """Both events of an element have the range of the whole element. Offsets count characters."""

    kind: str  # as pulldown-cmark names it: "Paragraph", "Link", "Text", "SoftBreak"
    nesting: int  # 1 at the start of an element, -1 at its end, otherwise 0
    data: Any
    start: int
    end: int


def _split_variant(variant: Any) -> tuple[str, Any]:
    return (variant, None) if isinstance(variant, str) else next(iter(variant.items()))


def parse_events(source: str) -> list[MarkdownEvent]:
    events = []
    for variant, byte_range in pyromark.events_with_range(source, options=_OPTIONS):
        kind, data = _split_variant(variant)
        if nesting := {"Start": 1, "End": -1}.get(kind, 0):
            kind, data = _split_variant(data)
        events.append(MarkdownEvent(kind, nesting, data, byte_range["start"], byte_range["end"]))
    if not source.isascii():
        encoded, offsets = source.encode(), {0: 0}
        byte_offsets = sorted({0, *(event.start for event in events), *(event.end for event in events)})
        for previous, current in pairwise(byte_offsets):
            offsets[current] = offsets[previous] + len(encoded[previous:current].decode(errors="ignore"))
        for event in events:
            event.start, event.end = offsets[event.start], offsets[event.end]
    return events
