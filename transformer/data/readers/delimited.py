"""Split TSV and CSV files into rows of cells."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from transformer.data.lines import MAX_LINE_BYTES, read_record_lines
from transformer.data.readers.columns import MAX_COLUMNS, ColumnSelector
from transformer.data.readers.content import SAMPLE_SIZE
from transformer.data.readers.table_layout import HEADER_SEARCH_ROWS
from transformer.errors import UserError

logger = logging.getLogger(__name__)

type NumberedRows = Iterator[tuple[int, list[str]]]  # (number of the row's first line, cells)

_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_UNQUOTED_NUMBER = re.compile(r"[-+.\d]*")
_QUOTING_SAMPLE_LINES = 20_000
_MAX_UNMATCHED_CELL_LINES = 50  # for a multi-line cell in a row whose other cells have one line
_MAX_PROSE_LINES = 4
_MIN_ROW_FRACTION = 0.8  # of the lines of such a cell


def open_tsv(path: Path, selector: ColumnSelector, encoding: str | None) -> Callable[[], NumberedRows]:
    # csv.reader is unsuitable: a sentence that starts with an unmatched quote would consume the following rows.
    sample_lines = list(islice(read_record_lines(path, encoding), SAMPLE_SIZE))
    if not any("\t" in line for line in sample_lines):
        for delimiter in ",;|":
            if _score_delimiter(path, selector, encoding, delimiter)[0]:  # a CSV file with another suffix
                return open_csv(path, selector, encoding)
    sample_cells = (cell for line in sample_lines for cell in line.split("\t"))
    all_quoted = all(_QUOTED_CELL.fullmatch(cell) or _UNQUOTED_NUMBER.fullmatch(cell) for cell in sample_cells)
    # The quotes around a cell are syntax if it contains one of these strings. Otherwise they are part of the text.
    quoted_separators = set() if all_quoted else _find_quoted_separators(path, encoding)
    quoting_triggers = [""] if all_quoted else ['""', *quoted_separators]
    if quoted_separators:
        logger.warning(
            f"{path} is quoted like an Excel export, so the quotes around cells that contain "
            f"{' or '.join(map(repr, sorted(quoted_separators)))} are removed. To keep them, use two files."
        )

    def unquote_cell(cell: str) -> str:
        if _QUOTED_CELL.fullmatch(cell) and any(trigger in cell for trigger in quoting_triggers):
            return cell[1:-1].replace('""', '"')
        return cell

    def read_rows() -> NumberedRows:
        for line_number, line in enumerate(read_record_lines(path, encoding), 1):
            cells = line.split("\t")
            yield line_number, list(map(unquote_cell, cells)) if '"' in line else cells

    return read_rows


def _find_quoted_separators(path: Path, encoding: str | None) -> set[str]:
    """Return the list separators for which the file follows the quoting of Excel's tab-separated export.

    Excel quotes a cell if and only if it contains a quote or the list separator, a comma or a semicolon.
    """
    candidates, quoted_separators = {",", ";"}, set()
    for line in islice(read_record_lines(path, encoding), _QUOTING_SAMPLE_LINES):
        for cell in line.split("\t") if '"' in line else [line]:
            separators = {separator for separator in candidates if separator in cell}
            if '"' not in cell:
                candidates -= separators
            elif not _QUOTED_CELL.fullmatch(cell):
                return set()
            else:
                quoted_separators |= separators
                if '""' not in cell:
                    candidates = separators
        if not candidates:
            break
    return candidates & quoted_separators


def open_csv(path: Path, selector: ColumnSelector, encoding: str | None) -> Callable[[], NumberedRows]:
    # Raise encoding and line-ending errors here, because _score_delimiter suppresses them.
    next(islice(read_record_lines(path, encoding), SAMPLE_SIZE, None), None)
    scores = {delimiter: _score_delimiter(path, selector, encoding, delimiter) for delimiter in ",;\t|"}
    best, second_best, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    if scores[best] == scores[second_best] and scores[best][1]:
        raise UserError(
            f"{path} has an ambiguous delimiter: {best!r} or {second_best!r}. Add a header row with the language codes."
        )
    return lambda: _parse_csv(path, encoding, best, check_quotes=True)


def _parse_csv(path: Path, encoding: str | None, delimiter: str, check_quotes: bool = False) -> NumberedRows:
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = (line.replace("\r", " ") + "\n" for line in read_record_lines(path, encoding))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line_number = 1  # the first line of the current row
    column_count = 0  # of the latest non-empty row
    try:
        for row in reader:
            is_multiline = reader.line_num > line_number
            if check_quotes and is_multiline and _has_consumed_rows(row, delimiter, column_count or len(row)):
                raise csv.Error(f"a quote opens a cell that consumes the rows up to line {reader.line_num}")
            yield line_number, row
            line_number, column_count = reader.line_num + 1, len(row) or column_count
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: {error}. Quote the cell, and escape the quotes in it by doubling them."
        ) from None


def _has_consumed_rows(row: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether a multi-line `row` is several rows, joined by two quotes that belong to the text."""
    if sum("\n" in cell for cell in row) > 1:
        return False  # a translation has line breaks on both sides
    lines = [line for line in delimiter.join(row).split("\n") if line.strip()]
    if len(lines) > _MAX_UNMATCHED_CELL_LINES:
        return True
    # In a few lines of prose, the count can match by chance. There, a space or a line break follows the character.
    pattern = re.escape(delimiter) + ("(?! |$)" if len(lines) <= _MAX_PROSE_LINES else "")
    row_count = sum(len(re.findall(pattern, line)) == column_count - 1 for line in lines)
    return column_count > 1 and len(lines) > 1 and row_count > _MIN_ROW_FRACTION * len(lines)


def _score_delimiter(path: Path, selector: ColumnSelector, encoding: str | None, delimiter: str) -> tuple[bool, int]:
    """Return whether `delimiter` yields a header, and how many sampled rows have the most common column count."""
    rows: list[list[str]] = []
    with suppress(UserError):  # raised again when the file is parsed, if this delimiter is selected
        rows.extend(row for _, row in islice(_parse_csv(path, encoding, delimiter), SAMPLE_SIZE) if any(row))
    column_counts = Counter(len(row) for row in rows if len(row) > 1)
    has_header = any(all(selector.match_labels(tuple(row[:MAX_COLUMNS]))) for row in rows[:HEADER_SEARCH_ROWS])
    return has_header, max(column_counts.values(), default=0)
