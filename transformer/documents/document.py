"""The base class of the format adapters, and the limits that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from transformer.data.lines import MAX_LINE_BYTES
from transformer.documents.inline import InlineContent, InlineItem, contains_letters
from transformer.documents.languages import DocumentLanguages
from transformer.documents.streams import open_output
from transformer.errors import UserError
from transformer.text.units import TextUnit, UnitTranslation

MAX_DOCUMENT_BYTES = 100_000_000
MAX_DEPTH = 256  # libxml2 has the same limit


@dataclass(frozen=True)
class DocumentWarning:
    location: str  # in the input: "line 12", or "word/document.xml paragraph 3"
    message: str


class Document(ABC):
    """A subclass parses a file in its constructor, calling `add_content` for each piece of text to translate."""

    max_bytes = MAX_DOCUMENT_BYTES

    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        self.name, self.languages = name, languages
        self.contents: list[InlineContent] = []
        self.warnings: list[DocumentWarning] = []

    def add_content(self, items: Iterable[InlineItem], location: str) -> InlineContent:
        content = InlineContent(items, location)
        if contains_letters(content.source):
            if sum(map(len, content.list_unit_texts())) > MAX_LINE_BYTES:
                self.raise_error(location, f"a paragraph or string exceeds {MAX_LINE_BYTES:,} characters. Split it")
            self.contents.append(content)
        return content

    def raise_error(self, location: str, problem: str) -> NoReturn:
        raise UserError(f"{self.name}, {location}: {problem}.") from None

    def extract_units(self) -> Iterator[TextUnit]:
        return (content.build_unit() for content in self.contents)

    def write_translations(self, translations: Iterable[UnitTranslation], path: Path | None) -> None:
        """Write the document to `path`, or to stdout, with one translation for each of its units."""
        with open_output(path) as output:  # opened first, so that an unwritable path is reported before any work
            output.write(self.render_translations(translations))

    def render_translations(self, translations: Iterable[UnitTranslation]) -> bytes:
        for content, translation in zip(self.contents, translations, strict=True):
            content.set_translation(translation)
            self.warnings += [DocumentWarning(content.location, message) for message in content.warnings]
        return self.serialize()

    @abstractmethod
    def serialize(self) -> bytes:
        """Return the file, with the `target` of each content in place of its source."""
