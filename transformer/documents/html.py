"""HTML: each run of text and inline elements between two block tags is translated as one unit."""

import html
import re
from collections.abc import Iterator

from transformer.documents.html_tree import BLOCK_TAGS, TEXT, HtmlNode, parse_html
from transformer.documents.inline import InlineCode, InlineContent, contains_letters, split_at_matches
from transformer.documents.languages import DocumentLanguages
from transformer.documents.text_document import LocatedItem, TextDocument
from transformer.text.languages import get_base_code
from transformer.text.spans import SpanRole

BOUNDARY = "\0"  # replaces text that is not HTML, where HTML is embedded in another format
_PROTECTED_TAGS = {"code", "kbd", "math", "pre", "samp", "svg", "tt", "var"}
_RAW_TEXT_TAGS = {"iframe", "noembed", "noframes", "plaintext", "script", "style", "textarea", "xmp"}
_BREAK_TAGS = {"br", "input", "rp", "rt", *_RAW_TEXT_TAGS}
_TEXT_ATTRIBUTES = {"alt", "title", "placeholder", "aria-label", "aria-description"}
_TEXT_METADATA = {"description", "og:title", "og:description", "twitter:title", "twitter:description"}
_LANGUAGE_ATTRIBUTES = ("lang", "xml:lang")
_WHITESPACE = " \t\n\f"
_WHITESPACE_RUN = re.compile(r"[ \t\n\f\r]+")
_BOUNDARY_RUN = re.compile(f"{BOUNDARY}+")


def _walk_tree(node: HtmlNode) -> Iterator[HtmlNode]:
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack += reversed(node.children)


def _get_text_attributes(node: HtmlNode) -> list[str]:
    names, attributes = set(_TEXT_ATTRIBUTES), node.attributes
    if node.tag == "input" and attributes.get("type", "").lower() in ("button", "reset", "submit"):
        if "name" not in attributes:  # the value of a named button is sent to the server
            names.add("value")
    elif node.tag == "meta" and attributes.get("name", attributes.get("property", "")).lower() in _TEXT_METADATA:
        names.add("content")
    elif node.tag in ("optgroup", "option", "track"):
        names.add("label")
    return [name for name in attributes if name in names]


class HtmlExtractor:
    """Registers the translatable text of `source` with `document`, in whose source it starts at `offset`."""

    def __init__(self, document: TextDocument, source: str, offset: int = 0) -> None:
        self.document, self.source, self.offset = document, source, offset
        self.root = parse_html(source, lambda depth, start: document.check_depth(depth, offset + start))
        self.protected_ranges: list[tuple[int, int]] = []  # of the outermost elements that are not translated
        self.escaped_characters = re.compile("[&<\xa0]")
        page = next((node for node in self.root.children if node.tag == "html"), self.root)
        self._page_language = get_base_code(page.attributes.get("lang", ""))

    def extract_text(self) -> None:
        self._extract_block(self.root, is_translatable=True)

    def set_attribute(self, node: HtmlNode, name: str, value: str) -> None:
        tag_end = node.start + 1 + len(node.tag)
        start, end = node.attribute_ranges.get(name, (tag_end, tag_end))
        text = f'="{html.escape(value)}"' if name in node.attributes else f' {name}="{html.escape(value)}"'
        self.document.replace_range(self.offset + start, self.offset + end, lambda: text)

    def _is_translatable(self, node: HtmlNode, is_parent_translatable: bool) -> bool:
        setting = node.attributes.get("translate", "inherit").lower()
        if setting in ("yes", "", "no"):
            return setting != "no"
        language = node.attributes.get("lang") or self._page_language
        if get_base_code(language) != self._page_language and not self.document.languages.is_source(language):
            return False
        return is_parent_translatable and "notranslate" not in node.attributes.get("class", "").split()

    def _extract_block(self, node: HtmlNode, is_translatable: bool) -> None:
        run: list[LocatedItem] = []
        self._extract_children(node, is_translatable, run)
        self._add_run(run)

    def _extract_children(self, parent: HtmlNode, is_translatable: bool, run: list[LocatedItem]) -> None:
        cursor = parent.content_start
        has_separate_links = self._is_link_list(parent)
        for node in parent.children:
            self._append_code(run, SpanRole.MARKUP, cursor, node.start)
            cursor = node.end
            if node.tag == TEXT:
                if is_translatable:
                    self._append_text(run, node)
                continue
            is_node_translatable = self._is_translatable(node, is_translatable)
            if is_node_translatable:
                self._extract_attributes(node)
            is_protected = not is_node_translatable or node.tag in _PROTECTED_TAGS | _RAW_TEXT_TAGS
            if is_protected and is_translatable:
                self.protected_ranges.append((self.offset + node.start, self.offset + node.end))
            if node.tag in BLOCK_TAGS or not is_translatable or (has_separate_links and node.tag == "a"):
                self._add_run(run)
            elif is_protected or not node.children:
                role = SpanRole.WORD if is_protected and node.tag != "img" else SpanRole.MARKUP
                self._append_code(run, SpanRole.BREAK if node.tag in _BREAK_TAGS else role, node.start, node.end)
            else:
                is_break = node.tag in _BREAK_TAGS or node.content_end == node.end
                role = SpanRole.BREAK if is_break else SpanRole.MARKUP
                self._append_code(run, role, node.start, node.content_start, opens=node.start)
                self._extract_children(node, is_translatable, run)
                self._append_code(run, role, node.content_end, node.end, closes=node.start)
                if is_break:
                    self._add_run(run)
                continue
            if node.tag not in _RAW_TEXT_TAGS:
                self._extract_block(node, not is_protected)
        self._append_code(run, SpanRole.MARKUP, cursor, parent.content_end)

    def _is_link_list(self, parent: HtmlNode) -> bool:
        """Links with no words between them, as in a menu, do not form a sentence."""
        texts = (html.unescape(self.source[node.start : node.end]) for node in parent.children if node.tag == TEXT)
        return sum(node.tag == "a" for node in parent.children) > 1 and not contains_letters(texts)

    def _append_code(
        self,
        run: list[LocatedItem],
        role: SpanRole,
        start: int,
        end: int,
        opens: int | None = None,
        closes: int | None = None,
    ) -> None:
        if start < end:
            text = self.source[start:end]
            if BOUNDARY in text or "<?" in text:  # the order of embedded code is significant
                self._add_run(run)
            else:
                run.append(LocatedItem(InlineCode(role, text, (start, end), opens, closes), start, end))

    def _append_text(self, run: list[LocatedItem], node: HtmlNode) -> None:
        start = node.start
        for part in split_at_matches(self.source[node.start : node.end], _BOUNDARY_RUN):
            if isinstance(part, str):
                run.append(LocatedItem(part, start, start + len(part)))
            else:
                self._add_run(run)
                start = node.start + part.end()

    def _add_run(self, run: list[LocatedItem]) -> None:
        """Register `run`, without the whitespace and empty elements at its ends, and clear it."""
        indices = [
            index
            for index, (item, _, _) in enumerate(run)
            if (item.strip(_WHITESPACE) if isinstance(item, str) else item.role is SpanRole.WORD)
            or (isinstance(item, InlineCode) and (item.opens, item.closes) != (None, None))
        ]
        if indices:
            items = [item for item, _, _ in run[indices[0] : indices[-1] + 1]]
            start, end = run[indices[0]].start, run[indices[-1]].end
            if isinstance(first := items[0], str):
                items[0] = first.lstrip(_WHITESPACE)
                start += len(first) - len(first.lstrip(_WHITESPACE))
            if isinstance(last := items[-1], str):
                items[-1] = last.rstrip(_WHITESPACE)
                end -= len(last) - len(last.rstrip(_WHITESPACE))
            items = [_WHITESPACE_RUN.sub(" ", html.unescape(item)) if isinstance(item, str) else item for item in items]
            self.document.translate_range(self.offset + start, self.offset + end, items, self._render_content)
        run.clear()

    def _extract_attributes(self, node: HtmlNode) -> None:
        for name in _get_text_attributes(node):
            start, end = node.attribute_ranges[name]
            text = _WHITESPACE_RUN.sub(" ", node.attributes[name])
            self.document.translate_range(self.offset + start, self.offset + end, [text], self._render_attribute)
        if node.tag == "option" and "value" not in node.attributes:  # a form would submit the translated text
            text = html.unescape(self.source[node.content_start : node.content_end])
            self.set_attribute(node, "value", _WHITESPACE_RUN.sub(" ", text).strip(" "))
        for name in _LANGUAGE_ATTRIBUTES:
            if node.attributes.get(name) and node.tag not in _PROTECTED_TAGS | {"html"}:
                self.set_attribute(node, name, self.document.languages.target_tag)

    def _escape_text(self, text: str) -> str:
        references = {"&": "&amp;", "<": "&lt;", "\xa0": "&#160;"}
        escaped = self.escaped_characters.sub(lambda match: references.get(match[0]) or f"&#{ord(match[0])};", text)
        return escaped.replace("]]>", "]]&gt;")  # XHTML forbids it

    def _render_attribute(self, content: InlineContent) -> str:
        return '="' + self._render_content(content).replace('"', "&quot;") + '"'

    def _render_content(self, content: InlineContent) -> str:
        return "".join(
            self._escape_text(item)
            if isinstance(item, str)
            else self.document.render_range(self.offset + item.value[0], self.offset + item.value[1])
            for item in content.target
        )


class HtmlDocument(TextDocument):
    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        extractor = HtmlExtractor(self, self.source)
        extractor.extract_text()
        nodes = [node for node in _walk_tree(extractor.root) if node.tag in ("html", "head", "body", "meta", "title")]
        if page := next((node for node in nodes if node.tag == "html" and node.children), None):
            self._set_page_language(extractor, page)
        declarations = " ".join(self.source[node.start : node.end] for node in nodes if node.tag == "meta")
        if nodes and not re.search(r"""charset\s*=\s*["']?utf-?8""", declarations, re.IGNORECASE):
            # A browser may not decode this page as UTF-8. Character references are correct in every encoding.
            extractor.escaped_characters = re.compile("[&<\x80-\U0010ffff]")

    def _set_page_language(self, extractor: HtmlExtractor, page: HtmlNode) -> None:
        if page.attributes.get("translate", "").lower() == "no":
            return
        for name in _LANGUAGE_ATTRIBUTES:
            if name == "lang" or name in page.attributes:
                extractor.set_attribute(page, name, self.languages.target_tag)
        locale = self.languages.target_locale
        if locale and {page.attributes.get("dir", "ltr").lower(), locale.text_direction} == {"ltr", "rtl"}:
            extractor.set_attribute(page, "dir", locale.text_direction)
