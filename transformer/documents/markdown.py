"""Markdown: each paragraph, heading and table cell is translated as one unit, and written on one line."""

import re
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from itertools import groupby

from transformer.documents.html import BOUNDARY, HtmlExtractor
from transformer.documents.html_tree import BLOCK_TAGS
from transformer.documents.inline import InlineCode, InlineItem
from transformer.documents.languages import DocumentLanguages
from transformer.documents.markdown_events import EMPHASIS_TAGS, MarkdownEvent, parse_events
from transformer.documents.markdown_writer import VERBATIM_TEXT, MarkdownCode, render_markdown
from transformer.documents.text_document import LocatedItem, TextDocument
from transformer.text.spans import SpanRole

# pulldown-cmark would also take two thematic breaks in the middle of a document for front matter.
_FRONT_MATTER = re.compile(r"(---|\+\+\+) *\n.*?^(?:\1|\.\.\.) *$", re.DOTALL | re.MULTILINE)
# A line of a site generator's own syntax, which CommonMark reads as a part of the adjacent paragraph.
_DIRECTIVE = re.compile(r"^[ \t>]*+(?::::|!!! |\?\?\?\+? |=== \"|\{%.*%\} *$|\{\{[<%].*\}\} *$|\[TOC\]$).*", re.M)
_HTML_TAG = re.compile(r"<(/?)([A-Za-z][\w:-]*)")
_LEAF_ROLES = {
    "Code": SpanRole.WORD,
    "InlineMath": SpanRole.WORD,
    "DisplayMath": SpanRole.WORD,
    "FootnoteReference": SpanRole.MARKUP,
    "HardBreak": SpanRole.BREAK,
}
_INLINE_KINDS = {"Text", "SoftBreak", "InlineHtml", "Link", "Image", *EMPHASIS_TAGS, *_LEAF_ROLES}


def _find_range(ranges: list[tuple[int, int]], offset: int) -> tuple[int, int] | None:
    """Return the range that contains `offset`. `ranges` is sorted, and its ranges do not overlap."""
    index = bisect_right(ranges, offset, key=lambda bounds: bounds[0])
    return ranges[index - 1] if index and offset < ranges[index - 1][1] else None


class MarkdownDocument(TextDocument):
    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        body_start = front_matter.end() if (front_matter := _FRONT_MATTER.match(self.source)) else 0
        events = parse_events("\n" * body_start + self.source[body_start:])
        depth = 0
        for event in events:
            depth += event.nesting
            self.check_depth(depth, event.start)
        self._directives = [(match.start(), match.end() + 1) for match in _DIRECTIVE.finditer(self.source)]
        self._protected_blocks = self._extract_html(events, "Html", 0, len(self.source))
        previous_kind = ""
        for is_inline, group in groupby(events, lambda event: event.kind in _INLINE_KINDS):
            block = list(group)
            if is_inline and previous_kind != "CodeBlock" and not _find_range(self._protected_blocks, block[0].start):
                self._extract_block(block)
            previous_kind = block[-1].kind if block[-1].nesting > 0 else ""

    def _extract_html(self, events: list[MarkdownEvent], kind: str, start: int, end: int) -> list[tuple[int, int]]:
        """Register the text of the HTML events, and return the ranges of the elements that are not translated."""
        parts, cursor, is_block_start = [], start, True
        for event in events:
            if event.kind == "HtmlBlock":
                is_block_start = True
            elif event.kind == kind:
                text = self.source[event.start : event.end]
                parts.append((BOUNDARY if is_block_start else " ") * (event.start - cursor))
                if is_block_start and text.rstrip().endswith(">") and text.endswith("\n"):
                    text = text[:-1] + BOUNDARY  # some tags start a block only if they are alone on their line
                parts.append(text)
                cursor, is_block_start = event.end, kind == "InlineHtml"
        if not parts:
            return []
        extractor = HtmlExtractor(self, "".join(parts) + BOUNDARY * (end - cursor), start)
        extractor.escaped_characters = re.compile("[&<|\xa0]")
        extractor.extract_text()
        return extractor.protected_ranges

    def _extract_block(self, events: list[MarkdownEvent]) -> None:
        protected_ranges = self._extract_html(events, "InlineHtml", events[0].start, events[-1].end)
        run: list[LocatedItem] = []
        iterator = iter(events)
        for event in iterator:
            is_directive = _find_range(self._directives, event.start) or (
                event.kind == "SoftBreak" and _find_range(self._directives, event.end)
            )
            items = self._parse_inline(event, iterator, protected_ranges)
            if is_directive and not event.nesting:
                self._add_run(run)
                run = []
            else:
                run += items
        self._add_run(run)

    def _parse_inline(
        self, event: MarkdownEvent, events: Iterator[MarkdownEvent], protected_ranges: list[tuple[int, int]]
    ) -> list[LocatedItem]:
        """Parse `event`. If it starts an element, consume `events` up to the end of that element."""
        kind, start, end = event.kind, event.start, event.end
        if event.nesting:
            children: list[LocatedItem] = []
            while (child := next(events)).nesting >= 0:
                children += self._parse_inline(child, events, protected_ranges)
            if not _find_range(protected_ranges, start):
                return (self._parse_emphasis if kind in EMPHASIS_TAGS else self._parse_link)(event, children)
        if _find_range(protected_ranges, start):
            return [self._make_code(SpanRole.WORD, "Protected", start, end)]
        if kind == "Text":
            return [LocatedItem(event.data, start - self._is_escaped(start), end)]
        if kind == "SoftBreak":
            return [LocatedItem(" ", start, end)]
        if kind != "InlineHtml":
            return [self._make_code(_LEAF_ROLES[kind], kind, start, end)]
        tag = _HTML_TAG.match(event.data)
        name = tag[2].lower() if tag else ""
        if not tag or name == "br" or name in BLOCK_TAGS:
            return [self._make_code(SpanRole.BREAK, kind, start, end)]
        if name in ("img", "wbr") or event.data.endswith("/>"):
            return [self._make_code(SpanRole.MARKUP, kind, start, end)]
        code = InlineCode.for_tag(event.data, name, bool(tag[1]), MarkdownCode(kind, start, end))
        return [LocatedItem(code, start, end)]

    def _is_escaped(self, offset: int) -> bool:
        """The range of a Text event excludes the backslash before its first character."""
        return self.source[offset - 1 : offset] == "\\"

    def _parse_emphasis(self, event: MarkdownEvent, children: list[LocatedItem]) -> list[LocatedItem]:
        kind, start, end = event.kind, event.start, event.end
        length = 2 if kind == "Strong" or self.source.startswith("~~", start) else 1
        opening = self._make_code(SpanRole.MARKUP, kind, start, start + length, opens=start)
        return [opening, *children, self._make_code(SpanRole.MARKUP, kind, end - length, end, closes=start)]

    def _parse_link(self, event: MarkdownEvent, children: list[LocatedItem]) -> list[LocatedItem]:
        """An image is one code, and its description is translated separately."""
        kind, start, end, link_type = event.kind, event.start, event.end, event.data["link_type"]
        if link_type in ("Autolink", "Email"):
            return [self._make_code(SpanRole.WORD, "Autolink", start, end)]
        text_start = self.source.index("[", start) + 1
        text_end = self.source.index("]", children[-1].end if children else text_start)
        closing_end, label = end, ""
        if link_type in ("Shortcut", "Collapsed"):  # the text is also the label, so the label must be added
            closing_end, label = text_end + 1, f"[{event.data['id']}]"
            end = closing_end + len("[]") * (link_type == "Collapsed")
        if kind == "Image" or not children:
            if self.source.find("![", text_start, text_end) < 0:  # nested images would nest the rendering
                self._add_run(children, (start, end), "![", self.source[text_end:closing_end] + label)
            return [self._make_code(SpanRole.MARKUP, "Image", start, end)]
        opening = self._make_code(SpanRole.MARKUP, kind, start, text_start, opens=start)
        closing = self._make_code(SpanRole.MARKUP, kind, text_end, closing_end, closes=start, suffix=label)
        return [opening, *children, closing._replace(end=end)]

    def _make_code(
        self,
        role: SpanRole,
        kind: str,
        start: int,
        end: int,
        opens: Hashable = None,
        closes: Hashable = None,
        suffix: str = "",
    ) -> LocatedItem:
        code = InlineCode(role, self.source[start:end], MarkdownCode(kind, start, end, suffix), opens, closes)
        return LocatedItem(code, start, end)

    def _merge_codes(self, run: list[LocatedItem]) -> Iterator[InlineItem]:
        """Make one code of a protected HTML element, and extend a hard break over the next line's indentation."""
        index = 0
        while index < len(run):
            item, start, end = run[index]
            index += 1
            if isinstance(item, InlineCode) and item.value.kind in ("Protected", "HardBreak"):
                while item.value.kind == "Protected" and index < len(run):
                    following = run[index].item
                    if isinstance(following, str) or following.value.kind != "Protected":
                        break
                    index, end = index + 1, run[index].end
                end = run[index].start if index < len(run) else end
                item = self._make_code(item.role, item.value.kind, start, end).item
            yield item

    def _add_run(
        self, run: list[LocatedItem], bounds: tuple[int, int] | None = None, prefix: str = "", suffix: str = ""
    ) -> None:
        """Register `run`. If `bounds` is given, that range is replaced, with `prefix` and `suffix` around the text."""
        if not run:
            return
        verbatim_texts = set()
        for is_text, group in groupby(run, lambda located: isinstance(located.item, str)):
            if is_text and (texts := list(group)):
                matches = VERBATIM_TEXT.finditer(self.source, texts[0].start, texts[-1].end)
                verbatim_texts |= {m[0] for m in matches if "\\" not in m[0] and not self._is_escaped(m.start())}
        self.translate_range(
            *(bounds or (run[0].start, run[-1].end)),
            self._merge_codes(run),
            lambda content: prefix + render_markdown(content.target, verbatim_texts, self.render_range) + suffix,
        )
