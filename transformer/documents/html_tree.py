"""An HTML element tree with source offsets, built on the standard library's tokenizer."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from html.parser import HTMLParser

# Any other element, including a custom one, is inline, as it is in a browser.
BLOCK_TAGS = {
    "address", "article", "aside", "base", "blockquote", "body", "button", "caption", "center", "col", "colgroup",
    "datalist", "dd", "details", "dialog", "dir", "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer",
    "form", "frame", "frameset", "h1", "h2", "h3", "h4", "h5", "h6", "head", "header", "hgroup", "hr", "html", "legend",
    "li", "link", "main", "menu", "meta", "nav", "noscript", "ol", "optgroup", "option", "p", "pre", "search",
    "section", "select", "summary", "table", "tbody", "td", "template", "tfoot", "th", "thead", "title", "tr", "ul",
}  # fmt: skip
_VOID_TAGS = {
    "area", "base", "br", "col", "embed", "frame", "hr", "img", "input", "link", "meta", "param", "source", "track",
    "wbr",
}  # fmt: skip
# A start tag implies the end of the open elements in the first set, unless one in the second set is nearer.
_TABLE_SECTIONS = {"thead", "tbody", "tfoot", "caption", "colgroup"}
_IMPLIED_END_TAGS = {
    "li": ({"li"}, {"ul", "ol", "menu"}),
    "option": ({"option"}, {"select", "datalist"}),
    "optgroup": ({"option", "optgroup"}, {"select"}),
    "body": ({"head"}, {"html"}),
    "a": ({"a"}, BLOCK_TAGS),
    "tr": ({"tr", "td", "th", "caption", "colgroup"}, {"table"}),
    **dict.fromkeys(("dt", "dd"), ({"dt", "dd"}, {"dl"})),
    **dict.fromkeys(("td", "th"), ({"td", "th"}, {"table"})),
    **dict.fromkeys(("rt", "rp"), ({"rt", "rp"}, {"ruby"})),
    **dict.fromkeys(_TABLE_SECTIONS, ({"tr", "td", "th", *_TABLE_SECTIONS}, {"table"})),
}
_PARAGRAPH_CONTENT = {"base", "button", "datalist", "link", "meta", "noscript", "select", "template", "title"}
_ATTRIBUTE = re.compile(r"""([^\s/>][^\s/>=]*+)(?:\s*+=\s*+("[^"]*+"|'[^']*+'|[^\s>]*+))?""", re.ASCII)
_PROCESSING_INSTRUCTION = re.compile(r"<\?(?:[^<?]++|<(?!\?)|\?(?!>))*+(?=\?>)")
TEXT = "#text"


@dataclass
class HtmlNode:
    """The start tag is at `start:content_start`, and the end tag, which may be omitted, at `content_end:end`.

    Comments and declarations are the gaps between `children`. An unmatched end tag is an empty element.
    """

    tag: str
    start: int
    content_start: int = 0
    content_end: int = 0
    end: int = 0
    attributes: dict[str, str] = field(default_factory=dict)
    attribute_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # from "=" to the closing quote
    children: list["HtmlNode"] = field(default_factory=list)


class _TreeBuilder(HTMLParser):
    def __init__(self, source: str, check_depth: Callable[[int, int], None]) -> None:
        super().__init__()
        self.source, self.check_depth = source, check_depth
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", source))]
        self.stack = [HtmlNode("#document", 0)]

    def _get_offset(self) -> int:
        line_number, column = self.getpos()
        return self.line_starts[line_number - 1] + column

    def _add_leaf(self, tag: str, end: int) -> None:
        self.stack[-1].children.append(HtmlNode(tag, self._get_offset(), end, end, end))

    def _find_open_element(self, tags: set[str], scope_tags: set[str]) -> int:
        """Return the stack index of the innermost element in `tags`, or 0 if one in `scope_tags` is nearer."""
        for index in reversed(range(len(self.stack))):
            if self.stack[index].tag in tags:
                return index
            if self.stack[index].tag in scope_tags:
                break
        return 0

    def close_elements(self, index: int, offset: int) -> None:
        for node in self.stack[index:]:
            node.content_end = node.end = offset
        del self.stack[index:]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        start = self._get_offset()
        end = start + len(self.get_starttag_text() or "")
        while tag in _IMPLIED_END_TAGS and (index := self._find_open_element(*_IMPLIED_END_TAGS[tag])):
            self.close_elements(index, start)
        is_block = tag in BLOCK_TAGS and tag not in _PARAGRAPH_CONTENT
        if is_block and (index := self._find_open_element({"p"}, BLOCK_TAGS)):
            self.close_elements(index, start)
        node = HtmlNode(tag, start, end, end, end)
        for match in _ATTRIBUTE.finditer(self.source, start + len(tag) + 1, end):
            if (name := match[1].lower()) not in node.attributes:
                value = match[2] or ""
                node.attributes[name] = html.unescape(value[1:-1] if value.startswith(("'", '"')) else value)
                node.attribute_ranges[name] = match.end(1), match.end()
        self.stack[-1].children.append(node)
        if tag not in _VOID_TAGS:
            self.check_depth(len(self.stack), start)
            self.stack.append(node)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)
        if tag not in _VOID_TAGS:
            self.stack.pop()

    def handle_endtag(self, tag: str) -> None:
        start = self._get_offset()
        end = self.source.find(">", start) + 1
        if index := self._find_open_element({tag}, set()):
            node = self.stack[index]
            self.close_elements(index, start)
            node.end = end
        else:
            self._add_leaf(tag, end)

    def handle_data(self, data: str) -> None:
        self._add_leaf(TEXT, self._get_offset() + len(data))


def parse_html(source: str, check_depth: Callable[[int, int], None]) -> HtmlNode:
    """`check_depth(depth, offset)` is called for each element."""
    builder = _TreeBuilder(source, check_depth)
    root = builder.stack[0]
    # Resolving character references would change the length of text, and HTML would end <?php $a->b ?> at the arrow.
    builder.feed(_PROCESSING_INSTRUCTION.sub(lambda match: match[0].replace(">", "_"), source).replace("&", "_"))
    builder.close()
    builder.close_elements(0, len(source))
    return root
