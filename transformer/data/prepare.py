"""Preprocess the training corpora into a content-addressed cache of token ids.

The text is streamed. Only a few numbers per pair (hashes and lengths) are kept in memory.
"""

import json
import logging
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import batched, chain, compress, pairwise
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from numpy.typing import NDArray
from tqdm import tqdm

from transformer.config import DataConfig, LanguagePair
from transformer.data.cache import ensure_cache_entry, get_cache_directory
from transformer.data.cleaning import CorpusFilter, PairMask, format_cleaning_summary, hash_text
from transformer.data.corpora import log_first_pair, open_corpus, read_held_out_pairs
from transformer.data.readers.reader import CorpusReader, HeldOutSet, Pair
from transformer.data.token_store import PreparedData, get_token_dtype
from transformer.errors import UserError
from transformer.text.normalization import normalize_text
from transformer.text.tokenizer import JointTokenizer, Tokenizer, format_language_tag

logger = logging.getLogger(__name__)

_CACHE_VERSION = 3  # part of the cache key: increment it when the same corpora and settings produce different files
_TOKENIZER_SAMPLE_PAIRS = 300_000
_MAX_SAMPLE_CHARACTERS = 1000  # sampled sentences are truncated to this, because SentencePiece skips overlong ones
_ENCODE_BATCH_SIZE = 10_000


class CorpusSet:
    """The training corpus readers and held-out pairs of a config, with a fingerprint of their content."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.train = [open_corpus(corpus, config, "train") for corpus in config.train]
        self.valid, self.test = read_held_out_pairs(config, "valid"), read_held_out_pairs(config, "test")
        train_fingerprints = [reader.compute_fingerprint() for reader in self.train]
        columns = [corpus.columns for corpus in config.train]
        content: list[object] = [
            train_fingerprints,
            columns,
            _merge_directions(self.valid),
            _merge_directions(self.test),
        ]
        if len(config.directions) > 1:
            content.append([config.get_direction(corpus) for corpus in config.train + config.valid + config.test])
        self.fingerprint = hash_json(content)  # saved runs store this value
        self.cache_key = self.fingerprint  # identifies the text that `train` yields


def _merge_directions(held_out: HeldOutSet) -> list[Pair]:
    return list(chain.from_iterable(held_out.values()))


def get_required_tags(config: DataConfig) -> list[str]:
    """The tokens that select each target language. A model with one target language needs none."""
    tags = list(dict.fromkeys(format_language_tag(direction.target_lang) for direction in config.directions))
    return tags if len(tags) > 1 else []


def prepare_data(corpora: CorpusSet, tokenizer: Tokenizer | None = None) -> PreparedData:
    """Clean and encode the training corpora, or load them from the cache. Train a tokenizer if none is given."""
    config = corpora.config
    for tag in get_required_tags(config):
        if tokenizer and not tokenizer.find_language_tag(tag):
            raise UserError(
                f"data.train has several target languages, but the given model's tokenizer has no {tag} token. "
                "Train one target language, or omit train.init_from and data.tokenizer."
            )
    settings = config.model_dump(exclude={"train", "valid", "test", "tokenizer"})
    # A pair that occurs in several corpora is kept in the one with the highest weight.
    corpus_order = sorted(range(len(config.train)), key=lambda index: -config.train[index].weight)

    def compute_cache_key(tokenizer: Tokenizer | None) -> str:
        tokenizer_fingerprint = tokenizer.compute_fingerprint() if tokenizer else None
        return hash_json([_CACHE_VERSION, corpora.cache_key, settings, corpus_order, tokenizer_fingerprint])

    key = compute_cache_key(None)
    # A resumed run passes its tokenizer. That is usually the one trained for the default entry, which is then reused.
    if tokenizer and not _contains_tokenizer(get_cache_directory() / key, tokenizer):
        key = compute_cache_key(tokenizer)
    directory = ensure_cache_entry(key, lambda path: _build_cache_entry(path, corpora, corpus_order, tokenizer))
    prepared = PreparedData(directory, corpora.fingerprint, corpora.valid, corpora.test)
    logger.info(format_cleaning_summary(len(prepared.train), prepared.drop_counts))
    for corpus, (start, end) in zip(config.train, pairwise([0, *prepared.corpus_ends]), strict=True):
        if start == end:
            logger.warning(f"Cleaning dropped every pair of {corpus}, so this entry of data.train has no effect.")
    for direction, pairs in prepared.valid.items():
        if direction not in corpora.valid:
            log_first_pair(pairs, "valid", "the split held out from data.train", direction)
    return prepared


def _contains_tokenizer(directory: Path, tokenizer: Tokenizer) -> bool:
    try:
        return all((directory / name).read_bytes() == content for name, content in tokenizer.files.items())
    except OSError:
        return False


def hash_json(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _build_cache_entry(
    directory: Path, corpora: CorpusSet, corpus_order: list[int], tokenizer: Tokenizer | None
) -> None:
    """Write the files that `PreparedData` reads."""
    config, directions = corpora.config, corpora.config.directions
    # The text is read three times. Rereading a normalized spool file is much faster than parsing the corpora again.
    with tempfile.TemporaryFile(dir=directory) as spool:
        hashes, corpus_ends = _write_spool(corpora.train, spool)
        corpus_directions = np.array([directions.index(config.get_direction(x)) for x in config.train], np.uint16)
        corpus_filter = CorpusFilter(hashes, corpus_directions.repeat(np.diff(corpus_ends, prepend=0)))
        corpus_filter.drop_counts |= sum((reader.skip_counts for reader in corpora.train), Counter())
        corpus_filter.drop_empty_pairs()
        if config.drop_duplicates:
            corpus_filter.drop_duplicates(corpus_ends, corpus_order)
        corpus_filter.drop_held_out_overlap(_merge_directions(corpora.test), "test")
        validation_split = {
            direction: list(_read_spool(spool, corpus_filter.hold_out_validation_pairs(index)))
            for index, direction in enumerate(directions)
            if direction not in corpora.valid
        }
        corpus_filter.drop_held_out_overlap(_merge_directions(corpora.valid | validation_split), "validation")
        _check_pairs_remain(corpus_filter, directions)

        keep_mask = corpus_filter.keep_mask
        tokenizer = tokenizer or _train_tokenizer(spool, keep_mask, config)
        tags = [tokenizer.find_language_tag(direction.target_lang) for direction in directions]
        pairs = (
            (tokenizer.add_language_tag(source, tags[index]), target)
            for (source, target), index in zip(
                _read_spool(spool, keep_mask), corpus_filter.direction_ids[keep_mask], strict=True
            )
        )
        lengths = np.zeros(hashes.shape, dtype=np.int32)
        lengths[keep_mask] = _encode_pairs(pairs, int(keep_mask.sum()), tokenizer, directory / "tokens.bin")
    corpus_filter.drop_by_length(lengths, config)
    _check_pairs_remain(corpus_filter, directions)

    keep_mask = corpus_filter.keep_mask
    pair_lengths = lengths.sum(axis=1, dtype=np.int64)
    np.save(directory / "starts.npy", (pair_lengths.cumsum() - pair_lengths)[keep_mask])
    np.save(directory / "lengths.npy", lengths[keep_mask])
    tokenizer.save(directory)
    filtered_ends = [int(keep_mask[:end].sum()) for end in corpus_ends]
    summary = {
        "corpus_ends": filtered_ends,
        "dropped": corpus_filter.drop_counts,
        "split_off": list(validation_split.items()),
    }
    (directory / "summary.json").write_text(json.dumps(summary))


def _check_pairs_remain(corpus_filter: CorpusFilter, directions: list[LanguagePair]) -> None:
    counts = np.bincount(corpus_filter.direction_ids[corpus_filter.keep_mask], minlength=len(directions))
    if not counts.all():
        summary = format_cleaning_summary(int(counts.sum()), corpus_filter.drop_counts)
        raise UserError(
            f"No training pairs remain after cleaning, for {directions[counts.argmin()]}. {summary} Check data.train."
        )


def _write_spool(readers: list[CorpusReader], spool: IO[bytes]) -> tuple[NDArray[np.uint64], list[int]]:
    """Write each normalized pair as a TSV line.

    Return the sentence hashes, (pairs, 2), and the cumulative pair count at the end of each corpus.
    """
    hashes = array("Q")
    corpus_ends: list[int] = []
    for reader in readers:
        for raw_source, raw_target in tqdm(reader.read_pairs(), "Reading", unit=" pairs", unit_scale=True, delay=1):
            source, target = normalize_text(raw_source).encode(), normalize_text(raw_target).encode()
            spool.write(b"%b\t%b\n" % (source, target))
            hashes.extend((hash_text(source), hash_text(target)))
        pair_count = len(hashes) // 2
        if pair_count == (corpus_ends[-1] if corpus_ends else 0):
            raise UserError(
                f"Corpus {len(corpus_ends) + 1} of data.train contains no pairs. Fix it, or remove it from the list."
            )
        corpus_ends.append(pair_count)
    return np.frombuffer(hashes, dtype=np.uint64).reshape(-1, 2), corpus_ends


def _read_spool(spool: IO[bytes], mask: PairMask) -> Iterator[Pair]:
    spool.seek(0)
    for line in compress(spool, mask):
        source, target = line[:-1].decode().split("\t")
        yield source, target


def _train_tokenizer(spool: IO[bytes], keep_mask: PairMask, config: DataConfig) -> Tokenizer:
    logger.info("Training the tokenizer")
    sampling_rate = _TOKENIZER_SAMPLE_PAIRS / keep_mask.sum()
    sample_mask = keep_mask & (np.random.default_rng(0).random(len(keep_mask)) < sampling_rate)
    pairs = [
        (source[:_MAX_SAMPLE_CHARACTERS], target[:_MAX_SAMPLE_CHARACTERS])
        for source, target in _read_spool(spool, sample_mask)
    ]
    return JointTokenizer.train(pairs, config.vocab_size, get_required_tags(config))


def _encode_pairs(pairs: Iterator[Pair], pair_count: int, tokenizer: Tokenizer, path: Path) -> NDArray[np.int32]:
    """Write the source ids and then the target ids of each pair to `path`. Return the lengths, (pair_count, 2)."""
    lengths = array("i")
    progress = tqdm(pairs, "Encoding", pair_count, unit=" pairs", unit_scale=True, delay=1)
    with path.open("wb") as file:
        for batch in batched(progress, _ENCODE_BATCH_SIZE):
            sources = tokenizer.encode_batch([source for source, _ in batch])
            targets = tokenizer.encode_batch([target for _, target in batch], target=True)
            tokens = array(get_token_dtype(tokenizer).char)
            for ids in chain.from_iterable(zip(sources, targets, strict=True)):
                tokens.fromlist(ids)
                lengths.append(len(ids))
            tokens.tofile(file)
    return np.frombuffer(lengths, dtype=np.int32).reshape(-1, 2)
