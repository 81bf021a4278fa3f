"""Sentence segmentation: split a line into segments to translate and text to copy verbatim."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Self

import sentencex

from transformer.errors import UserError
from transformer.text.languages import get_base_code, get_sentence_separator
from transformer.text.normalization import normalize_text
from transformer.text.sentence_starts import find_capitalized_bigrams
from transformer.text.spans import Span, SpanRole, overwrite_spans
from transformer.text.tokenizer import Tokenizer
from transformer.text.truecasing import is_all_caps, truecase_text

# In a masked line, these replace each character of a MARK span and of a WORD span. See `_mask_line`.
_MARK_MASK, _WORD_MASK = "\x01", "\x02"
_MASK_BY_ROLE = {SpanRole.MARKUP: _MARK_MASK, SpanRole.WORD: _WORD_MASK, SpanRole.BREAK: "\t"}
_NUMBERING = r"(?:\d{1,3}|[a-z]|[ivx]{2,4})"
_LIST_MARKER = re.compile(
    rf"[\s\x01]*(?:(?:[-–—+*•‣·>]|#+|\[[ xX]\]|\(?{_NUMBERING}\)|(?:{_NUMBERING}\.|\d+(?:\.\d+)+\.?)(?=[ \x01]+[A-Z]))"
    r"[\s\x01]+)*"
)
_QUOTES = '"“”„«»'
_BRACKETS = {"(": ")", "[": "]", "「": "」", "『": "』", "（": "）"}
_PAIRED_PUNCTUATION = _QUOTES + "".join([*_BRACKETS, *_BRACKETS.values()])
# Applied to the input of sentencex, which never splits inside quotes or brackets, even if they contain many sentences.
_SPLITTER_SUBSTITUTIONS = str.maketrans(
    {_MARK_MASK: " ", _WORD_MASK: "X", "…": "."} | dict.fromkeys(_PAIRED_PUNCTUATION, " ")
)
_SINGLE_QUOTE_OR_SPACE = re.compile(r"(?<!\w)['‘’]|['‘’](?!\w)|\s")
_LANGUAGE_TAG = re.compile(r"(>>\S{1,30}<<) ?")
# From the first to the last character that is neither whitespace nor part of a MARK span.
_TRIMMED_TEXT = re.compile(r"[^\s\x01](?:.*[^\s\x01])?", re.DOTALL)
_SPAN_BOUNDARY = re.compile(r"(?<=[\x01\x02])[^\x01\x02]|(?<![\x01\x02])[\x01\x02]")
# Split points for an overlong sentence, in priority order: sentence or clause punctuation, comma or dash, whitespace,
# any unprotected character.
_SPLIT_PATTERNS = [
    re.compile(pattern) for pattern in (r"[.!?;:]\s|[。！？；]", r",\s|[、，]|\s[-–—]\s", r"\s", r"[^\x01\x02]")
]
_ADJACENT_MARKUP = re.compile(r"[\x01 ]{1,4096}+")
_ROMAN_NUMERAL_OR_LETTER = re.compile(r"\W*(?:[IVX]{2,6}|[A-Z])\W*")
_MAX_WORD_LENGTH = 40
_MAX_CHARACTERS_PER_TOKEN = 16  # SentencePiece's default max_sentencepiece_length
# sentencex takes quadratic time, for example on text without spaces, so it receives at most this many characters.
_SPLITTER_WINDOW_LENGTH = 8192
_SPLITTER_CONTEXT_LENGTH = 1024  # a boundary is discarded if the window truncates this much context on either side


@dataclass(frozen=True)
class Segment:
    """A sentence, or a chunk of an overlong one. The offsets in `spans` are relative to `text`."""

    text: str
    spans: list[Span]
    start: int  # the offset of `text` in its line

    @classmethod
    def from_range(cls, line: str, spans: Sequence[Span], start: int, end: int) -> Self:
        """`spans` are those of the whole line."""
        first, last = (bisect_left(spans, offset, key=attrgetter("start")) for offset in (start, end))
        return cls(line[start:end], [span.shift_offsets(-start) for span in spans[first:last]], start)

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def masked_text(self) -> str:
        return _mask_line(self.text, self.spans) if self.spans else self.text


class Segmenter:
    def __init__(self, tokenizer: Tokenizer, source_lang: str, target_lang: str, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.source_code = get_base_code(source_lang)
        self.sentence_separator = get_sentence_separator(target_lang)
        self.max_tokens = max_tokens

    def split_language_tag(self, line: str) -> tuple[str, str]:
        """Return the target language tag that `line` starts with, or "", and the rest of the line."""
        supported_tags = self.tokenizer.language_tags
        if not (supported_tags and (match := _LANGUAGE_TAG.match(line))):
            return "", line
        if match[1] not in supported_tags:
            tag_list = " ".join(sorted(supported_tags))
            raise UserError(
                f"The model does not support the language tag {match[1]}. It has {tag_list}; use one of these."
            )
        return match[1], line[match.end() :]

    def split_line(self, line: str, spans: Sequence[Span]) -> list[str | range | Segment]:
        """Return the parts of `line` in order: ranges to copy, sentence separators, and segments to translate."""
        masked_line = _mask_line(line, spans)
        partners = find_partners(spans)
        parts: list[str | range | Segment] = []
        cursor = 0
        for start, end in self._find_segment_ranges(masked_line):
            if partners:
                start, end = _include_partner_tags(masked_line, spans, partners, start, end)
            is_blank = not (line[cursor:start] + masked_line[cursor:start]).strip(" \u3000")
            parts.append(self.sentence_separator if parts and is_blank else range(cursor, start))
            parts.append(Segment.from_range(line, spans, start, end))
            cursor = end
        return [*parts, range(cursor, len(line))]

    def _find_segment_ranges(self, masked_line: str) -> Iterator[tuple[int, int]]:
        """Yield the (start, end) character offsets of each segment, excluding list markers."""
        cell_start = 0
        for cell in masked_line.split("\t"):  # tabs delimit columns, and a segment must not cross one
            if cell and (list_marker := _LIST_MARKER.match(cell)):
                for start, end in pairwise(self._find_sentence_boundaries(cell, list_marker.end())):
                    yield from self._split_to_max_tokens(masked_line, cell_start + start, cell_start + end)
            cell_start += len(cell) + 1

    def _find_sentence_boundaries(self, cell: str, start: int) -> list[int]:
        """Return the sorted offsets of the sentence boundaries in `cell`, including `start` and `len(cell)`."""
        splitter_input = _SINGLE_QUOTE_OR_SPACE.sub(" ", cell[start:].translate(_SPLITTER_SUBSTITUTIONS))
        boundaries = {start, len(cell)}
        boundaries |= {
            offset
            for offset, bigram in find_capitalized_bigrams(cell)
            if offset > start
            and bigram in self.tokenizer.sentence_starts
            and not _is_inside_title(cell, offset, bigram)
        }
        for sentence_start in _find_sentence_starts(self.source_code, splitter_input):
            gap_start = word_start = start + sentence_start
            while gap_start > start and splitter_input[gap_start - start - 1] == " ":
                gap_start -= 1
            gap = cell[gap_start:word_start]  # closing punctuation, whitespace, then opening punctuation
            # A lowercase word after a quote, a bracket or an ellipsis continues the sentence, as in: "Go!" he said.
            is_lowercase = cell[word_start : word_start + 1].islower()
            is_continuation = is_lowercase and (gap.strip(" \x01") or cell[gap_start - 1] == "…")
            is_inside_span = cell[word_start - 1 : word_start + 1] == _WORD_MASK * 2
            if not is_continuation and not is_inside_span:
                closing_punctuation = gap[: gap.rfind(" ") + 1] or gap.rstrip("“" + "".join(_BRACKETS))
                boundaries.add(gap_start + len(closing_punctuation))
        return sorted(boundaries)

    def _split_to_max_tokens(self, masked_line: str, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Trim a sentence and bisect it recursively until each (start, end) range is within `max_tokens`.

        `max_tokens` reflects the source lengths seen in training. A range without words is skipped.
        """
        trimmed = _TRIMMED_TEXT.search(masked_line, start, end)
        if not trimmed or not any(map(str.isalpha, trimmed[0])) or _ROMAN_NUMERAL_OR_LETTER.fullmatch(trimmed[0]):
            return
        start, end = _trim_paired_punctuation(masked_line, *trimmed.span())
        if self._is_within_max_tokens(masked_line[start:end]):
            yield start, end
            return
        middle, radius = (start + end) // 2, (end - start) // 4
        candidates: list[int] = []
        for pattern in _SPLIT_PATTERNS:
            candidates = [match.end() for match in pattern.finditer(masked_line, middle - radius, middle + radius)]
            if candidates:
                break
        else:  # the search window contains only protected text, so split at a span boundary
            candidates = [match.start() for match in _SPAN_BOUNDARY.finditer(masked_line, start + 1, end)] or [middle]
        split_offset = min(candidates, key=lambda offset: abs(offset - middle))
        yield from self._split_to_max_tokens(masked_line, start, split_offset)
        yield from self._split_to_max_tokens(masked_line, split_offset, end)

    def _is_within_max_tokens(self, masked_text: str) -> bool:
        text = re.sub(r"\x01+|\x02+", "X", masked_text)
        if len(text) < 3 or len(text.encode()) < self.max_tokens:  # every token covers at least one byte
            return True
        if len(text) > self.max_tokens * _MAX_CHARACTERS_PER_TOKEN:
            return False
        text = normalize_text(text)
        text = truecase_text(text, True, self.tokenizer) if is_all_caps(text) else text
        return len(self.tokenizer.encode(text)) <= self.max_tokens


def _is_inside_title(text: str, offset: int, bigram: str) -> bool:
    """Return whether a word next to the first word of `bigram`, or after the bigram, is capitalized too."""
    previous_words = text[max(0, offset - _MAX_WORD_LENGTH) : offset].split()[-1:]
    following_words = text[offset : offset + len(bigram) + 2].split()[1:]
    return any(word[0].isupper() for word in previous_words + following_words)


def find_partners(spans: Sequence[Span]) -> dict[int, Span]:
    """Return the other span of the pair, by the start offset of each paired span."""
    opening_spans: dict[int, Span] = {}
    partners = {}
    for span in spans:
        if span.pair in opening_spans:
            partners[span.start] = opening = opening_spans.pop(span.pair)
            partners[opening.start] = span
        elif span.pair is not None:
            opening_spans[span.pair] = span
    return partners


def _include_partner_tags(
    masked_line: str, spans: Sequence[Span], partners: dict[int, Span], start: int, end: int
) -> tuple[int, int]:
    """Extend (start, end) over the adjacent tags whose partner is inside it, so that their element can move."""
    first, last = (bisect_left(spans, offset, key=attrgetter("start")) for offset in (start, end))
    outer = [partners[span.start] for span in spans[first:last] if span.start in partners]
    for partner in sorted(outer, key=lambda span: abs(span.start - start)):
        if partner.start < start and _ADJACENT_MARKUP.fullmatch(masked_line, partner.start, start):
            start = partner.start
        elif partner.end > end and _ADJACENT_MARKUP.fullmatch(masked_line, end, partner.end):
            end = partner.end
    return start, end


def _find_sentence_starts(language_code: str, text: str) -> list[int]:
    """Return the start offset of each sentence but the first, by running sentencex on overlapping windows of `text`."""
    offsets: list[int] = []
    window_start = accepted_end = 0  # `offsets` is complete up to and including `accepted_end`
    while True:
        window_end = window_start + _SPLITTER_WINDOW_LENGTH
        sentences = sentencex.get_sentence_boundaries(language_code, text[window_start:window_end])
        limit = window_end if window_end >= len(text) else window_end - _SPLITTER_CONTEXT_LENGTH
        for sentence in sentences[1:]:
            if accepted_end < (offset := window_start + sentence["start_index"]) <= limit:
                offsets.append(offset)
        if limit >= len(text):
            return offsets
        # Start the next window at a sentence start if one is near, because sentencex pairs quotes from left to right.
        accepted_end = limit
        has_recent_start = offsets and offsets[-1] > window_start + _SPLITTER_WINDOW_LENGTH // 2
        window_start = offsets[-1] if has_recent_start else limit - _SPLITTER_CONTEXT_LENGTH


def _trim_paired_punctuation(masked_line: str, start: int, end: int) -> tuple[int, int]:
    """Narrow (start, end) to exclude brackets around the whole sentence, and an unmatched outer quote or bracket."""
    text = masked_line[start:end]
    has_unmatched_quote = sum(map(text.count, _QUOTES)) % 2 == 1
    trim_first = text[0] in _BRACKETS and _BRACKETS[text[0]] not in text[1:-1]
    trim_last = any(text[-1] == right and left not in text[1:] for left, right in _BRACKETS.items())
    trim_first |= has_unmatched_quote and text[0] in _QUOTES
    trim_last |= has_unmatched_quote and text[-1] in _QUOTES and text[0] not in _QUOTES and not text[-2].isdigit()
    trimmed = _TRIMMED_TEXT.search(masked_line, start + trim_first, end - trim_last)
    return trimmed.span() if trimmed else (start, end)


def _mask_line(line: str, spans: Sequence[Span]) -> str:
    """Overwrite each protected span with mask characters, so that no split falls inside it. Offsets are preserved."""
    line = re.sub(r"[\x00-\x08\x0e-\x1b\x7f-\x9f\u200b\ufeff\ud800-\udfff]", " ", line)
    return overwrite_spans(line, spans, _MASK_BY_ROLE)
