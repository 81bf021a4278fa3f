"""Infer a table's header row and its source and target columns from a sample of its rows."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from transformer.data.readers.columns import ColumnSelector
from transformer.data.readers.content import ContentKind, classify_column, classify_value, get_column, is_language_code
from transformer.errors import UserError
from transformer.text.languages import identify_language, matches_language

logger = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 10  # title rows may precede the header
_BARE_WORD = re.compile(r"[\w-]+", re.ASCII)
_SENTENCE_END = (".", "!", "?", "。")
_NAME_SEPARATOR = re.compile(r"[\W\d_]+")
_NAME_CONNECTOR = re.compile(r"to|[A-Z]{2}|[A-Z][a-z]{3}")  # de-to-en, de_DE-en_US, deu_Latn-eng_Latn

type Rows = list[list[str]]


@dataclass(frozen=True)
class TableLayout:
    text_columns: tuple[int, int]  # source and target; or, with `code_columns`, in the order of the file
    column_count: int
    data_start: int = 0  # the index of the first row after the header
    code_columns: tuple[int, int] | None = None  # the columns that give the languages of `text_columns` in each row
    overrides: tuple[str, ...] = ()  # see CorpusReader


def infer_layout(rows: Rows, path: Path, selector: ColumnSelector) -> TableLayout:
    """`rows` is the first non-empty rows of `path`."""
    if max(map(len, rows)) == 1:
        raise UserError(
            f"{path} has one column, but a corpus needs two columns. Separate them with tabs, or use the suffix .csv "
            "for commas or semicolons. For one file per language, use {source: FILE, target: FILE}."
        )
    if selector.columns and all(column.isdecimal() for column in selector.columns):
        source_column, target_column = (int(column) - 1 for column in selector.columns)
        if not all(0 <= column < max(map(len, rows)) for column in (source_column, target_column)):
            raise selector.make_column_error(path, rows=rows)
        language_selector = ColumnSelector(selector.source_lang, selector.target_lang)
        has_header = all(language_selector.match_labels(tuple(rows[0]))) and not _has_code_columns(rows)
        return TableLayout((source_column, target_column), len(rows[0]), int(has_header))
    if selector.columns or not _has_code_columns(rows):
        for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
            if layout := _match_header(rows, index, selector.adopt_regional_variants(row, path)):
                if not selector.columns:
                    _check_header_is_not_a_pair(rows, layout, path)
                return layout
        if selector.columns or _is_other_header(rows[0], selector):
            raise selector.make_column_error(path, rows=rows)
    return _infer_headerless_layout(rows, path, selector)


def _match_header(rows: Rows, index: int, selector: ColumnSelector) -> TableLayout | None:
    header = rows[index]
    if not any(selector.match_labels(tuple(header))):
        return None
    labels = selector.mask_metadata_labels(header, rows[index + 1 :])
    source_indices, target_indices = selector.match_labels(labels)
    if not len(source_indices) == len(target_indices) == 1:
        return None
    overrides = selector.list_overrides(header, labels)
    return TableLayout((source_indices[0], target_indices[0]), len(header), index + 1, overrides=overrides)


def _check_header_is_not_a_pair(rows: Rows, layout: TableLayout, path: Path) -> None:
    """Among interface strings, "English" and "Deutsch" can be a pair. A title row rarely has text in both columns."""
    *rows_above, header = (
        [row[i].strip() for i in layout.text_columns if i < len(row)] for row in rows[: layout.data_start]
    )

    def is_pair(cells: list[str]) -> bool:
        return len(cells) == 2 and all(
            cell and cell[-1] != ":" and classify_value(cell) == ContentKind.TEXT for cell in cells
        )

    if rows_above and all(map(is_pair, rows_above)) and not any(map(is_language_code, header)):
        numbers = [column + 1 for column in layout.text_columns]
        raise UserError(
            f"{path}: row {layout.data_start}, {header}, could be a header or a pair, because the rows above it are "
            f"pairs. Set the corpus key columns: {numbers} to read every row, or columns: {header} to skip those rows."
        )


def _has_code_columns(rows: Rows) -> bool:
    """Return whether the language codes in the first row are data, as in `eng, deu, Hello., Hallo.`."""
    code_columns = [index for index, cell in enumerate(rows[0]) if is_language_code(cell.strip())]
    if len(rows) == 1:
        return bool(code_columns) and sum(cell.endswith(_SENTENCE_END) for cell in rows[0]) > 1
    return len(rows[0]) > 2 and any(
        classify_column(get_column(rows[1:], index)) == ContentKind.LANGUAGE_CODE
        and rows[0][index] in get_column(rows[1:], index)
        for index in code_columns
    )


def _is_other_header(row: list[str], selector: ColumnSelector) -> bool:
    """Return whether `row` is a partial or ambiguous header, or one that names two other languages."""
    matches = selector.match_labels(tuple(row))
    languages = {identify_language(cell) for cell in row if not cell.istitle() or len(cell) > 3} - {None}
    return any(matches if selector.source_lang else matches[1:]) or len(languages) > 1


def _infer_headerless_layout(rows: Rows, path: Path, selector: ColumnSelector) -> TableLayout:
    columns = {index: values for index in range(len(rows[0])) if "".join(values := get_column(rows, index)).strip()}
    kinds = {index: classify_column(values[1:] or values) for index, values in columns.items()}
    if len(columns) == 2:  # short words such as "no" and "it" resemble codes; the entry point checks these columns
        kinds = {
            index: ContentKind.TEXT if kind == ContentKind.LANGUAGE_CODE else kind for index, kind in kinds.items()
        }
    code_columns = [index for index, kind in kinds.items() if kind == ContentKind.LANGUAGE_CODE]
    text_columns = [index for index, kind in kinds.items() if kind == ContentKind.TEXT]
    if len(varied_columns := [index for index in text_columns if not _is_category(columns[index])]) >= 2:
        text_columns = varied_columns

    default_columns = list(columns)[:2]
    if text_columns[:2] == default_columns:  # later columns, such as an attribution, are ignored
        is_ambiguous = len(text_columns) < 2 or _has_key_column([columns[index] for index in text_columns])
    else:
        has_unknown_header = any(
            classify_value(columns[index][0]) == ContentKind.TEXT and columns[index][0].strip()
            for index, kind in kinds.items()
            if kind not in (ContentKind.TEXT, ContentKind.LANGUAGE_CODE)
        )
        is_ambiguous = len(text_columns) != 2 or has_unknown_header or len(code_columns) not in (0, 2)
    if is_ambiguous:
        raise selector.make_column_error(path, rows=rows)

    first, second = text_columns[:2]
    if not (rows[0][first].strip() and rows[0][second].strip()):
        logger.warning(
            f"The first row of {path} has one side only, and is read as a pair. If it is a title, remove it."
        )
    if len(code_columns) == 2:
        code_pairs = zip(*(columns[index] for index in code_columns), strict=True)
        matches = [selector.match_labels(codes) for codes in code_pairs]
        if not any(map(all, matches)):
            raise selector.make_column_error(path, rows=rows)
        is_default = [first, second] == default_columns and all(match == ([0], [1]) for match in matches)
        logger.info(
            f"{path} has no header: columns {first + 1} and {second + 1} are text, in the languages that "
            f"columns {code_columns[0] + 1} and {code_columns[1] + 1} give."
        )
        overrides = () if is_default else ("language code columns",)
        return TableLayout((first, second), len(rows[0]), 0, (code_columns[0], code_columns[1]), overrides)
    is_reversed = _is_reversed_in_file_name(path, selector)
    source, target = (second, first) if is_reversed else (first, second)
    logger.info(
        f"{path} has no header: column {source + 1} is read as {selector.source_lang or 'the source'} and column "
        f"{target + 1} as {selector.target_lang}{', following the order in the file name' if is_reversed else ''}. "
        "To override this, set columns: [SOURCE, TARGET]."
    )
    overrides = () if [source, target] == default_columns else (f"columns {source} {target}",)
    return TableLayout((source, target), len(rows[0]), overrides=overrides)


def _is_category(values: list[str]) -> bool:
    """Return whether a column repeats a few values, such as the name of a domain."""
    return len(values) >= 3 and len(set(values)) <= max(1, len(values) // 10)


def _has_key_column(text_columns: list[list[str]]) -> bool:
    """Return whether one of the first two columns has single words, while two other columns have sentences."""
    is_key = [all(map(_BARE_WORD.fullmatch, filter(None, values))) for values in text_columns]
    return any(is_key[:2]) and is_key.count(False) >= 2


def _is_reversed_in_file_name(path: Path, selector: ColumnSelector) -> bool:
    """Return whether the name gives the target language first, as `europarl.de-en.tsv` does for en to de."""

    def get_role(word: str) -> str:
        is_target = matches_language(word, selector.target_lang)
        if selector.source_lang:
            is_source = matches_language(word, selector.source_lang)
        else:
            is_source = not is_target and word != "to" and bool(identify_language(word))
        if is_source != is_target:
            return "s" if is_source else "t"
        return "" if _NAME_CONNECTOR.fullmatch(word) else "-"

    roles = "".join(map(get_role, _NAME_SEPARATOR.split(path.name)))
    if "ts" in roles and "st" in roles:
        raise UserError(
            f"{path} has no header, and its name gives the languages in both orders. "
            "Select the columns by number: {path: FILE, columns: [SOURCE, TARGET]}."
        )
    return "ts" in roles
