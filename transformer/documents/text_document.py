"""A text file that is translated by replacing ranges of its source, so that everything else stays as it was."""

import io
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from transformer.documents.document import MAX_DEPTH, Document
from transformer.documents.inline import InlineContent, InlineItem
from transformer.documents.languages import DocumentLanguages


class LocatedItem(NamedTuple):
    """An inline item, and the range of the source that it was parsed from."""

    item: InlineItem
    start: int
    end: int


@dataclass(frozen=True)
class _Edit:
    start: int
    end: int
    render: Callable[[], str]
    content: InlineContent | None  # if given, the edit applies only if the translation changed it


class TextDocument(Document):
    """`source` has LF line endings and no byte-order mark. The output has the line ending of the first input line."""

    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        try:
            self.source = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        except UnicodeDecodeError as error:
            line_number = error.object.count(b"\n", 0, error.start) + 1
            self.raise_error(f"line {line_number}", "the text is not UTF-8. Save the file as UTF-8")
        self._newline = "\r\n" if data.partition(b"\n")[0].endswith(b"\r") else "\n"
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", self.source))]
        if "\0" in self.source:
            problem = "it contains a NUL byte, so it may be UTF-16 or binary. Save the file as UTF-8"
            self.raise_error(self.get_location(self.source.index("\0")), problem)
        self._edits: list[_Edit] = []

    def get_location(self, offset: int) -> str:
        return f"line {bisect_right(self.line_starts, offset)}"

    def check_depth(self, depth: int, offset: int) -> None:
        if depth > MAX_DEPTH:
            self.raise_error(self.get_location(offset), f"the nesting exceeds {MAX_DEPTH} levels")

    def replace_range(self, start: int, end: int, render: Callable[[], str]) -> None:
        """Replace a range of `source`. `render` is called after translation. Ranges may nest, but not overlap."""
        self._edits.append(_Edit(start, end, render, None))

    def translate_range(
        self, start: int, end: int, items: Iterable[InlineItem], render: Callable[[InlineContent], str]
    ) -> None:
        """Replace a range of `source`, which was parsed as `items`, by the rendering of their translation."""
        content = self.add_content(items, self.get_location(start))
        self._edits.append(_Edit(start, end, lambda: render(content), content))

    def render_range(self, start: int, end: int) -> str:
        """Return a range of `source`, with the edits inside it applied: a tag with its `alt` text, for example."""
        parts, cursor = [], start
        index = bisect_left(self._edits, start, key=lambda edit: edit.start)
        while index < len(self._edits) and (edit := self._edits[index]).start < end:
            if cursor <= edit.start and edit.end <= end:
                parts += [self.source[cursor : edit.start], edit.render()]
                cursor = edit.end
            index += 1
        return "".join(parts) + self.source[cursor:end]

    def serialize(self) -> bytes:
        self._edits = [edit for edit in self._edits if edit.content is None or edit.content.is_changed]
        self._edits.sort(key=lambda edit: (edit.start, edit.start < edit.end, -edit.end))
        return self.render_range(0, len(self.source) + 1).replace("\n", self._newline).encode()
