"""Finds the inline codes in a software message: tags, placeholders and control characters."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from transformer.documents.inline import InlineCode, InlineItem, split_at_matches
from transformer.text.spans import Span, SpanRole, find_spans

_PRINTF_WIDTH = r"(?:\d++|\*(?:\d++\$)?)?"
_PRINTF_TAIL = rf"[-+#0']{{0,5}}{_PRINTF_WIDTH}(?:\.{_PRINTF_WIDTH})?(?:hh?|ll?|[Lzjtq])?(?:[A-Za-z@]|<PRI\w++>)"
PRINTF_SPECIFIER = re.compile(rf"%%|%#@\w++@|%(?:\d++\$|\([^()%]*+\))?{_PRINTF_TAIL}")
_UNNUMBERED_PLACEHOLDER = re.compile(rf"%%|(%(?!#@) ?{_PRINTF_TAIL}|\{{(?:[:!][^{{}}]*+)?\}})")
# A field in apostrophes is a quoted literal in ICU, and a quoted value in other syntaxes. Both are copied whole.
_QUOTED_SYNTAX = r"(?<!')'++(?:\{[^{}']*+\}|</?\w++/?>|[{}<#]++)'++"
# A program breaks if a placeholder changes, so this is more inclusive than the detection in prose.
_PLACEHOLDER = (
    rf"{PRINTF_SPECIFIER.pattern}|{_QUOTED_SYNTAX}|[@#$%]?(?:\{{\{{[^{{}}]*+\}}\}}|\{{[^{{}}]*+\}})"
    r"|\$t\([^()]*+\)|@(?:\.\w++)?:[\w.]*\w|&#?\w++;|(?P<break>[{}]|<(?=[A-Za-z/!?]))"
)
_SYNTAX_CHARACTER = re.compile(r"[<{%$&`]")
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\n-\x1a\x1c-\x1f\x85\u2028\u2029\ud800-\udfff\ufffe\uffff]+|\x1b(?!\\[)")
_CODE_MASK = "\x1c"  # stands for a known code. It is whitespace, so it ends a URL


def _find_syntax_spans(text: str, is_printf: bool, is_branch: bool) -> list[Span]:
    """Where spans overlap, they are merged, with the role of the one that starts first."""
    spans = [
        span
        for span in find_spans(text)
        if span.role is not SpanRole.WORD or _SYNTAX_CHARACTER.search(text, span.start, span.end)
    ]
    pattern = _PLACEHOLDER + f"|% {_PRINTF_TAIL}" * is_printf + "|#" * is_branch
    for match in re.finditer(pattern, text):
        spans.append(Span(*match.span(), SpanRole.BREAK if match["break"] else SpanRole.WORD))
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].end:
            merged[-1] = replace(merged[-1], end=max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def _count_unnumbered_placeholders(text: str) -> int:
    return sum(map(bool, _UNNUMBERED_PLACEHOLDER.findall(text)))


class MaskedMessage:
    """The text of a message, with one character in place of each code that is already known."""

    def __init__(self, items: Sequence[InlineItem]) -> None:
        texts: list[str] = []
        self._codes: dict[int, InlineCode] = {}  # by offset
        offset = 0
        for item in items:
            for part in split_at_matches(item, _CONTROL_CHARACTERS) if isinstance(item, str) else [item]:
                if not isinstance(part, str):
                    self._codes[offset] = part if isinstance(part, InlineCode) else InlineCode(SpanRole.BREAK, part[0])
                texts.append(part if isinstance(part, str) else _CODE_MASK)
                offset += len(texts[-1])
        self.text = "".join(texts)

    def restore_items(self, start: int, end: int) -> Iterator[InlineItem]:
        for text in self.text[start:end].split(_CODE_MASK):
            if text:
                yield text
            if (start := start + len(text) + 1) <= end:
                yield self._codes[start - 1]

    def restore_syntax(self, start: int, end: int) -> Iterator[InlineCode]:
        """Like `restore_items`, with the text as codes that cannot move."""
        for item in self.restore_items(start, end):
            yield InlineCode(SpanRole.BREAK, item) if isinstance(item, str) else item

    def find_codes(self, is_printf: bool, is_branch: bool) -> Iterator[InlineItem]:
        """Yield the items of the message, with its syntax as codes. In an ICU branch, that includes "#"."""
        is_order_significant = _count_unnumbered_placeholders(self.text) > 1
        cursor, open_pairs = 0, set()
        for span in _find_syntax_spans(self.text, is_printf, is_branch):
            yield from self.restore_items(cursor, span.start)
            text, cursor = self.text[span.start : span.end], span.end
            is_ordered = is_order_significant and _count_unnumbered_placeholders(text) > 0
            # No other unnumbered placeholder may cross the one in <a href="%s">.
            if _CODE_MASK in text or (is_ordered and span.role is not SpanRole.WORD):
                yield from self.restore_syntax(span.start, span.end)
            elif span.pair is None:
                yield InlineCode(span.role, text, is_ordered=is_ordered)
            else:
                yield InlineCode.for_tag(text, str(span.pair), is_end_tag=span.pair in open_pairs)
            open_pairs.add(span.pair)
        yield from self.restore_items(cursor, len(self.text))
