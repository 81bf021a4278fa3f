"""Loading the sources, references and hypotheses for evaluation."""

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from transformer.config import Corpus, LanguagePair, parse_corpus, validate_section
from transformer.data.corpora import check_sentences, log_first_pair, log_skipped_rows, open_corpus
from transformer.data.readers.columns import ColumnSelector
from transformer.data.readers.formats import FileFormat, detect_format
from transformer.data.readers.parallel import open_side
from transformer.data.readers.reader import Pair
from transformer.data.readers.wmt_xml import read_wmt_hypothesis
from transformer.errors import UserError
from transformer.evaluation.metrics import NamedLines
from transformer.text.languages import format_bcp47_tag
from transformer.translation.inputs import check_pair, read_chunks

logger = logging.getLogger(__name__)

TEST_SET_FILE = "test.jsonl"  # the copy of data.test in a run directory

type TestSet = tuple[NamedLines, list[NamedLines]]  # sources and references
# A path, a YAML mapping or a mapping with the keys of a corpus, or pairs.
type CorpusSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Pair]


def read_hypothesis(path: Path | NamedLines, languages: LanguagePair) -> NamedLines:
    if isinstance(path, NamedLines):
        return path
    if detect_format(path) == FileFormat.WMT_XML:
        return NamedLines(str(path), read_wmt_hypothesis(path, languages.target_lang))
    return NamedLines(str(path), list(open_side(path, 1, ColumnSelector(*languages)).read_segments()))


def load_test_corpus(source: CorpusSource, languages: LanguagePair) -> TestSet:
    if isinstance(source, str | os.PathLike):
        corpus = parse_corpus(os.fspath(source), "--corpus")
    elif isinstance(source, Mapping):
        values = {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in source.items()}
        corpus = validate_section(Corpus, values, "corpus")
    else:
        return _split_pairs([pair for chunk in read_chunks(source, check_pair) for pair in chunk], "corpus")
    name = str(corpus)
    reader = open_corpus(corpus, languages, "test", "--corpus")
    pairs = list(reader.read_pairs())
    log_skipped_rows(reader.skip_counts, name)
    references = reader.read_references() if reader.read_references else [[target for _, target in pairs]]
    return NamedLines(name, [source for source, _ in pairs]), _name_references(name, references)


def load_test_files(
    source: Path | NamedLines | None, reference_texts: Sequence[Path | NamedLines], languages: LanguagePair
) -> TestSet:
    """Read each side that is a file. Without `source`, the sources are an empty list."""
    selector = ColumnSelector(*languages)
    if isinstance(source, Path):
        source = NamedLines(str(source), list(open_side(source, 0, selector).read_segments()))
    sources, references = source or NamedLines("source", []), []
    for path in reference_texts:
        if isinstance(path, NamedLines):
            references += _name_references(path.name, [path.lines])
            continue
        reader = open_side(path, 1, selector)
        texts = reader.read_references() if reader.read_references else [list(reader.read_segments())]
        log_skipped_rows(reader.skip_counts, str(path))
        origin = f"{source.name} and {path}" if source else str(path)
        pairs = list(zip_longest(sources.lines, texts[0], fillvalue=""))
        check_sentences(pairs.__iter__, origin, allow_numbers=True)
        log_first_pair(pairs, "test", origin, languages)
        references += _name_references(str(path), texts)
    return sources, references


def _read_saved_pairs(model_path: Path, target_lang: str) -> tuple[Path, list[Pair]]:
    """`model_path` is a run directory, or a model directory or a checkpoint file inside it."""
    from transformer.storage import find_checkpoint_run  # it imports torch, which scoring files does not require

    path = (find_checkpoint_run(model_path) or model_path) / TEST_SET_FILE
    if not path.exists():
        path = path.parent.resolve().parent / TEST_SET_FILE
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
        tag = format_bcp47_tag(target_lang)
        records = [record for record in records if format_bcp47_tag(record.get("target_lang", target_lang)) == tag]
        return path, [(record["source"], record["target"]) for record in records]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is corrupt, or is not a run's test set. Pass --corpus.") from None


def load_common_test_set(model_paths: Sequence[Path], languages: LanguagePair) -> TestSet:
    """Return the test set that the models' runs saved. Those that have one must have the same."""
    saved_sets = (_read_saved_pairs(model_path, languages.target_lang) for model_path in model_paths)
    pairs_by_path = {path: pairs for path, pairs in saved_sets if pairs}
    if not pairs_by_path:
        subject = f"{model_paths[0]} has no" if len(model_paths) == 1 else "No model is the path of a run with a"
        raise UserError(
            f"{subject} saved test set (data.test) for the target language {languages.target_lang}. "
            "Pass --corpus, or --source and --reference."
        )
    (path, pairs), *others = pairs_by_path.items()
    for other_path, other_pairs in others:
        if other_pairs != pairs:
            raise UserError(
                f"{path} and {other_path} are different test sets, so the scores would not be comparable. "
                "Select one test set with --corpus, or with --source and --reference."
            )
    log_first_pair(pairs, "test", str(path), languages)
    return _split_pairs(pairs, str(path))


def load_test_set(model_path: Path, languages: LanguagePair) -> TestSet:
    """Return the test set that a run saved: of several directions, those into `languages.target_lang`."""
    return load_common_test_set([model_path], languages)


def _split_pairs(pairs: Sequence[Pair], name: str) -> TestSet:
    return NamedLines(name, [source for source, _ in pairs]), _name_references(name, [[target for _, target in pairs]])


def _name_references(name: str, references: list[list[str]]) -> list[NamedLines]:
    if len(references) > 1:
        logger.info(f"{name} has {len(references)} references per segment, and all are used.")
    if empty_count := sum(not line.strip() for line in references[0]):
        logger.warning(
            f"{name}: {empty_count:,} of {len(references[0]):,} references are empty or missing. "
            "They are scored, which lowers the score if their hypotheses are not empty."
        )
    return [NamedLines(name, lines) for lines in references]
