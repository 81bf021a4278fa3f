"""The document formats, and their selection by suffix. This imports no parser, because the CLI loads it at start-up."""

from enum import StrEnum
from pathlib import Path

from transformer.data.lines import get_format_suffix
from transformer.errors import UserError


class DocumentFormat(StrEnum):
    auto = "auto"
    text = "text"
    po = "po"
    xliff = "xliff"
    json = "json"
    srt = "srt"
    vtt = "vtt"
    markdown = "markdown"
    html = "html"
    docx = "docx"


_SUFFIXES = {
    DocumentFormat.po: ".po .pot",
    DocumentFormat.xliff: ".xliff .xlf",
    DocumentFormat.json: ".json",
    DocumentFormat.srt: ".srt",
    DocumentFormat.vtt: ".vtt",
    DocumentFormat.markdown: ".md .markdown",
    DocumentFormat.html: ".html .htm .xhtml",
    DocumentFormat.docx: ".docx",
}
FORMATS_BY_SUFFIX = {suffix: format for format, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# Two-letter suffixes, such as Qt's .ts, are absent because corpora use them as language codes.
_UNSUPPORTED_TEXT_SUFFIXES = (
    ".adoc .arb .ass .csv .dfxp .ftl .ini .ipynb .json5 .jsonc .jsonl .mdx .mqxliff .plist .properties .resw .resx "
    ".rst .rtf .sbv .sdlxliff .ssa .strings .stringsdict .svg .tbx .tex .tmx .toml .ttml .xcstrings .xml .yaml .yml"
)
_UNSUPPORTED_BINARY_SUFFIXES = ".doc .docm .dotx .epub .idml .odp .ods .odt .parquet .pdf .ppt .pptx .xls .xlsx .zip"


def select_format(input_path: Path | None, format: str = DocumentFormat.auto) -> DocumentFormat:
    """Resolve "auto" by the suffix of `input_path`. Stdin, and a suffix of no known format, are plain text."""
    if format not in DocumentFormat:
        raise UserError(f"Unknown format {format!r}. The formats are {', '.join(DocumentFormat)}.")
    if format != DocumentFormat.auto:
        return DocumentFormat(format)
    suffix = get_format_suffix(input_path) if input_path else ""
    problem = f"{input_path}: {suffix} files are not supported. Convert it to one of {' '.join(FORMATS_BY_SUFFIX)}"
    if suffix in _UNSUPPORTED_TEXT_SUFFIXES.split():
        raise UserError(f"{problem}, or pass --format text to translate every line, syntax included.")
    if suffix in _UNSUPPORTED_BINARY_SUFFIXES.split():
        raise UserError(f"{problem}, or to plain text. If it is plain text already, pass --format text.")
    return FORMATS_BY_SUFFIX.get(suffix, DocumentFormat.text)
