"""Read a corpus that has one file per language, and find those files from a path prefix."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path

from transformer.data.lines import DECOMPRESSORS, get_format_suffix, read_record_lines
from transformer.data.readers.columns import ColumnSelector
from transformer.data.readers.content import SAMPLE_SIZE
from transformer.data.readers.formats import FORMATS_BY_SUFFIX, FileFormat, detect_format
from transformer.data.readers.markup import read_segment_xml, read_sgml
from transformer.data.readers.reader import CorpusReader, Pair
from transformer.data.readers.tmx import open_tmx
from transformer.data.readers.wmt_xml import open_wmt_xml
from transformer.errors import UserError

# What follows the prefix in a file name. Group 1 is the language.
_LANGUAGE_SUFFIX = re.compile(r"(?:-src|-ref)?\.([\w-]+)(?:\.(?:sgml?|xml|txt))?(?:\.(?:gz|bz2|xz))?$", re.IGNORECASE)
# IWSLT's train.tags.* files have these lines between the talks. Titles and descriptions are translated text.
_TALK_MARKER = re.compile(r"\s*(?:<talkid>\s*\d+\s*</talkid>|<url>\s*https?://\S*ted\.com\S*\s*</url>)\s*")
_TALK_METADATA = re.compile(r"\s*</?(?:url|talkid|keywords|speaker|reviewer|translator|doc|transcript)\b[^<>]*>")
_TALK_TEXT = re.compile(r"\s*<(title|description)>(.*)</\1>\s*")
_TALK_METADATA_REASON = "with IWSLT talk metadata"


@dataclass(frozen=True)
class SideReader:
    """The segments of one language. The fields correspond to those of `CorpusReader`."""

    read_segments: Callable[[], Iterator[str]]
    overrides: tuple[str, ...] = ()
    skip_counts: Counter[str] = field(default_factory=Counter)
    read_references: Callable[[], list[list[str]]] | None = None


def open_side(
    path: Path, side: int, selector: ColumnSelector, encoding: str | None = None, keep_metadata: bool = False
) -> SideReader:
    """Open the source (`side` 0) or target (`side` 1) file. A multilingual XML file gives that side's language."""
    file_format = detect_format(path, encoding)
    if file_format in (FileFormat.TMX, FileFormat.WMT_XML):
        corpus = (open_tmx if file_format == FileFormat.TMX else open_wmt_xml)(path, selector, encoding, (side,))
        return SideReader(
            lambda: (pair[side] for pair in corpus.read_pairs()),
            (file_format,),
            corpus.skip_counts,
            corpus.read_references,
        )
    if file_format == FileFormat.SEGMENT_XML:
        return SideReader(lambda: read_segment_xml(path, encoding), (file_format,))
    if file_format == FileFormat.SGML:
        return SideReader(lambda: read_sgml(path, encoding))
    if _has_columns(path, file_format, encoding):
        raise UserError(
            f"{path} is a {file_format} corpus, not one sentence per line. Give it as the whole corpus: "
            "{path: FILE} in a config, or --corpus FILE for evaluate."
        )
    skip_counts: Counter[str] = Counter()

    def read_segments() -> Iterator[str]:
        lines = read_record_lines(path, encoding)
        sample = list(islice(lines, SAMPLE_SIZE))
        if keep_metadata or not any(map(_TALK_MARKER.fullmatch, sample)):
            return chain(sample, lines)
        return _remove_talk_metadata(chain(sample, lines), skip_counts)

    return SideReader(read_segments, skip_counts=skip_counts)


def _has_columns(path: Path, file_format: FileFormat, encoding: str | None) -> bool:
    if file_format in (FileFormat.TSV, FileFormat.CSV) and path.is_file():  # may be a spreadsheet with one column
        lines = [line for line in islice(read_record_lines(path, encoding), SAMPLE_SIZE) if line.strip()]
        delimiter = re.compile(r"\t" if file_format == FileFormat.TSV else r"\t|[,;|](?! |$)")
        return sum(bool(delimiter.search(line)) for line in lines) > len(lines) / 2
    if file_format == FileFormat.JSON_LINES:  # with a suffix such as .en, JSON objects are the text to translate
        return get_format_suffix(path) in FORMATS_BY_SUFFIX
    return file_format in (FileFormat.JSON_ARRAY, FileFormat.PARQUET)


def _remove_talk_metadata(lines: Iterator[str], skip_counts: Counter[str]) -> Iterator[str]:
    skip_counts.clear()
    for line in lines:
        if "<" not in line:
            yield line
        elif _TALK_METADATA.match(line):
            skip_counts[_TALK_METADATA_REASON] += 1
        else:
            yield match[2].strip() if (match := _TALK_TEXT.fullmatch(line)) else line


def open_parallel_corpus(
    source_path: Path,
    target_path: Path,
    selector: ColumnSelector,
    encoding: str | None = None,
    keep_metadata: bool = False,
) -> CorpusReader:
    """Open two aligned files. With `keep_metadata`, each line of two text files yields a pair."""
    paths = [source_path, target_path]
    source, target = (open_side(path, side, selector, encoding, keep_metadata) for side, path in enumerate(paths))

    def read_pairs() -> Iterator[Pair]:
        rows = zip_longest(source.read_segments(), target.read_segments())
        for row_index, row in enumerate(rows):
            if None not in row:
                yield row
                continue
            remainder_count, has_text = 0, False
            for source_text, target_text in chain([row], rows):
                remainder_count += 1
                has_text = has_text or bool((source_text or target_text or "").strip())
            if has_text:  # trailing blank lines in one file do not affect the alignment
                source_count, target_count = (row_index + (text is not None) * remainder_count for text in row)
                raise UserError(
                    f"{source_path} has {source_count:,} lines and {target_path} has {target_count:,}, including "
                    "blank lines. The files must be line-aligned: find the first misaligned line and fix it."
                )

    return CorpusReader(
        read_pairs, paths, source.overrides + target.overrides, source.skip_counts, target.read_references
    )


def find_language_files(prefix: Path, selector: ColumnSelector) -> list[Path | None]:
    """Return the source and target files whose names start with `prefix`, such as train.en and train.deu.gz."""
    paths = [_find_exact_file(prefix, language) for language in (selector.source_lang, selector.target_lang)]
    if all(paths) or not prefix.parent.is_dir():
        return paths
    language_selector = ColumnSelector(selector.source_lang, selector.target_lang)
    candidates = [
        (path, match[1])
        for path in sorted(prefix.parent.iterdir())
        if path.name.startswith(prefix.name)
        and (match := _LANGUAGE_SUFFIX.match(path.name, len(prefix.name)))
        and path.is_file()
        and not all(language_selector.match_labels(tuple(match[1].split("-"))))  # train.de-en names a pair
    ]
    for side, indices in enumerate(language_selector.match_labels(tuple(label for _, label in candidates))):
        matches = [candidates[index][0] for index in indices]
        if paths[side] is None and len(matches) > 1:
            raise UserError(
                f"The prefix {prefix} matches several files for one language: {', '.join(map(str, matches))}. "
                "Name the files: {source: FILE, target: FILE}."
            )
        if paths[side] is None and matches and matches[0] not in paths:
            paths[side] = matches[0]
    return paths


def _find_exact_file(prefix: Path, language: str) -> Path | None:
    suffixes = [f".{language}", f".{language}.sgm", f"-src.{language}.sgm", f"-ref.{language}.sgm"]
    candidates = (Path(f"{prefix}{suffix}{compression}") for suffix in suffixes for compression in ["", *DECOMPRESSORS])
    return next((path for path in candidates if path.is_file()), None)


def get_path_prefix(path: Path, selector: ColumnSelector) -> Path | None:
    """Return the prefix of `path` if its name ends in one of the two languages: 'c' for 'c.EN.gz'."""
    for offset in range(1, len(path.name)):
        if (match := _LANGUAGE_SUFFIX.match(path.name, offset)) and any(selector.match_labels((match[1],))):
            return path.with_name(path.name[:offset])
    return None
