"""Translates a file with the adapter for its format."""

import logging
import math
import os
from collections.abc import Iterator
from itertools import batched

from tqdm import tqdm

from transformer.documents.document import Document, DocumentWarning
from transformer.documents.formats import DocumentFormat, select_format
from transformer.documents.languages import DocumentLanguages
from transformer.documents.loader import load_document
from transformer.documents.plain_text import translate_stream
from transformer.documents.streams import check_output_is_not_input, resolve_stream_path
from transformer.text.units import TextUnit, UnitTranslation
from transformer.translation.directions import get_selected_direction
from transformer.translation.results import log_warnings
from transformer.translation.translator import Translator

logger = logging.getLogger(__name__)
_MIN_CHUNK_UNITS, _PROGRESS_STEP_COUNT = 1000, 20  # smaller chunks batch less efficiently


def translate_document(
    translator: Translator,
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    format: str = "auto",
    beam: int | None = None,
    batch_size: int | None = None,
) -> list[DocumentWarning]:
    """Translate the file at `input_path`, and write a file of the same format to `output_path`, atomically.

    `format` is a value of the CLI's --format; "auto" selects it by suffix. A path of "-" is stdin or stdout. The
    warnings are also logged, unless `translator.quiet`. Those of plain text, which may be of any size, are only logged.
    """
    source_path, target_path = resolve_stream_path(input_path), resolve_stream_path(output_path)
    document_format = select_format(source_path, format)
    if document_format is DocumentFormat.text:
        translate_stream(lambda lines: translator.stream(lines, beam, batch_size), None, source_path, target_path)
        return []
    check_output_is_not_input(source_path, target_path)
    languages = DocumentLanguages(*get_selected_direction(translator.model, "A document"))
    document = load_document(source_path, document_format, languages)
    document.write_translations(_translate_units(translator, document, beam, batch_size), target_path)
    if not translator.quiet:
        log_warnings(f"{document.name},", ((x.location, x.message) for x in document.warnings))
        if not document.contents:
            logger.warning(f"{document.name} has no text that needs translation.")
    return document.warnings


def _translate_units(
    translator: Translator, document: Document, beam: int | None, batch_size: int | None
) -> Iterator[UnitTranslation]:
    """Translate each distinct unit once, in chunks, because the translator yields nothing until a chunk is complete."""
    units = list(document.extract_units())
    translations: dict[TextUnit, UnitTranslation] = {}
    distinct_units = list(dict.fromkeys(units))
    chunk_size = max(_MIN_CHUNK_UNITS, math.ceil(len(distinct_units) / _PROGRESS_STEP_COUNT))
    is_disabled = True if translator.quiet else None  # None: unless stderr is a terminal
    with tqdm(desc="Translating", total=len(distinct_units), unit=" units", disable=is_disabled) as progress_bar:
        for chunk in batched(distinct_units, chunk_size):
            translations.update(zip(chunk, translator.translate_units(chunk, beam, batch_size), strict=True))
            progress_bar.update(len(chunk))
    yield from map(translations.__getitem__, units)
