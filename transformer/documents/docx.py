"""DOCX packages. Only the XML parts that hold text are rewritten; every other part is copied."""

import io
import zipfile
import zlib

from babel.core import get_global

from transformer.documents.document import MAX_DOCUMENT_BYTES, Document
from transformer.documents.docx_paragraph import parse_paragraph, write_paragraph
from transformer.documents.inline import InlineContent
from transformer.documents.languages import DocumentLanguages
from transformer.documents.xml_tree import Element, get_namespace_prefix, parse_xml, serialize_xml
from transformer.errors import UserError

MAX_PACKAGE_BYTES = 500_000_000  # zipped, and also unzipped
_CONTENT_TYPES = "[Content_Types].xml"
_MAIN_TYPE = "document.main"
_PART_TYPES = {_MAIN_TYPE, "header", "footer", "footnotes", "endnotes", "comments", "styles"}


class DocxDocument(Document):
    max_bytes = MAX_PACKAGE_BYTES

    def __init__(self, data: bytes, name: str, languages: DocumentLanguages) -> None:
        super().__init__(data, name, languages)
        self._members = self._read_members(data)
        self._roots: dict[str, Element] = {}
        self._paragraphs: list[tuple[Element, Element | None, InlineContent]] = []
        self._alt_texts: list[tuple[Element, str, InlineContent]] = []
        part_names = self._find_text_parts()
        if sum(len(self._members[part_name]) for part_name in part_names) > MAX_DOCUMENT_BYTES:
            raise UserError(f"{name} has more than {MAX_DOCUMENT_BYTES:,} bytes of XML when unzipped. Split it.")
        for part_name in part_names:
            self._extract_part(part_name)

    def _read_members(self, data: bytes) -> dict[str, bytes]:
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_PACKAGE_BYTES:
                    raise UserError(f"{self.name} exceeds {MAX_PACKAGE_BYTES:,} bytes when unzipped. Split it.")
                self._member_infos = {member.filename: member for member in archive.infolist()}
                if any(member.compress_type > zipfile.ZIP_DEFLATED for member in archive.infolist()):
                    raise zipfile.BadZipFile("a member is neither stored nor deflated")
                # With a size argument, memory is bounded even if the archive understates a member's size.
                return {name: archive.open(info).read(info.file_size + 1) for name, info in self._member_infos.items()}
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{self.name} is not a readable DOCX file ({error}). It may be truncated, encrypted or in the .doc "
                "format: save it as .docx, without a password."
            ) from None

    def _find_text_parts(self) -> list[str]:
        content_types = self._members.get(_CONTENT_TYPES, b"<Types/>")
        if len(content_types) > MAX_DOCUMENT_BYTES:
            self.raise_error(_CONTENT_TYPES, f"the part exceeds {MAX_DOCUMENT_BYTES:,} bytes")
        names = {f"/{name.lower()}": name for name in self._members}  # part names are case-insensitive
        part_types = {}
        for entry in parse_xml(content_types, f"{self.name}, {_CONTENT_TYPES}").iter("{*}Override", "{*}Default"):
            part_type = entry.get("ContentType", "").partition(".wordprocessingml.")[2].removesuffix("+xml")
            # The Open XML SDK declares the main part's type as the default for the .xml extension.
            name = names.get(entry.get("PartName", "/word/document.xml").lower())
            if name and part_type in _PART_TYPES:
                part_types[name] = part_type
        if _MAIN_TYPE not in part_types.values():
            raise UserError(f"{self.name} is a zip archive, but contains no Word document. Save it as .docx.")
        return list(part_types)

    def _extract_part(self, part_name: str) -> None:
        self._roots[part_name] = root = parse_xml(self._members[part_name], f"{self.name}, {part_name}")
        prefix = get_namespace_prefix(root)
        self._set_language(root, prefix)
        for number, paragraph in enumerate(root.iter(f"{prefix}p"), 1):
            items, properties = parse_paragraph(paragraph)
            self._paragraphs.append((paragraph, properties, self.add_content(items, f"{part_name} paragraph {number}")))
        for drawing in root.iter("{*}docPr"):
            for attribute in ("descr", "title"):
                content = self.add_content([drawing.get(attribute, "")], f"{part_name} drawing {drawing.get('id')}")
                self._alt_texts.append((drawing, attribute, content))

    def _set_language(self, root: Element, prefix: str) -> None:
        """Otherwise the spelling checker would flag every word. Word expects a tag with a region."""
        tag = self.languages.target_tag
        if likely_locale := get_global("likely_subtags").get(tag):
            tag = f"{tag}-{likely_locale.rpartition('_')[2]}"
        for language in root.iter(f"{prefix}lang"):
            if self.languages.is_source(language.get(f"{prefix}val", "")):
                language.set(f"{prefix}val", tag)

    def serialize(self) -> bytes:
        for paragraph, properties, content in self._paragraphs:
            if content.is_changed:
                write_paragraph(paragraph, properties, content.target)
        for drawing, attribute, content in self._alt_texts:
            if content.is_changed:
                drawing.set(attribute, "".join(map(str, content.target)))
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in self._members.items():
                original = self._member_infos[name]
                data = serialize_xml(self._roots[name]) if name in self._roots else data
                archive.writestr(zipfile.ZipInfo(name, original.date_time), data, original.compress_type)
        return buffer.getvalue()
