"""Identify a corpus file's format from its first bytes, and otherwise from its suffix."""

import re
from enum import StrEnum
from pathlib import Path

from transformer.data.lines import get_format_suffix, open_binary
from transformer.data.readers.markup import SGML_SUFFIXES
from transformer.errors import UserError


class FileFormat(StrEnum):
    TEXT = "text"
    TSV = "TSV"
    CSV = "CSV"
    JSON_LINES = "JSON Lines"
    JSON_ARRAY = "JSON"
    PARQUET = "Parquet"
    TMX = "TMX"
    WMT_XML = "WMT XML"
    SEGMENT_XML = "IWSLT XML"
    SGML = "SGML"


FORMATS_BY_SUFFIX = {
    ".tsv": FileFormat.TSV,
    ".tab": FileFormat.TSV,
    ".txt": FileFormat.TEXT,  # one side of a corpus, or a spreadsheet's tab-separated export
    ".csv": FileFormat.CSV,
    ".jsonl": FileFormat.JSON_LINES,
    ".ndjson": FileFormat.JSON_LINES,
    ".json": FileFormat.JSON_LINES,  # `datasets` writes JSON Lines with this suffix
    ".parquet": FileFormat.PARQUET,
    ".tmx": FileFormat.TMX,
}
_HEAD_BYTES = 1 << 16
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xff\xfe"
_ROOT_ELEMENT = re.compile(
    rb"(?:\s++|<\?[^<>]*+>|<!--(?>.*?-->)|<!DOCTYPE[^\[>]*+(?:\[[^\]]*+\]\s*+)?>)*+<(?:\w++:)?([\w-]++)",
    re.DOTALL | re.IGNORECASE,
)
_SEGMENT_ROOTS = (b"mteval", b"srcset", b"refset", b"tstset", b"doc", b"seg")
_JSON_OBJECT = rb'\{\s*+"[^"\n]*+"\s*+:'
_UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet. Extract it, or export the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a Microsoft Office file. Export it as CSV",
    b"\x1f\x8b": "gzip data. Decompress it, or add the suffix .gz",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the content with `git lfs pull`",
}


def detect_format(path: Path, encoding: str | None = None) -> FileFormat:
    suffix = get_format_suffix(path)
    suffix_format = FileFormat.SGML if suffix in SGML_SUFFIXES else FORMATS_BY_SUFFIX.get(suffix, FileFormat.TEXT)
    if path.exists() and not path.is_file():  # a pipe can be read only once
        return suffix_format
    with open_binary(path, encoding) as stream:
        head = stream.read(_HEAD_BYTES)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if head.startswith(signature):
            raise UserError(f"{path} is {description}.")
    if head.startswith(b"PAR1\x15"):
        return FileFormat.PARQUET
    head = head.replace(b"\0", b"").lstrip(_BYTE_ORDER_MARKS).lstrip()  # the ASCII characters of UTF-8 or UTF-16
    if suffix_format == FileFormat.SGML:
        return suffix_format
    if root := _ROOT_ELEMENT.match(head):
        name, has_declaration = root[1].lower(), b"<?xml" in root[0].lower()
        if name == b"tmx":
            return FileFormat.TMX
        if name in (b"dataset", b"collection", b"doc") and re.search(rb"<(?:src|ref|hyp)\s[^<>]*lang\s*=", head):
            return FileFormat.WMT_XML
        if (has_declaration or name in _SEGMENT_ROOTS) and re.search(rb"<seg[\s>]", head, re.IGNORECASE):
            return FileFormat.TMX if suffix_format == FileFormat.TMX else FileFormat.SEGMENT_XML
        if (
            has_declaration or (name in (b"html", b"xliff") and b"\t" not in head.partition(b"\n")[0])
        ) and suffix != ".tmx":
            raise UserError(
                f"{path} is markup with the root element <{name.decode()}>, not sentences. The supported XML formats "
                "are TMX, WMT's <dataset>, and <seg> elements as in IWSLT."
            )
    is_json = suffix_format == FileFormat.JSON_LINES
    if re.match(rb"\[" if is_json else rb"\[\s*+" + _JSON_OBJECT, head):
        return FileFormat.JSON_ARRAY
    first_line = head.partition(b"\n")[0].rstrip()
    if re.match(_JSON_OBJECT, first_line) and first_line.endswith(b"}") and b"\t" not in first_line:
        return FileFormat.JSON_LINES
    return suffix_format
