"""Stream the elements of an XML file, with bounded memory, nesting and entity expansion."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from transformer.data.lines import MAX_LINE_BYTES, EncodingError, open_binary
from transformer.errors import UserError

MAX_DEPTH = 128
MAX_ELEMENT_BYTES = 10_000_000
MAX_ENTITY_LENGTH = 100
_CHUNK_BYTES = 1 << 16

# XML 1.0 forbids references to control characters, but translation tools write them. They pass through the parser as
# the 32 noncharacters from U+FDD0. Group 1 matches the NUL between ASCII characters in UTF-16.
_CHARACTER_REFERENCE = re.compile(rb"&(\0?)#\1((?:x\1)?(?:[\dA-Fa-f]\1){1,6});")
_MAX_REFERENCE_BYTES = 20
_FIRST_NONCHARACTER = 0xFDD0
_NONCHARACTER = re.compile("[\ufdd0-\ufdef]")


def _escape_control_reference(match: re.Match[bytes]) -> bytes:
    number = match[2].replace(b"\0", b"")
    code = int(number[1:], 16) if number.startswith(b"x") else int(number) if number.isdigit() else None
    if code is None or code >= 32 or chr(code) in "\t\n\r":
        return match[0]
    return match[1].join(bytes([byte]) for byte in b"&#x%X;" % (_FIRST_NONCHARACTER + code))


def _read_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the content with control references escaped, and then b""."""
    pending = b""
    while chunk := stream.read(_CHUNK_BYTES):
        chunk = pending + chunk
        reference_start = chunk.rfind(b"&", -_MAX_REFERENCE_BYTES)  # a reference may span two chunks
        chunk, pending = (chunk[:reference_start], chunk[reference_start:]) if reference_start > 0 else (chunk, b"")
        yield _CHARACTER_REFERENCE.sub(_escape_control_reference, chunk)
    if pending:
        yield _CHARACTER_REFERENCE.sub(_escape_control_reference, pending)
    yield b""


def finalize_segment(text: str, path: Path) -> str:
    """Check the length of text that was extracted from `path`, and restore its control characters."""
    if len(text) > MAX_LINE_BYTES:
        raise UserError(f"{path} has a segment that exceeds {MAX_LINE_BYTES:,} characters. Split it into sentences.")
    return text if text.isascii() else _NONCHARACTER.sub(lambda match: chr(ord(match[0]) - _FIRST_NONCHARACTER), text)


class _ElementParser:
    """Builds a tree for each outermost element named `tag`, and discards the rest of the document."""

    def __init__(self, path: Path, tag: str, encoding: str | None) -> None:
        self.path, self.tag = path, tag
        self.elements: list[Element] = []  # completed, and not yet consumed
        self.builder: TreeBuilder | None = None  # None outside the elements named `tag`
        self.depth = self.element_depth = 0
        self.byte_count = self.element_offset = self.tag_offset = 0  # offsets have the precision of one chunk
        self.parser = parser = expat.ParserCreate("utf-8" if encoding else None)  # open_binary transcodes to UTF-8
        parser.buffer_text = parser.specified_attributes = True
        parser.StartElementHandler, parser.EndElementHandler = self._start_element, self._end_element
        parser.EntityDeclHandler = self._check_entity
        parser.SkippedEntityHandler = lambda name, _: self._raise_error(f"uses the undefined entity &{name};")

    def _raise_error(self, problem: str) -> NoReturn:
        raise UserError(f"{self.path}, line {self.parser.CurrentLineNumber}, {problem}.")

    def _check_entity(self, name: str, is_parameter: bool, value: str | None, *_: Any) -> None:
        if value is None or is_parameter or len(value) > MAX_ENTITY_LENGTH or re.search("<|&(?!#)", value):
            self._raise_error(
                f"declares the entity {name!r}. An entity must be plain text of at most {MAX_ENTITY_LENGTH} "
                "characters: external and nested entities are not expanded"
            )

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self.depth += 1
        self.tag_offset = self.byte_count
        if self.depth > MAX_DEPTH:
            self._raise_error(f"has elements nested more than {MAX_DEPTH} levels deep")
        if ":" in name:
            name = name.rpartition(":")[2]
        if self.builder is None:
            if name != self.tag:
                return
            self.builder, self.element_depth, self.element_offset = TreeBuilder(), self.depth, self.byte_count
            self.parser.CharacterDataHandler = self.builder.data
        self.builder.start(name, attributes)

    def _end_element(self, name: str) -> None:
        self.tag_offset = self.byte_count
        if self.builder is not None:
            element = self.builder.end(name.rpartition(":")[2] if ":" in name else name)
            if self.depth == self.element_depth:
                self.elements.append(element)
                self.builder = self.parser.CharacterDataHandler = None
        self.depth -= 1

    def parse_chunk(self, chunk: bytes) -> list[Element]:
        """Return the elements that `chunk` completes. b"" ends the document."""
        self.byte_count += len(chunk)
        try:
            self.parser.Parse(chunk, not chunk)
        except expat.ExpatError as error:
            message = f"{self.path} is not well-formed XML ({error})."
            if error.code == expat.errors.codes[expat.errors.XML_ERROR_INVALID_TOKEN]:
                raise EncodingError(
                    f"{message} It has an unescaped '&' or '<', a control character, or bytes that are invalid in "
                    "its encoding."
                ) from None
            raise UserError(f"{message} Export it again.") from None
        except (LookupError, ValueError) as error:
            raise EncodingError(f"{self.path} declares an unsupported encoding ({error}). Save it as UTF-8.") from None
        if self.byte_count - self.tag_offset > MAX_LINE_BYTES:
            self._raise_error(f"has a segment or tag that exceeds {MAX_LINE_BYTES:,} bytes. Split it into sentences")
        if self.builder is not None and self.byte_count - self.element_offset > MAX_ELEMENT_BYTES:
            self._raise_error(f"has a <{self.tag}> element that exceeds {MAX_ELEMENT_BYTES:,} bytes")
        elements, self.elements = self.elements, []
        return elements


def read_elements(path: Path, tag: str, encoding: str | None) -> Iterator[Element]:
    """Yield each element named `tag`. Namespace prefixes are removed from element names, but not from attributes."""
    parser = _ElementParser(path, tag, encoding)
    with open_binary(path, encoding) as stream:
        for chunk in _read_chunks(stream):
            yield from parser.parse_chunk(chunk)
