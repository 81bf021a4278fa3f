"""Read pairs from records with one field per language, at the top level or nested under `translation`."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from transformer.data.readers.columns import MAX_COLUMNS, ColumnSelector
from transformer.data.readers.content import SAMPLE_SIZE
from transformer.data.readers.reader import CorpusReader, Pair
from transformer.errors import UserError

_MAX_SEARCHED_RECORDS = 100_000  # a multilingual corpus may start with other languages


def open_records(
    read_records: Callable[[], Iterable[Any]], origin: object, selector: ColumnSelector, files: list[Path]
) -> CorpusReader:
    """`origin` is the path or the dataset name, for messages."""
    labels, sample = _sample_records(_unwrap_records(read_records(), origin), origin, selector)
    if not sample:
        return CorpusReader(list, files)
    selector = selector.adopt_regional_variants(labels, origin)
    rows = [[_format_value(record.get(label)) or "" for label in labels] for record in sample]
    masked_labels = selector.mask_metadata_labels(labels, rows)
    if not all(selector.match_labels(masked_labels)):
        raise selector.make_column_error(origin, labels)
    ignored_labels = set(labels) - set(masked_labels)

    def find_fields(record_labels: tuple[str, ...]) -> list[str | None]:
        matches = selector.match_labels(tuple("" if label in ignored_labels else label for label in record_labels))
        if any(len(indices) > 1 for indices in matches):
            raise selector.make_column_error(origin, record_labels)
        return [record_labels[indices[0]] if indices else None for indices in matches]

    def read_pairs() -> Iterator[Pair]:
        previous_labels, source_field, target_field = None, None, None
        for record_number, record in enumerate(_unwrap_records(read_records(), origin), 1):
            if (record_labels := tuple(record)) != previous_labels:
                previous_labels, (source_field, target_field) = record_labels, find_fields(record_labels)
            source, target = _format_value(record.get(source_field)), _format_value(record.get(target_field))
            if source is None or target is None:
                raise UserError(
                    f"{origin}, record {record_number}: source and target must be strings, not arrays or objects."
                )
            yield source, target

    return CorpusReader(read_pairs, files, selector.list_overrides(labels, masked_labels))


def _unwrap_records(records: Iterable[Any], origin: object) -> Iterator[dict[Any, Any]]:
    for record_number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise UserError(f"{origin}, record {record_number}: expected an object with a field for each language.")
        yield translation if isinstance(translation := record.get("translation"), dict) else record


def _sample_records(
    records: Iterator[dict[str, Any]], origin: object, selector: ColumnSelector
) -> tuple[tuple[str, ...], list[dict[str, Any]]]:
    """Return the first records, and the field names of the records up to the first that has both languages."""
    labels: dict[str, None] = {}  # an ordered set
    sample: list[dict[str, Any]] = []
    found_pair = False
    for record in islice(records, _MAX_SEARCHED_RECORDS):
        labels |= dict.fromkeys(record)
        if len(labels) > MAX_COLUMNS and found_pair:
            break
        if len(labels) > MAX_COLUMNS:
            raise UserError(
                f"{origin} has more than {MAX_COLUMNS:,} field names. Use records with one field per language."
            )
        found_pair = found_pair or all(selector.match_labels(tuple(record)))
        if len(sample) < SAMPLE_SIZE:
            sample.append(record)
        elif found_pair:
            break
    return tuple(labels), sample


def _format_value(value: Any) -> str | None:
    """Return "" for a missing value, which pandas writes as NaN, and None for an array or an object."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    return str(value) if isinstance(value, int | float) else None
