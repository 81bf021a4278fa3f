"""Read the <seg> elements of a monolingual file: WMT's SGML or IWSLT's XML.

Neither is parsed as XML, because the published files contain unescaped '&' and '<'.
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape, unescape

from transformer.data.lines import MAX_LINE_BYTES, get_format_suffix, read_lines, read_record_lines
from transformer.errors import UserError

SGML_SUFFIXES = (".sgm", ".sgml")
MAX_FILE_CHARACTERS = 100_000_000
_SEGMENT_TAG = re.compile(r"<(/?)seg\b[^<>]*+>", re.IGNORECASE)
_COMMENT_OR_CDATA = re.compile(r"<!--.*?(?:-->|\Z)|<!\[CDATA\[(.*?)(?:\]\]>|\Z)", re.DOTALL)
_XML_REFERENCE = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[\dA-Fa-f]{1,6});")


def read_segments(path: Path) -> Iterator[str]:
    """Return the <seg> elements of a file with an SGML suffix, or else its lines."""
    return read_sgml(path) if get_format_suffix(path) in SGML_SUFFIXES else read_lines(path)


def read_sgml(path: Path, encoding: str | None = None) -> Iterator[str]:
    for segment in _find_segments(_read_document(path, encoding), path):
        yield unescape(segment, {"&quot;": '"', "&apos;": "'"})


def read_segment_xml(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Like `read_sgml`, with XML's comments, CDATA sections and character references."""
    document = _COMMENT_OR_CDATA.sub(lambda match: escape(match[1] or ""), _read_document(path, encoding))
    for segment in _find_segments(document, path):
        yield _XML_REFERENCE.sub(lambda match: html.unescape(match[0]), segment)


def _read_document(path: Path, encoding: str | None) -> str:
    lines, character_count = [], 0
    for line in read_record_lines(path, encoding):
        character_count += len(line) + 1
        if character_count > MAX_FILE_CHARACTERS:
            raise UserError(f"{path} exceeds {MAX_FILE_CHARACTERS:,} characters. Convert it to one sentence per line.")
        lines.append(line)
    return " ".join(lines)


def _find_segments(document: str, path: Path) -> Iterator[str]:
    segment_start = 0  # offset after the open <seg> tag; 0 outside a segment
    segment_count = 0
    for tag in _SEGMENT_TAG.finditer(document):
        is_closing_tag = bool(tag[1])
        if is_closing_tag != bool(segment_start):
            break
        if is_closing_tag or tag[0].endswith("/>"):
            segment_count += 1
            segment = document[segment_start : tag.start()] if is_closing_tag else ""
            if len(segment) > MAX_LINE_BYTES:
                raise UserError(f"{path}: segment {segment_count} exceeds {MAX_LINE_BYTES:,} characters. Split it.")
            yield segment.strip()
            segment_start = 0
        else:
            segment_start = tag.end()
    else:
        if segment_count and not segment_start:
            return
    raise UserError(
        f"{path}: segment {segment_count + 1} is missing <seg> or </seg>. Enclose each sentence in both tags."
    )
