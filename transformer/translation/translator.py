"""The Python API for translating and scoring text."""

import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

import torch

from transformer.config import MAX_BEAM, DecodeConfig, validate_section
from transformer.decoding.backend import Backend, SearchOptions, TokenPair
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.errors import UserError
from transformer.interop.hub import open_model
from transformer.runtime.threads import limit_threads_after_fork, set_thread_count
from transformer.storage import TranslationModel
from transformer.text.glossary import Glossary
from transformer.text.memory import TranslationMemory
from transformer.text.normalization import normalize_text
from transformer.text.units import TextUnit, UnitTranslation
from transformer.translation.attention_maps import AttentionMap, label_attention
from transformer.translation.directions import get_selected_direction, select_target_language
from transformer.translation.ensembles import add_ensemble_member
from transformer.translation.inputs import check_line, check_pair, check_texts, read_chunks
from transformer.translation.pipeline import Pipeline
from transformer.translation.resources import PairSource, load_glossary, load_memory
from transformer.translation.results import Translation, log_warnings

_MAX_SCORED_TOKENS = 2048
_MAX_ATTENTION_TOKENS = 128


def _open_direction(path: str | os.PathLike[str], target_lang: str | None) -> TranslationModel:
    model = open_model(path)
    return select_target_language(model, target_lang) if target_lang else model


def _override_decode_config(model: TranslationModel, **overrides: Any) -> TranslationModel:
    decode_config = validate_section(DecodeConfig, model.info.decode.model_dump() | overrides, "Decoding")
    return replace(model, info=model.info.model_copy(update={"decode": decode_config}))


def _resolve_location(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """An absolute path, which stays valid in another working directory. A Hub ID is returned unchanged."""
    return Path(path).expanduser().absolute() if Path(path).expanduser().exists() else path


class Translator:
    """Translates text, with exactly one output line for each input line. Settings default to the model's own."""

    def __init__(
        self,
        model: TranslationModel,
        quiet: bool = False,
        backend: Backend | None = None,
        glossary: Glossary | None = None,
        memory: TranslationMemory | None = None,
    ) -> None:
        """`model.network` is in evaluation mode. By default it runs eagerly, in fp32, on the device where it is.

        With `quiet`, the warnings that results carry are not logged.
        """
        self.model, self.tokenizer, self.quiet = model, model.tokenizer, quiet
        device = str(model.network.embedding.weight.device)
        self.backend = backend or create_backend(model, BackendOptions("fp32", device, enforce_eager=True))
        self.glossary, self.memory = glossary, memory
        self.pipeline = Pipeline(model, self.backend, glossary, memory)
        self._load_arguments: tuple[Any, ...] | None = None
        limit_threads_after_fork()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        precision: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        enforce_eager: bool = False,
        target_lang: str | None = None,
        glossary: PairSource | Glossary | None = None,
        memory: PairSource | TranslationMemory | None = None,
        ensemble: Sequence[str | os.PathLike[str]] = (),
        length_penalty: float | None = None,
    ) -> Self:
        """`path` is a run directory, a model directory, a checkpoint file in a run, or an OPUS-MT name.

        precision="fp32" requests the model's exact output, so it also disables beam pruning. `threads` sets torch's
        thread count for the whole process. `enforce_eager` decodes in plain torch, without ONNX Runtime or CUDA graphs.
        `target_lang` selects the output language of a model that has several. `glossary` and `memory` are each a
        corpus file, a mapping from source text to target text, or pairs. `ensemble` lists further models with the same
        tokenizer, whose predictions are averaged with the first's. `length_penalty` overrides decode.length_penalty.
        """
        if threads:
            set_thread_count(threads)
        if isinstance(ensemble, str | os.PathLike):
            raise UserError(f"ensemble must be a list of models, not one path. Pass ensemble=[{str(ensemble)!r}].")
        model, member_paths = _open_direction(path, target_lang), list(ensemble)
        for member_path in member_paths:
            model = add_ensemble_member(model, _open_direction(member_path, target_lang), str(member_path))
        if length_penalty is not None:
            model = _override_decode_config(model, length_penalty=length_penalty)
        if precision == "fp32":
            model = _override_decode_config(model, prune=None)
        if not isinstance(glossary, Glossary | None):
            glossary = load_glossary(glossary, get_selected_direction(model, "A glossary"))
        if not isinstance(memory, TranslationMemory | None):
            memory = load_memory(memory, get_selected_direction(model, "A memory"))
        backend = create_backend(model, BackendOptions(precision, device, enforce_eager))
        translator = cls(model, backend=backend, glossary=glossary, memory=memory)
        location, *member_locations = map(_resolve_location, [path, *member_paths])
        translator._load_arguments = (
            *(location, precision, device, None, enforce_eager, target_lang),
            *(glossary, memory, member_locations, length_penalty),
        )
        return translator

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the arguments of `load`, except `threads`, which belongs to the process."""
        if self._load_arguments is None:
            raise pickle.PicklingError("only a Translator that Translator.load returned can be pickled")
        return type(self).load, self._load_arguments, {"quiet": self.quiet}

    def translate(self, texts: Iterable[str], beam: int | None = None, batch_size: int | None = None) -> list[str]:
        """One translation for each text, with its line breaks kept."""
        split_texts = [text.split("\n") for text in check_texts(texts)]
        translations = self.stream((line for lines in split_texts for line in lines), beam, batch_size)
        return ["\n".join(next(translations) for _ in lines) for lines in split_texts]

    def stream(self, lines: Iterable[str], beam: int | None = None, batch_size: int | None = None) -> Iterator[str]:
        """Translate lines lazily and in order, reading a few thousand ahead."""
        options = self._make_options(beam, batch_size, need_scores=False)
        return (best.text for (best,) in self._translate_lines(lines, options, count=1))

    def stream_results(
        self, lines: Iterable[str], beam: int | None = None, batch_size: int | None = None, align: bool = False
    ) -> Iterator[Translation]:
        """Like `stream`, with each line's score and warnings, and if `align` its word alignment."""
        return (best for (best,) in self._translate_lines(lines, self._make_options(beam, batch_size), 1, align))

    def translate_units(
        self, units: Iterable[TextUnit], beam: int | None = None, batch_size: int | None = None
    ) -> Iterator[UnitTranslation]:
        """Like `stream`, for the text of a document. Warnings are returned, not logged."""
        options = self._make_options(beam, batch_size, need_scores=False)
        for chunk in read_chunks(units, lambda unit, index: check_line(unit.text, index), self.pipeline.rank_count):
            yield from self.pipeline.translate_units(chunk, options)

    def n_best(
        self, lines: Iterable[str], count: int, beam: int | None = None, batch_size: int | None = None
    ) -> Iterator[list[Translation]]:
        """For each line, up to `count` distinct translations with their scores and warnings, best first."""
        if not 1 <= count <= MAX_BEAM:
            raise UserError(f"An n-best list holds up to {MAX_BEAM} translations, and at least 1; got {count}.")
        beam = max(count, beam or self.model.info.decode.beam)
        return self._translate_lines(lines, self._make_options(beam, batch_size, prune=None, shortlist=False), count)

    def sample(
        self, lines: Iterable[str], seed: int, temperature: float = 1.0, batch_size: int | None = None
    ) -> Iterator[str]:
        """For each line, a translation sampled from the model's distribution. The same seed gives the same sample."""
        if seed < 0 or not 1e-3 <= temperature <= 100:
            raise UserError(
                "Sampling requires a seed of 0 or more and a temperature from 0.001 to 100; "
                f"got seed={seed}, temperature={temperature}."
            )
        options = self._make_options(1, batch_size, seed=seed, temperature=temperature)
        return (sample.text for (sample,) in self._translate_lines(lines, options, count=1))

    def score(self, pairs: Iterable[tuple[str, str]]) -> Iterator[float]:
        """The score of each (source, target), on the scale of `n_best`. Pairs are not segmented."""
        for chunk in read_chunks(pairs, check_pair):
            encoded = [self._encode_pair(source, target) for source, target in chunk]
            is_scorable = [all(0 < len(side) <= _MAX_SCORED_TOKENS for side in pair) for pair in encoded]
            scores = iter(self.backend.score_pairs(list(compress(encoded, is_scorable))))
            yield from (next(scores) if scorable else -torch.inf for scorable in is_scorable)

    def attention(self, sentence: str, translation: str | None = None) -> dict[str, AttentionMap]:
        """The "encoder", "decoder" and "cross" attention for `sentence` and `translation`, by default the model's."""
        source, target = self._encode_pair(sentence, translation or "")
        if not source or max(len(source), len(target)) > _MAX_ATTENTION_TOKENS:
            raise UserError(
                f"Attention requires a sentence of 1 to {_MAX_ATTENTION_TOKENS} tokens; "
                f"got {len(source)} source and {len(target)} target tokens."
            )
        target = target or self.backend.search_batch([source], self._make_options())[0][0].tokens
        [weights] = self.backend.compute_attention([(source, target)])
        return label_attention(weights, (source, target), self.tokenizer)

    def _encode_pair(self, source: str, target: str) -> TokenPair:
        source = self.tokenizer.add_language_tag(normalize_text(source), self.model.info.language_tag)
        return self.tokenizer.encode(source), self.tokenizer.encode(normalize_text(target), target=True)

    def _make_options(self, beam: int | None = None, batch_size: int | None = None, **overrides: Any) -> SearchOptions:
        arguments = {"beam": beam, "batch_size": batch_size}
        overrides |= {key: value for key, value in arguments.items() if value is not None}
        return validate_section(SearchOptions, self.model.info.decode.model_dump() | overrides, "Decoding")

    def _translate_lines(
        self, lines: Iterable[str], options: SearchOptions, count: int, align: bool = False
    ) -> Iterator[list[Translation]]:
        first_line_number = 1
        for chunk in read_chunks(lines, check_line, self.pipeline.rank_count):
            n_best_lists = self.pipeline.translate_lines(chunk, options, count, align)
            if not self.quiet:
                numbered_lists = enumerate(n_best_lists, first_line_number)
                log_warnings("Line", ((str(number), x) for number, (best, *_) in numbered_lists for x in best.warnings))
            yield from n_best_lists
            first_line_number += len(chunk)
