"""Separates a segment into plain text for the model, and the spans that are restored in its translation."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from transformer.text.normalization import normalize_text
from transformer.text.scripts import WORD_CHARACTER, is_word_character
from transformer.text.segmentation import Segment
from transformer.text.spans import FIRST_MARKER, Span, SpanRole

# These match the masked text of a segment, in which \x01 replaces markup.
_TAGGED_WORD = re.compile(rf"(?:{WORD_CHARACTER}|\x01|(?<=\d)[.,](?=\d))++")
_FORMULA_PIECE = r"(?:\d[\d.,]*+|[^\W\d]{1,2}+)"
_FORMULA = re.compile(rf"\x01*+({_FORMULA_PIECE}(?:(?:(?<=\d)\x01++|\x01++(?![a-zß-ÿ])){_FORMULA_PIECE})++)\x01*+")


@dataclass
class Tag:
    """A MARKUP span, or several adjacent ones that enclose no text."""

    line_range: range
    offset: int  # in the plain text
    pair: int | None
    is_closing: bool
    has_space_before: bool
    has_space_after: bool
    # If the source has a word boundary but no whitespace here: the number of tags at that boundary. Otherwise 0.
    joined_count: int = 0


@dataclass(frozen=True)
class PlainSentence:
    text: str  # normalized, without markup, and with a marker character for each WORD span
    protected: list[range] = field(default_factory=list)  # the line's range for each marker, from FIRST_MARKER
    tags: list[Tag] = field(default_factory=list)


def _protect_formulas(segment: Segment) -> list[Span]:
    """Turns a short word that has tags inside it into one WORD span: m<sup>2</sup>, H<sub>2</sub>O."""
    spans_by_start, masked_text = {span.start: span for span in segment.spans}, segment.masked_text
    for word in _TAGGED_WORD.finditer(masked_text):
        if formula := _FORMULA.fullmatch(masked_text, *word.span()):
            tags = [spans_by_start[offset] for offset in range(*word.span()) if offset in spans_by_start]
            inner_pairs = {tag.pair for tag in tags if formula.start(1) < tag.start < formula.end(1)}
            own_tags = [tag for tag in tags if tag.pair in inner_pairs]
            start, end = min(formula.start(1), own_tags[0].start), max(formula.end(1), own_tags[-1].end)
            tags = [tag for tag in tags if start <= tag.start < end]
            counts = Counter(tag.pair for tag in tags)
            if None not in counts and all(count % 2 == 0 for count in counts.values()):
                for tag in tags:
                    del spans_by_start[tag.start]
                spans_by_start[start] = Span(start, end, SpanRole.WORD)
    return [spans_by_start[start] for start in sorted(spans_by_start)]


def _is_word_boundary(tags: list[Tag], line: str, before: str, after: str) -> bool:
    """Whether adjacent `tags`, between the characters `before` and `after`, separate words as a space would."""
    if not is_word_character(after) or before in "([{\"'“„‘«/-":
        return False
    if any(tag.pair is None and line[tag.line_range.start] != "<" for tag in tags):  # &nbsp; or an emoji
        return True
    return is_word_character(before) and not (before.isalpha() and after.islower())


def _merge_empty_elements(tags: list[Tag]) -> list[Tag]:
    """Makes one unpaired tag of each run of unpaired tags and of elements that have no text."""
    merged: list[Tag] = []
    for _, group in groupby(tags, key=lambda tag: tag.offset):
        run = list(group)
        empty_pairs = {tag.pair for tag in run if not tag.is_closing} & {tag.pair for tag in run if tag.is_closing}
        first_index = len(merged)
        for tag in run:
            tag.pair = None if tag.pair in empty_pairs else tag.pair
            if tag.pair is None and len(merged) > first_index and (previous := merged[-1]).pair is None:
                previous.line_range = range(previous.line_range.start, tag.line_range.stop)
                previous.has_space_after = tag.has_space_after
            else:
                merged.append(tag)
        for tag in merged[first_index:]:
            tag.joined_count = tag.joined_count and len(merged) - first_index
    return merged


def separate_markup(
    line: str, segment: Segment, closing_offsets: set[int], preprocess: Callable[[str, bool], str]
) -> PlainSentence:
    """`closing_offsets` are the offsets in `line` at which closing spans start.

    `preprocess(text, starts_sentence)` is applied to the normalized text between spans.
    """
    if not segment.spans:
        return PlainSentence(preprocess(normalize_text(segment.text), True))
    pieces: list[str] = []
    protected: list[range] = []
    tags: list[Tag] = []
    length = cursor = run_start = 0  # tags[run_start:] follow the last piece
    has_pending_space = False

    def append_piece(piece: str) -> None:
        nonlocal length, run_start, has_pending_space
        run = tags[run_start:]
        if pieces and run and not has_pending_space and _is_word_boundary(run, line, pieces[-1][-1], piece[0]):
            has_pending_space = True
            for tag in run:
                tag.joined_count = len(run)
        pieces.append(" " * (has_pending_space and bool(pieces)) + piece)
        length, run_start, has_pending_space = length + len(pieces[-1]), len(tags), False

    for span in [*_protect_formulas(segment), None]:
        text = segment.text[cursor : span.start if span else None]
        has_pending_space |= text[:1].isspace()
        if piece := preprocess(normalize_text(text), not pieces):
            append_piece(piece)
            has_pending_space = text[-1].isspace()
        if span:
            cursor, start, end = span.end, segment.start + span.start, segment.start + span.end
            if span.role is SpanRole.WORD and protected and protected[-1].stop == start:
                protected[-1] = range(protected[-1].start, end)
            elif span.role is SpanRole.WORD:
                append_piece(chr(FIRST_MARKER + len(protected)))
                protected.append(range(start, end))
            else:
                spaces = text[-1:].isspace(), segment.text[cursor : cursor + 1].isspace()
                tags.append(Tag(range(start, end), length, span.pair, start in closing_offsets, *spaces))
    return PlainSentence("".join(pieces), protected, _merge_empty_elements(tags))
