"""Reads a file and parses it with the adapter for its format."""

from contextlib import nullcontext
from pathlib import Path
from pkgutil import resolve_name

from transformer.data.lines import open_binary
from transformer.documents.document import Document
from transformer.documents.formats import DocumentFormat
from transformer.documents.languages import DocumentLanguages
from transformer.documents.streams import get_stdin
from transformer.errors import UserError

# Imported on use, so that each format requires only its own parser.
_ADAPTERS = {
    DocumentFormat.po: "po:PoDocument",
    DocumentFormat.xliff: "xliff:XliffDocument",
    DocumentFormat.json: "json:JsonDocument",
    DocumentFormat.srt: "subtitles:SrtDocument",
    DocumentFormat.vtt: "subtitles:VttDocument",
    DocumentFormat.markdown: "markdown:MarkdownDocument",
    DocumentFormat.html: "html:HtmlDocument",
    DocumentFormat.docx: "docx:DocxDocument",
}


def load_document(path: Path | None, format: DocumentFormat, languages: DocumentLanguages) -> Document:
    """Parse the file at `path`, which may be compressed, or stdin."""
    try:
        adapter: type[Document] = resolve_name(f"transformer.documents.{_ADAPTERS[format]}")
    except ModuleNotFoundError as error:
        raise UserError(f"The {format} format requires the package {error.name}. Install it with pip.") from None
    name = str(path or "stdin")
    with open_binary(path) if path else nullcontext(get_stdin()) as stream:
        data = stream.read(adapter.max_bytes + 1)
    if len(data) > adapter.max_bytes:
        raise UserError(f"{name} exceeds {adapter.max_bytes:,} bytes, the limit for the {format} format. Split it.")
    return adapter(data, name, languages)
