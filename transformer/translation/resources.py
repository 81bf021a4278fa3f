"""Loads a glossary or a translation memory, from any format that the corpus reader accepts."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping

from transformer.config import Corpus, LanguagePair, parse_corpus
from transformer.data.corpora import log_skipped_rows, open_corpus
from transformer.data.readers.reader import Pair
from transformer.errors import UserError
from transformer.text.glossary import Glossary
from transformer.text.memory import TranslationMemory

logger = logging.getLogger(__name__)

MAX_PAIRS, MAX_CHARACTERS = 2_000_000, 500_000_000
MAX_TERM_CHARACTERS = 300

# A path, a corpus mapping in YAML as on the command line, a mapping from source to target, or pairs.
type PairSource = str | os.PathLike[str] | Mapping[str, str] | Iterable[Pair]


def _read_pairs(source: PairSource, languages: LanguagePair, kind: str) -> Iterator[Pair]:
    option, reader = f"--{kind}", None
    if isinstance(source, str | os.PathLike):
        corpus = parse_corpus(source, option) if isinstance(source, str) else Corpus(path=os.fspath(source))
        reader = open_corpus(corpus, languages, kind, option)
        pairs = reader.read_pairs()
    else:
        pairs = source.items() if isinstance(source, Mapping) else source
    character_count, has_pair = 0, False
    for number, pair in enumerate(pairs, 1):
        if isinstance(pair, str) or len(pair) != 2 or not (isinstance(pair[0], str) and isinstance(pair[1], str)):
            raise TypeError(f"item {number} of the {kind} is not a (source, target) pair of strings")
        character_count += len(pair[0]) + len(pair[1])
        if number > MAX_PAIRS or character_count > MAX_CHARACTERS:
            raise UserError(f"The {kind} exceeds {MAX_PAIRS:,} pairs or {MAX_CHARACTERS:,} characters. Filter it.")
        if kind == "glossary" and max(map(len, pair)) > MAX_TERM_CHARACTERS:
            raise UserError(
                f"Pair {number} of the glossary exceeds {MAX_TERM_CHARACTERS} characters. Use --memory for sentences."
            )
        has_pair = has_pair or all(map(str.strip, pair))
        yield pair
    if reader:
        log_skipped_rows(reader.skip_counts, str(corpus))
        if not has_pair:
            raise UserError(f"{option}: {corpus} has no pair in {' and '.join(filter(None, languages))}.")


def load_glossary(source: PairSource, languages: LanguagePair) -> Glossary:
    glossary = Glossary(_read_pairs(source, languages, "glossary"))
    if glossary.conflict_count:
        logger.warning(
            f"The glossary has {glossary.conflict_count:,} pairs whose source term already has another translation. "
            "The first translation of each term is used."
        )
    return glossary


def load_memory(source: PairSource, languages: LanguagePair) -> TranslationMemory:
    return TranslationMemory(_read_pairs(source, languages, "memory"))
