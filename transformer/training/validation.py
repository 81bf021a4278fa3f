"""Loss and greedy-search BLEU on the validation set."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from transformer.config import Config, LanguagePair
from transformer.data.readers.reader import HeldOutSet, Pair
from transformer.data.sampler import split_micro_batches
from transformer.data.token_store import TokenStore
from transformer.decoding.backend import Backend
from transformer.decoding.equivalence import check_incremental_decoding
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.evaluation.metrics import create_bleu_metric
from transformer.storage import TranslationModel
from transformer.text.normalization import normalize_text
from transformer.training.step.collate import PackedCollator
from transformer.training.step.protocol import TrainStep
from transformer.translation.directions import select_direction
from transformer.translation.translator import Translator

_SAMPLE_COUNT = 2


def _subsample_pairs(pairs: list[Pair], max_count: int | None) -> list[Pair]:
    """Evenly spaced, because a validation set is often sorted by document."""
    count = min(len(pairs), max_count or len(pairs))
    return [pairs[index * len(pairs) // count] for index in range(count)]


def compute_greedy_bleu(
    model: TranslationModel, backend: Backend, pairs: list[Pair], tokenize: str | None
) -> tuple[float, list[str]]:
    """Returns BLEU and the translations."""
    translations = Translator(model, quiet=True, backend=backend).translate([source for source, _ in pairs], beam=1)
    metric = create_bleu_metric(model.info.target_lang, tokenize)
    return metric.corpus_score(translations, [[target for _, target in pairs]]).score, translations


class Validator:
    def __init__(
        self,
        model: TranslationModel,
        held_out: HeldOutSet,
        config: Config,
        collator: PackedCollator,
        train_step: TrainStep,
    ) -> None:
        """Raises UnsupportedModelError, before any training, if the network cannot be decoded."""
        self.model, self.network, self.collator, self.train_step = model, model.network, collator, train_step
        self.held_out = {
            direction: _subsample_pairs(pairs, config.train.max_valid_pairs) for direction, pairs in held_out.items()
        }
        tokenizer, self.tokenize = model.tokenizer, config.decode.tokenize
        tagged_pairs = [
            (tokenizer.add_language_tag(source, tag), target)
            for direction, pairs in self.held_out.items()
            for tag in [tokenizer.find_language_tag(direction.target_lang)]
            for source, target in pairs
        ]
        self.store = TokenStore.from_text(tagged_pairs, tokenizer, config.data.max_length)
        self.micro_batch_tokens = config.train.micro_batch_tokens
        with self._use_evaluation_mode():
            check_incremental_decoding(self.network, model.tokenizer)

    @contextmanager
    def _use_evaluation_mode(self) -> Iterator[None]:
        self.network.eval()
        try:
            with torch.compiler.set_stance("force_eager"):  # validation is too short to amortize compilation
                yield
        finally:
            self.network.train()

    def compute_loss(self) -> float:
        """Cross-entropy per target token, without label smoothing."""
        indices = np.arange(len(self.store))
        parts = split_micro_batches(self.store, indices, self.micro_batch_tokens)
        with self._use_evaluation_mode():
            total = sum(self.train_step.compute_loss(self.collator.collate_pairs(self.store, part)) for part in parts)
        return float(total) / int(self.store.count_target_tokens(indices).sum())

    def compute_bleu(self) -> tuple[dict[LanguagePair, float], list[dict[str, str]]]:
        """The BLEU of each direction, and its first few sources with their translations."""
        scores, samples, device = {}, [], self.network.embedding.weight.device
        with self._use_evaluation_mode():
            # The CUDA backend copies the current weights, and takes memory that is freed again on return. Elsewhere the
            # eager backend shares the weights, and needs no preparation.
            is_cuda = device.type == "cuda"
            backend = create_backend(
                self.model, BackendOptions("auto" if is_cuda else "fp32", str(device), not is_cuda)
            )
            for direction, pairs in self.held_out.items():
                model = select_direction(self.model, direction)
                scores[direction], translations = compute_greedy_bleu(model, backend, pairs, self.tokenize)
                samples += [
                    {"source": normalize_text(source), "translation": normalize_text(translation)}
                    for (source, _), translation in zip(pairs[:_SAMPLE_COUNT], translations, strict=False)
                ]
        return scores, samples
