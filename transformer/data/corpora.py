"""The entry point for training, validation and test sets: resolve a corpus to a reader, and check what it reads."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path

from transformer.config import Corpus, DataConfig, LanguagePair
from transformer.data.demo import generate_demo_pairs
from transformer.data.lines import EncodingError, get_format_suffix
from transformer.data.readers.arrow import open_dataset, read_parquet
from transformer.data.readers.columns import ColumnSelector
from transformer.data.readers.content import (
    SAMPLE_SIZE,
    ContentKind,
    abbreviate_text,
    classify_column,
    describe_columns,
)
from transformer.data.readers.delimited import open_csv, open_tsv
from transformer.data.readers.formats import FORMATS_BY_SUFFIX, FileFormat, detect_format
from transformer.data.readers.json_files import read_json_array, read_json_lines
from transformer.data.readers.parallel import find_language_files, get_path_prefix, open_parallel_corpus, open_side
from transformer.data.readers.reader import CorpusReader, HeldOutSet, Pair
from transformer.data.readers.records import open_records
from transformer.data.readers.tables import open_table
from transformer.data.readers.tmx import open_tmx
from transformer.data.readers.wmt_xml import open_wmt_xml
from transformer.errors import UserError

logger = logging.getLogger(__name__)

_SPLIT_NAMES = {"train": "training", "valid": "validation", "test": "test", "glossary": "glossary", "memory": "memory"}
_HELD_OUT_SPLITS = ("valid", "test")
_MIN_METADATA_FRACTION = 0.9
_EXTENDED_SAMPLE_SIZE = 20_000  # a sorted corpus may start with numbers or URLs
_MAX_LOGGED_CHARACTERS = 200


def open_corpus(corpus: Corpus, languages: DataConfig | LanguagePair, split: str, option: str = "") -> CorpusReader:
    """Return a reader of unnormalized text, after checking that both sides are sentences and logging the first pair.

    `split` is a key of _SPLIT_NAMES. `option` names the setting in errors; the default is data.SPLIT.
    """
    if corpus.monolingual and split != "train":
        raise UserError(f"{option or f'data.{split}'} requires translations, but {corpus} is monolingual.")
    languages = LanguagePair(corpus.source_lang or languages.source_lang, corpus.target_lang or languages.target_lang)
    selector = ColumnSelector(*languages, corpus.columns)
    with _suggest_encoding_key():
        reader = _resolve_corpus(
            corpus, selector, split if split in _HELD_OUT_SPLITS else "train", option or f"data.{split}"
        )

    def read_pairs() -> Iterator[Pair]:
        with _suggest_encoding_key():
            yield from reader.read_pairs()

    # The user's own selection is not questioned, and a glossary can consist of product codes.
    if not (corpus.columns or corpus.monolingual) and split != "glossary":
        check_sentences(read_pairs, str(corpus), allow_numbers=len(reader.files) == 2)
    log_first_pair(read_pairs(), split, str(corpus), languages)
    overrides = (*reader.overrides, f"encoding {corpus.encoding}") if corpus.encoding else reader.overrides
    return replace(reader, read_pairs=read_pairs, overrides=overrides)


def check_sentences(read_pairs: Callable[[], Iterable[Pair]], origin: str, allow_numbers: bool) -> None:
    """Refuse a corpus in which nearly all of one side is metadata.

    `allow_numbers` accepts numbers and identifiers other than row numbers, such as the digit strings of a toy task.
    """
    allowed_kinds = {ContentKind.TEXT, *((ContentKind.NUMBER, ContentKind.IDENTIFIER) if allow_numbers else ())}
    for sample_size in (SAMPLE_SIZE, _EXTENDED_SAMPLE_SIZE):
        pairs = list(islice(read_pairs(), sample_size))
        kinds = [classify_column((pair[side] for pair in pairs), _MIN_METADATA_FRACTION) for side in (0, 1)]
        if allowed_kinds.issuperset(kinds):
            return
    side = int(kinds[0] in allowed_kinds)
    raise UserError(
        f"{origin}: the {('source', 'target')[side]} side consists of {kinds[side]}, not sentences. Selected:"
        f"{describe_columns(pairs[:SAMPLE_SIZE])}\nCheck the files and the languages. To select or confirm the "
        "columns, set the corpus key columns: [SOURCE, TARGET]."
    )


def log_first_pair(pairs: Iterable[Pair], split: str, origin: str, languages: LanguagePair) -> None:
    """Log a sample, so that the user can detect wrong columns or swapped languages."""
    sample = list(islice(pairs, SAMPLE_SIZE))
    if pair := next((pair for pair in sample if all(map(str.strip, pair))), sample[0] if sample else None):
        labels = (languages.source_lang or "source", languages.target_lang)
        sides = (
            f"\n    {label}: {abbreviate_text(text, _MAX_LOGGED_CHARACTERS)}"
            for label, text in zip(labels, pair, strict=True)
            if text
        )
        logger.info(f"First {_SPLIT_NAMES[split]} pair of {origin}:{''.join(sides)}")


def log_skipped_rows(skip_counts: Counter[str], origin: str) -> None:
    for reason, count in skip_counts.items():
        logger.info(f"{origin}: skipped {count:,} {reason}.")


def read_held_out_pairs(config: DataConfig, split: str) -> HeldOutSet:
    """Return all pairs of the "valid" or "test" split, unfiltered."""
    corpora: list[Corpus] = getattr(config, split)
    held_out: HeldOutSet = {}
    for corpus in corpora:
        reader = open_corpus(corpus, config, split)
        held_out.setdefault(config.get_direction(corpus), []).extend(reader.read_pairs())
        log_skipped_rows(reader.skip_counts, str(corpus))
    for corpus in corpora:
        if not any(source.strip() and target.strip() for source, target in held_out[config.get_direction(corpus)]):
            raise UserError(f"data.{split} ({corpus}) contains no pairs. Use another corpus, or omit the key.")
    return held_out


@contextmanager
def _suggest_encoding_key() -> Iterator[None]:
    try:
        yield
    except EncodingError as error:
        raise UserError(
            f"{error} To read another encoding, set the corpus key `encoding`: {{path: FILE, encoding: utf-16}} for "
            "Excel's Unicode Text, or cp1252 for its CSV on Western European Windows."
        ) from None


def _resolve_corpus(corpus: Corpus, selector: ColumnSelector, split: str, option: str) -> CorpusReader:
    if corpus.monolingual:
        text_path = Path(corpus.monolingual).expanduser()
        side = open_side(text_path, 0, selector, corpus.encoding)
        return CorpusReader(
            lambda: zip(side.read_segments(), repeat("")), [text_path], side.overrides, side.skip_counts
        )
    if corpus.demo:
        records = [{"en": english, "de": german} for english, german in generate_demo_pairs(corpus.demo)]
        return open_records(lambda: records, "the demo corpus", selector, [])
    if corpus.hub:
        return open_dataset(corpus.hub, corpus, selector, split, option)
    if corpus.source and corpus.target:
        source_file, target_file = (Path(name).expanduser() for name in (corpus.source, corpus.target))
        return open_parallel_corpus(source_file, target_file, selector, corpus.encoding)
    path = Path(corpus.path or "").expanduser()
    has_known_suffix = path.is_file() and get_format_suffix(path) in FORMATS_BY_SUFFIX
    if has_known_suffix and (reader := _open_file(path, selector, corpus.encoding)):
        return reader
    source_path, target_path = find_language_files(path, selector)
    if source_path and target_path:
        return open_parallel_corpus(source_path, target_path, selector, corpus.encoding)
    if path.is_dir():
        return open_dataset(str(path), corpus, selector, split, option)
    if path.is_file():
        if not path.stat().st_size:
            raise UserError(f"{option}: {path} is empty. Export or download it again.")
        if reader := _open_file(path, selector, corpus.encoding):
            return reader
        if prefix := get_path_prefix(path, ColumnSelector(selector.source_lang, selector.target_lang)):
            raise UserError(f"{path} is one side of a parallel corpus. Use the path prefix: {option}={prefix}")
    if source_path or target_path:
        found = f"only {source_path or target_path}"
    else:
        found = "an unknown format, or one language only" if path.exists() else "neither"
    raise UserError(
        f"{option}: expected {path}.{selector.source_lang or 'SOURCE'} and {path}.{selector.target_lang}, or a single "
        f"file ({', '.join(FORMATS_BY_SUFFIX)}, WMT .xml), but found {found}. Use the path prefix without the language "
        "suffix, {source: FILE, target: FILE}, or {hub: NAME} for a Hugging Face dataset."
    )


def _open_file(path: Path, selector: ColumnSelector, encoding: str | None) -> CorpusReader | None:
    """Return None if `path` is not in a format that holds both languages."""
    file_format = detect_format(path, encoding)
    if file_format == FileFormat.TEXT and get_format_suffix(path) == ".txt":
        file_format = FileFormat.TSV
    match file_format:
        case FileFormat.TSV:
            return open_table(open_tsv(path, selector, encoding), path, selector)
        case FileFormat.CSV:
            return open_table(open_csv(path, selector, encoding), path, selector)
        case FileFormat.JSON_LINES:
            return open_records(lambda: read_json_lines(path, encoding), path, selector, [path])
        case FileFormat.JSON_ARRAY:
            return open_records(lambda: read_json_array(path, encoding), path, selector, [path])
        case FileFormat.PARQUET:
            return open_records(lambda: read_parquet(path), path, selector, [path])
        case FileFormat.TMX:
            return open_tmx(path, selector, encoding)
        case FileFormat.WMT_XML:
            return open_wmt_xml(path, selector, encoding)
    return None
