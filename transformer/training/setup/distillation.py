"""Sequence-level knowledge distillation (train.teacher): a teacher's translations replace the training targets."""

import copy
import gzip
import json
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from pathlib import Path

from tqdm import tqdm

from transformer import files
from transformer.config import Config, LanguagePair
from transformer.data.cache import get_cache_directory, open_cache_directory
from transformer.data.prepare import CorpusSet, hash_json, prepare_data
from transformer.data.readers.reader import CorpusReader, HeldOutSet, Pair
from transformer.decoding.backend import Backend
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.errors import UserError
from transformer.interop.hub import open_model
from transformer.runtime.distributed import DistributedContext
from transformer.storage import TranslationModel
from transformer.text.languages import get_base_code
from transformer.text.normalization import normalize_text
from transformer.translation.directions import has_direction, list_directions, select_direction
from transformer.translation.translator import Translator

logger = logging.getLogger(__name__)

_CHUNK_LINE_COUNT = 4096  # one cache file; a killed run loses at most this many translations on each rank

type _Chunk = tuple[str, ...]  # normalized sources


@dataclass(frozen=True)
class Teacher:
    model: TranslationModel
    fingerprint: str
    device: str

    @cached_property
    def backend(self) -> Backend:
        """Created on first use, so a run whose translations are cached does not wait for it."""
        return create_backend(self.model, BackendOptions(device=self.device))


def load_teacher(config: Config, context: DistributedContext) -> Teacher:
    path = config.train.teacher or ""
    model = open_model(path)
    directions = list_directions(model)
    # An OPUS-MT model may name a group of source languages, such as "mul" or "ROMANCE".
    accepts_group = not model.info.directions and len(get_base_code(model.info.source_lang)) > 2
    for direction in config.data.directions:
        if not has_direction(
            model, direction._replace(source_lang=model.info.source_lang) if accepts_group else direction
        ):
            raise UserError(f"train.teacher={path} translates {', '.join(map(str, directions))}, not {direction}.")
    fingerprint = model.compute_fingerprint()
    context.check_equal_on_all_ranks(fingerprint, "The model differs between ranks.")
    return Teacher(model, fingerprint, str(context.device))


class _TranslationCache:
    """One teacher's translations in one direction. A chunk's file is named by its content, so corpora can change."""

    def __init__(self, teacher_fingerprint: str, direction: LanguagePair) -> None:
        self.directory = get_cache_directory() / f"teacher-{hash_json([teacher_fingerprint, direction])}"

    def _get_path(self, chunk: _Chunk) -> Path:
        return self.directory / f"{hash_json(chunk)}.json.gz"

    def load_chunk(self, chunk: _Chunk) -> list[str] | None:
        """None if the file is missing, or fails gzip's checksum."""
        try:
            return json.loads(gzip.decompress(self._get_path(chunk).read_bytes()))
        except (OSError, EOFError, ValueError, zlib.error):
            return None

    def save_chunk(self, chunk: _Chunk, translations: list[str]) -> None:
        if self.load_chunk(chunk) != translations:
            with open_cache_directory():
                self.directory.mkdir(exist_ok=True)
                files.write_bytes(self._get_path(chunk), gzip.compress(json.dumps(translations).encode()))

    def read_pairs(self, reader: CorpusReader) -> Iterator[Pair]:
        for chunk in _read_chunks(reader):
            if (translations := self.load_chunk(chunk)) is None:
                raise UserError(f"{self.directory} or a corpus changed while it was read. Run the same command again.")
            yield from zip(chunk, translations, strict=True)


def _read_chunks(reader: CorpusReader) -> Iterator[_Chunk]:
    return batched((normalize_text(source) for source, _ in reader.read_pairs()), _CHUNK_LINE_COUNT)


def _translate_corpus(
    reader: CorpusReader, teacher: Teacher, direction: LanguagePair, context: DistributedContext, progress: tqdm
) -> tuple[CorpusReader, str]:
    """Fills every host's cache. Returns a reader of the sources with their translations, and a hash of that text."""
    cache, model = _TranslationCache(teacher.fingerprint, direction), select_direction(teacher.model, direction)

    def translate_chunks(chunks: list[_Chunk]) -> list[list[str]]:
        return [
            cache.load_chunk(chunk) or Translator(model, quiet=True, backend=teacher.backend).translate(chunk)
            for chunk in chunks
        ]

    digest = ""
    for chunks in batched(_read_chunks(reader), context.world_size):
        for chunk, translations in zip(chunks, context.map_shards(translate_chunks, list(chunks)), strict=True):
            cache.save_chunk(chunk, translations)
            digest = hash_json([digest, translations])
            progress.update(len(chunk))
    return replace(reader, read_pairs=partial(cache.read_pairs, reader)), digest


def _hold_out_references(corpora: CorpusSet) -> HeldOutSet:
    """Where data.valid has no pairs, validation uses human translations from data.train, if there are any."""
    config = corpora.config
    parallel = [corpus for corpus in config.train if not corpus.monolingual]
    directions = list(map(config.get_direction, parallel))
    if all(direction in corpora.valid for direction in directions):
        return corpora.valid
    parallel = [corpus.model_copy(update=x._asdict()) for corpus, x in zip(parallel, directions, strict=True)]
    subset = copy.copy(corpora)
    subset.config = config.model_copy(update={"train": parallel} | directions[0]._asdict())
    subset.train = [reader for reader, x in zip(corpora.train, config.train, strict=True) if not x.monolingual]
    subset.cache_key = (
        hash_json([corpora.fingerprint, "parallel"]) if len(parallel) < len(config.train) else corpora.cache_key
    )
    return prepare_data(subset).valid


def distill_corpora(corpora: CorpusSet, teacher: Teacher, fingerprint: str, context: DistributedContext) -> CorpusSet:
    """The corpora with the teacher's translations as training targets. `fingerprint` identifies corpora and teacher."""
    config, distilled, digests = corpora.config, copy.copy(corpora), []
    context.check_equal_on_all_ranks(corpora.fingerprint, "The corpora differ between ranks.")
    distilled.valid, distilled.train = _hold_out_references(corpora), []
    for direction in config.directions:
        if direction not in distilled.valid:
            logger.warning(
                f"There is no human translation from {direction}, so validation compares with the teacher's."
            )
    logger.info("Translating data.train with the teacher. The translations are cached as they are completed.")
    with tqdm(
        desc="Translating", unit=" lines", unit_scale=True, delay=1, disable=not context.is_rank_zero
    ) as progress:
        for corpus, reader in zip(config.train, corpora.train, strict=True):
            distilled_reader, digest = _translate_corpus(
                reader, teacher, config.get_direction(corpus), context, progress
            )
            distilled.train.append(distilled_reader)
            digests.append(digest)
    # The same teacher can translate differently on another device, which changes the cache key but not the run.
    distilled.fingerprint, distilled.cache_key = fingerprint, hash_json([fingerprint, digests])
    return distilled
