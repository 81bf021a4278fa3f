"""The blocking work behind /translate and /translate_file."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path, PureWindowsPath
from shutil import copyfileobj
from typing import Any

from transformer.data.lines import read_lines
from transformer.documents.document import DocumentWarning
from transformer.documents.formats import FORMATS_BY_SUFFIX, DocumentFormat, select_format
from transformer.documents.html import HtmlDocument
from transformer.documents.languages import DocumentLanguages
from transformer.documents.loader import load_document
from transformer.documents.plain_text import translate_stream
from transformer.errors import UserError
from transformer.server.models import ModelRegistry
from transformer.server.schemas import Detection, DirectedRequest, FileRequest, TranslateRequest, TranslateResponse
from transformer.translation.documents import translate_document
from transformer.translation.results import Translation, combine_n_best
from transformer.translation.translator import Translator

FILE_SUFFIXES = [".txt", *FORMATS_BY_SUFFIX]
_MAX_DETECTED_TEXTS = 200
_MAX_FILE_WARNINGS = 100
_MAX_FILE_NAME_CHARACTERS = 200


@dataclass
class _TextResult:
    text: str
    warnings: list[str] = field(default_factory=list)
    alignment: list[tuple[int, int]] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TranslatedFile:
    name: str
    content: bytes
    warnings: list[str]


def _select_translator(
    registry: ModelRegistry, request: DirectedRequest, texts: Iterator[str]
) -> tuple[Translator | None, Detection | None]:
    """`texts` is read only for source=auto."""
    target = registry.resolve_code(request.target)
    if request.source.lower() != "auto":
        return registry.get_translator(registry.resolve_code(request.source), target), None
    detection = registry.detect_source(islice(texts, _MAX_DETECTED_TEXTS), target)
    return registry.get_translator(detection.language, target), detection


def _join_lines(lines: list[str], translations: list[Translation]) -> _TextResult:
    result = _TextResult("\n".join(translation.text for translation in translations))
    result.warnings = list(dict.fromkeys(warning for translation in translations for warning in translation.warnings))
    source_offset = target_offset = 0
    for line, translation in zip(lines, translations, strict=True):
        result.alignment += [(source_offset + i, target_offset + j) for i, j in translation.alignment]
        source_offset += len(line.split())
        target_offset += len(translation.text.split())
    return result


def _translate_plain_texts(translator: Translator, request: TranslateRequest) -> list[_TextResult]:
    line_lists = [text.split("\n") for text in request.texts]
    translations = translator.stream_results(chain(*line_lists), align=request.alignment)
    results = [_join_lines(lines, list(islice(translations, len(lines)))) for lines in line_lists]
    if count := request.alternatives:  # from a second search, so that they do not change the best translation
        n_best_lists = translator.n_best(chain(*line_lists), count + 1)
        for lines, result in zip(line_lists, results, strict=True):
            parts = [part for n_best in islice(n_best_lists, len(lines)) for part in ([Translation("\n")], n_best)]
            result.alternatives = [x.text for x in combine_n_best(parts[1:], count + 1) if x.text != result.text][
                :count
            ]
    return results


def _parse_html_texts(texts: list[str], languages: DocumentLanguages) -> Iterator[HtmlDocument]:
    return (HtmlDocument(text.encode(), f"Text {number}", languages) for number, text in enumerate(texts, 1))


def _translate_html_texts(translator: Translator, request: TranslateRequest) -> list[_TextResult]:
    info = translator.model.info
    documents = list(_parse_html_texts(request.texts, DocumentLanguages(info.source_lang, info.target_lang)))
    translations = translator.translate_units(unit for document in documents for unit in document.extract_units())
    results = []
    for document in documents:
        text = document.render_translations(islice(translations, len(document.contents))).decode()
        results.append(_TextResult(text, list(dict.fromkeys(warning.message for warning in document.warnings))))
    return results


def translate_texts(registry: ModelRegistry, request: TranslateRequest) -> TranslateResponse:
    texts = iter(request.texts)
    if request.format == "html":
        documents = _parse_html_texts(request.texts, DocumentLanguages("und", request.target))
        texts = (unit.text for document in documents for unit in document.extract_units())
    translator, detection = _select_translator(registry, request, texts)
    if translator:
        results = (_translate_html_texts if request.format == "html" else _translate_plain_texts)(translator, request)
    else:
        results = list(map(_TextResult, request.texts))
    columns: dict[str, list[Any] | None] = {
        "translatedText": [result.text for result in results],
        "warnings": [result.warnings for result in results],
        "detectedLanguage": [detection] * len(results) if detection else None,
        "alternatives": [result.alternatives for result in results] if request.alternatives else None,
        "alignment": [result.alignment for result in results] if request.alignment else None,
    }
    is_single = isinstance(request.q, str)
    return TranslateResponse.model_validate({key: x[0] if x and is_single else x for key, x in columns.items()})


def _read_file_texts(path: Path, target: str) -> Iterator[str]:
    if (document_format := select_format(path)) is DocumentFormat.text:
        yield from read_lines(path)
    else:
        document = load_document(path, document_format, DocumentLanguages("und", target))
        yield from (unit.text for unit in document.extract_units())


def _translate_text_file(translator: Translator, input_path: Path, output_path: Path) -> list[DocumentWarning]:
    """`translate_document` only logs the warnings of plain text."""
    warnings: list[DocumentWarning] = []

    def translate_lines(lines: Iterable[str]) -> Iterator[str]:
        for number, translation in enumerate(translator.stream_results(lines), 1):
            warnings.extend(DocumentWarning(f"line {number}", message) for message in translation.warnings)
            yield translation.text

    translate_stream(translate_lines, None, input_path, output_path)
    return warnings


def translate_upload(registry: ModelRegistry, request: FileRequest) -> TranslatedFile:
    """The upload's name is only ever text: it names no file on the server."""
    name = PureWindowsPath((request.file.filename or "")[-_MAX_FILE_NAME_CHARACTERS:])  # splits at either slash
    if name.suffix.lower() not in FILE_SUFFIXES:
        raise UserError(f"{name.name!r} is not a supported file. The suffixes are {' '.join(FILE_SUFFIXES)}.")
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = (Path(directory, stem + name.suffix.lower()) for stem in ("input", "output"))
        with input_path.open("wb") as stream:
            copyfileobj(request.file.file, stream)
        try:
            translator, _ = _select_translator(registry, request, _read_file_texts(input_path, request.target))
            if not translator:
                raise UserError(f"{name.name} is in {request.target} already. Set another source or target.")
            is_text = select_format(input_path) is DocumentFormat.text
            warnings = (_translate_text_file if is_text else translate_document)(translator, input_path, output_path)
        except UserError as error:
            raise UserError(str(error).replace(str(input_path), name.name)) from None
        suffix = ".po" if name.suffix.lower() == ".pot" else name.suffix
        messages = [f"{warning.location}: {warning.message}" for warning in warnings[:_MAX_FILE_WARNINGS]]
        if len(warnings) > _MAX_FILE_WARNINGS:
            messages.append(f"and {len(warnings) - _MAX_FILE_WARNINGS:,} more")
        return TranslatedFile(
            f"{name.stem}.{registry.resolve_code(request.target)}{suffix}", output_path.read_bytes(), messages
        )
