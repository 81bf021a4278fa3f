"""Stream the records of Parquet files and Hugging Face datasets, which both arrive as Arrow batches."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformer.config import Corpus
from transformer.data.lines import open_binary
from transformer.data.readers.columns import ColumnSelector
from transformer.data.readers.reader import CorpusReader
from transformer.data.readers.records import open_records
from transformer.errors import UserError

_BATCH_SIZE = 2000
_DEFAULT_SPLITS = {"train": "train", "valid": "validation", "test": "test"}


def _find_json_fields(fields: Iterable[Any]) -> Iterator[tuple[str, ...]]:
    """Yield the key path of each field with Arrow's JSON type, which `datasets` infers if keys vary."""
    import pyarrow

    for field in fields:
        if isinstance(field.type, pyarrow.JsonType):
            yield (field.name,)
        elif pyarrow.types.is_struct(field.type):
            yield from ((field.name, *keys) for keys in _find_json_fields(field.type))


def _convert_batches(batches: Iterable[Any], origin: object) -> Iterator[dict[str, Any]]:
    for batch in batches:
        records = batch.to_pylist()
        for *parent_keys, key in _find_json_fields(batch.schema):
            for parent in records:
                for parent_key in parent_keys:
                    parent = parent[parent_key] if parent else None
                if parent and parent[key] is not None:
                    try:
                        parent[key] = json.loads(parent[key])
                    except (ValueError, RecursionError) as error:
                        raise UserError(f"{origin}: field {key!r} contains invalid JSON ({error}).") from None
        yield from records


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with open_binary(path) as stream:
            yield from _convert_batches(pyarrow.parquet.ParquetFile(stream).iter_batches(_BATCH_SIZE), path)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def open_dataset(name: str, corpus: Corpus, selector: ColumnSelector, split: str, option: str) -> CorpusReader:
    """Open a Hugging Face dataset. `name` is a hub id or a local directory; `option` names the setting in errors."""
    import datasets

    dataset_split = corpus.split or _DEFAULT_SPLITS[split]
    try:
        if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            dataset = datasets.load_from_disk(name)
            if isinstance(dataset, datasets.DatasetDict):
                if dataset_split not in dataset:
                    raise ValueError(f'Unknown split "{dataset_split}". Should be one of {list(dataset)}.')
                dataset = dataset[dataset_split]
        else:
            dataset = datasets.load_dataset(name, corpus.subset, split=dataset_split, revision=corpus.revision)
    except Exception as error:  # the exceptions of `datasets` and of its HTTP client have no common base class
        raise UserError(
            f"{option}: cannot load split {dataset_split!r} of dataset {name} ({type(error).__name__}: {error}). "
            + _suggest_fix(error, name, split)
        ) from None

    def read_records() -> Iterator[dict[str, Any]]:
        return _convert_batches(dataset.with_format("arrow").iter(batch_size=_BATCH_SIZE), name)

    # A slice such as train[:10%] has the same cache files as the full split, so its rows are fingerprinted instead.
    cache_files = [] if "[" in dataset_split else [Path(file["filename"]) for file in dataset.cache_files]
    return open_records(read_records, name, selector, cache_files)


def _suggest_fix(error: Exception, name: str, split: str) -> str:
    """`datasets` raises ValueError or RuntimeError for most causes, so the message identifies them."""
    message = str(error).lower()
    if "scripts are no longer supported" in message:
        return (
            "The dataset has a loading script, which `datasets` does not run. Use its data files directly or, for a "
            "Hub dataset, its Parquet conversion: {hub: NAME, revision: refs/convert/parquet}."
        )
    if "unknown split" in message or "bad split" in message:
        alternative = ", or omit data.valid to hold out part of data.train" if split == "valid" else ""
        return f"The dataset has no such split. Select another with the corpus key `split`{alternative}."
    if "config name is missing" in message or "builderconfig" in message:
        return "Select one of the dataset's configurations with the corpus key `subset`."
    if "revision" in message:
        return "Check the corpus key `revision`."
    if "gated" in message:
        return "Request access on the dataset's page, and log in with `hf auth login`."
    if isinstance(error, PermissionError) or "read-only file system" in message:
        return "Set HF_HOME to a writable directory."
    if Path(name).is_dir():
        return "Check the data files in that directory, or give the path of one file."
    return "Check the dataset name and the network connection, or use local files."
