"""Read pairs from the rows of a TSV or CSV file."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from transformer.data.readers.columns import MAX_COLUMNS, ColumnSelector
from transformer.data.readers.content import SAMPLE_SIZE
from transformer.data.readers.delimited import NumberedRows
from transformer.data.readers.reader import CorpusReader, Pair
from transformer.data.readers.table_layout import TableLayout, infer_layout
from transformer.errors import UserError

_CODE_FENCE = "```"


def open_table(read_rows: Callable[[], NumberedRows], path: Path, selector: ColumnSelector) -> CorpusReader:
    def read_nonempty_rows() -> NumberedRows:
        return ((line_number, row) for line_number, row in read_rows() if any(map(str.strip, row)))

    sample = []
    for line_number, row in islice(read_nonempty_rows(), SAMPLE_SIZE):
        if len(row) > MAX_COLUMNS:
            raise UserError(f"{path}, line {line_number}, has {len(row):,} columns. The limit is {MAX_COLUMNS:,}.")
        sample.append(row)
    if not sample:
        return CorpusReader(list, [path])
    if len(sample[0]) == 1 and sample[0][0].startswith(_CODE_FENCE):
        raise UserError(f"{path} starts with a Markdown code fence. Remove the {_CODE_FENCE} lines.")
    layout = infer_layout(sample, path, selector)
    header = sample[layout.data_start - 1] if layout.data_start else None

    def read_pairs() -> Iterator[Pair]:
        return _select_cells(islice(read_nonempty_rows(), layout.data_start, None), header, layout, path, selector)

    skip_counts = +Counter({"above a table's header": layout.data_start - 1})
    return CorpusReader(read_pairs, [path], layout.overrides, skip_counts)


def _select_cells(
    rows: NumberedRows, header: list[str] | None, layout: TableLayout, path: Path, selector: ColumnSelector
) -> Iterator[Pair]:
    (first_column, second_column), column_count = layout.text_columns, layout.column_count
    min_length = max(column_count, first_column + 1, second_column + 1)
    for line_number, row in rows:
        if row == header:  # concatenated files repeat the header
            continue
        if len(row) != column_count or len(row) < min_length:
            _check_irregular_row(row, column_count, f"{path}, line {line_number}", bool(selector.columns))
            row += [""] * (min_length - len(row))
        texts = row[first_column], row[second_column]
        if layout.code_columns:
            matches = selector.match_labels(tuple(row[column] for column in layout.code_columns))
            source, target = (texts[indices[0]] if indices else "" for indices in matches)
            texts = source, target
        yield texts


def _check_irregular_row(row: list[str], column_count: int, location: str, allow_extra_columns: bool) -> None:
    if not allow_extra_columns and any(map(str.strip, row[column_count:])):
        raise UserError(
            f"{location}, has {len(row)} columns but the first row has {column_count}, so a sentence may contain the "
            "delimiter. Fix the line, or ignore extra columns with {path: FILE, columns: [1, 2]}."
        )
    if len(row) < column_count and (row[-1].startswith('"') or row[0].endswith('"')) and "".join(row).count('"') % 2:
        raise UserError(f"{location}, is part of a multi-line cell. Save the table as CSV.")
