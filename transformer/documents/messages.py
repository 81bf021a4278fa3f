"""A software message from a PO, JSON or XLIFF file, whose text can have a syntax of its own: ICU, printf or HTML."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from transformer.documents.document import MAX_DEPTH, Document, DocumentWarning
from transformer.documents.inline import InlineCode, InlineContent, InlineItem, replace_delimiters
from transformer.documents.message_codes import PRINTF_SPECIFIER, MaskedMessage
from transformer.text.icu import find_icu_spans
from transformer.text.spans import SpanRole
from transformer.text.units import merge_text

INVALID_ICU_WARNING = "a plural or select argument is not valid ICU syntax, so the message is copied untranslated"
_SELECTOR_START = re.compile(r"(?<!')\{\s*+[^\s{},]++\s*+,\s*+(?:plural|selectordinal|select)\s*+,")


@dataclass
class _Selector:
    """An ICU plural or select argument. It is one word of its sentence, and each branch is translated separately."""

    outer_items: list[InlineItem]  # of the enclosing message, up to this argument
    parts: list[InlineCode | InlineContent] = field(default_factory=list)  # syntax, alternating with branches


class Message:
    def __init__(self, document: Document, items: Iterable[InlineItem], location: str, is_printf: bool = False) -> None:
        """Adds the text of `items` to `document`. `is_printf` is True if the file declares that format."""
        self._document, self._location, self._is_printf = document, location, is_printf
        self._contents: list[InlineContent] = []
        items = merge_text(items)
        masked = MaskedMessage(items)
        text, specifier_count = PRINTF_SPECIFIER.subn("", masked.text)
        self._escapes_percent = is_printf or (specifier_count > 0 and "%" not in text)
        self._escapes_apostrophe = bool(re.search(r"\w''\w", text))  # as java.text.MessageFormat requires
        syntax_spans = [span for span in find_icu_spans(masked.text) if span.role is SpanRole.BREAK]
        if syntax_spans:
            self._root = self._parse_selectors(masked, [(span.start, span.end) for span in syntax_spans])
        elif _SELECTOR_START.search(masked.text):
            self._root = InlineContent(items, location)
            document.warnings.append(DocumentWarning(location, INVALID_ICU_WARNING))
        else:
            self._root = self._add_content(masked)

    def _add_content(self, masked: MaskedMessage, is_branch: bool = False) -> InlineContent:
        content = self._document.add_content(masked.find_codes(self._is_printf, is_branch), self._location)
        self._contents.append(content)
        return content

    def _parse_selectors(self, masked: MaskedMessage, syntax_ranges: list[tuple[int, int]]) -> InlineContent:
        stack: list[_Selector] = []
        items: list[InlineItem] = []
        cursor = 0
        for start, end in syntax_ranges:
            items += masked.restore_items(cursor, start)
            if masked.text[start] == "{":
                stack.append(_Selector(items))
                if len(stack) > MAX_DEPTH:
                    self._document.raise_error(self._location, f"the nesting exceeds {MAX_DEPTH} levels")
            else:
                stack[-1].parts.append(self._add_content(MaskedMessage(items), is_branch=True))
            stack[-1].parts += masked.restore_syntax(start, end)
            items, cursor = [], end
            if masked.text[end - 1] == "}":
                items = stack[-1].outer_items
                items.append(InlineCode(SpanRole.WORD, "{selector}", stack.pop()))
        return self._add_content(MaskedMessage([*items, *masked.restore_items(cursor, len(masked.text))]))

    @property
    def is_changed(self) -> bool:
        return any(content.is_changed for content in self._contents)

    def _flatten_content(self, content: InlineContent) -> Iterator[InlineItem]:
        is_changed = content.is_changed
        for item in content.target:
            if isinstance(item, str):
                yield self._escape_text(item, is_branch=content is not self._root) if is_changed else item
            elif isinstance(item.value, _Selector):
                for part in item.value.parts:
                    yield from [part] if isinstance(part, InlineCode) else self._flatten_content(part)
            else:
                yield item

    def _escape_text(self, text: str, is_branch: bool) -> str:
        text = replace_delimiters(text)
        if self._escapes_percent:
            text = text.replace("%", "%%")
        if self._escapes_apostrophe:
            text = re.sub("'+", "''", text)
        return text.replace("#", "＃") if is_branch else text

    def render_items(self) -> list[InlineItem]:
        """Return the translation, with its text escaped. Codes of the message's own syntax have no `value`."""
        items = merge_text(self._flatten_content(self._root))
        if not self.is_changed:
            return items
        # In ICU, an apostrophe before syntax would quote it, and one after a quoted literal would extend that.
        texts = ["", *(item if isinstance(item, str) else item.text for item in items), ""]
        for index, (previous, item, following) in enumerate(zip(texts, items, texts[2:], strict=False)):
            if isinstance(item, str):
                item = re.sub("(?<!')'++$", "’", item) if following.startswith(tuple("{}<#'|")) else item
                item = re.sub("^'+", "’", item) if previous.endswith("'") else item
                items[index] = re.sub("(?<!')'++(?=[<>|])", "’", item)
        return items

    def render_text(self) -> str:
        return "".join(item if isinstance(item, str) else item.text for item in self.render_items())
