"""What all backends share: grouping sentences by length, and searching or scoring one batch."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from transformer.decoding.backend import Hypothesis, SearchOptions, TokenPair
from transformer.decoding.padding import get_bucket_length, pad_sequences
from transformer.decoding.search import IncrementalDecoder, Sampling, beam_search, get_length_penalty
from transformer.storage import TranslationModel
from transformer.text.tokenizer import Tokenizer

_TOKENS_PER_SENTENCE = 32  # a batch of longer sentences holds fewer than `batch_size`
_MAX_SCORING_PAIRS, _MAX_SCORING_TOKENS_ON_CPU, _MAX_SCORING_LOGITS = 128, 384, 2**25  # in one batch

# Arguments: sources with their end tokens, the beam size, the maximum number of steps.
type DecoderFactory = Callable[[list[list[int]], int, int], IncrementalDecoder]
# From sources with their end tokens, and decoder inputs (sentences, length), to logits (sentences, length, vocabulary).
type TeacherForcing = Callable[[list[list[int]], Tensor], Tensor]
# From sources with their end tokens and targets with their start tokens, to (sentences, layers, queries, keys), padded.
type CrossAttention = Callable[[list[list[int]], list[list[int]]], np.ndarray]


class Batches[T]:
    """Items in batches of one bucket length each, longest first."""

    def __init__(self, items: Sequence[T], lengths: list[int], max_tokens: int, max_items: int) -> None:
        self._indices: list[list[int]] = []
        order = sorted(range(len(items)), key=lambda index: -lengths[index])
        for bucket_length, group in groupby(order, key=lambda index: get_bucket_length(lengths[index] + 1)):
            indices = list(group)
            batch_size = max(1, min(max_items, max_tokens // bucket_length))
            self._indices += [part.tolist() for part in np.array_split(indices, -(-len(indices) // batch_size))]
        self.batches = [[items[index] for index in indices] for indices in self._indices]

    def restore_order[R](self, batch_results: Iterable[list[R]]) -> list[R]:
        """From one list of results per batch to one result per item."""
        results = dict(zip(chain.from_iterable(self._indices), chain.from_iterable(batch_results), strict=True))
        return [results[index] for index in range(len(results))]


def batch_sources(sources: list[list[int]], batch_size: int, max_sentences: int | None = None) -> Batches[list[int]]:
    """`max_sentences` limits the sentences in a batch further, without lowering its token limit."""
    max_items = min(batch_size, max_sentences or batch_size)
    return Batches(sources, list(map(len, sources)), batch_size * _TOKENS_PER_SENTENCE, max_items)


def batch_pairs(pairs: list[TokenPair], device: torch.device, vocab_size: int) -> Batches[TokenPair]:
    max_tokens = _MAX_SCORING_TOKENS_ON_CPU if device.type == "cpu" else _MAX_SCORING_LOGITS // vocab_size
    return Batches(pairs, [max(map(len, pair)) for pair in pairs], max_tokens, _MAX_SCORING_PAIRS)


def draw_uniforms(seed: int, sources: list[list[int]], step_count: int) -> np.ndarray:
    """(sentences, step_count). Each sentence has its own generator, so that its sample does not depend on the batch."""
    generators = (np.random.default_rng([seed, zlib.crc32(repr(source).encode())]) for source in sources)
    return np.stack([generator.random(step_count, dtype=np.float32) for generator in generators])


@torch.inference_mode()
def search_one_batch(
    create_decoder: DecoderFactory, tokenizer: Tokenizer, options: SearchOptions, sources: list[list[int]]
) -> list[list[Hypothesis]]:
    length_limits = [options.get_length_limit(len(source)) for source in sources]
    sources, max_steps = [[*source, tokenizer.eos_id] for source in sources], max(length_limits) + 1
    sampling = None
    if options.seed is not None:
        sampling = Sampling(draw_uniforms(options.seed, sources, max_steps), options.temperature)
    decoder = create_decoder(sources, options.beam, max_steps)
    return beam_search(decoder, length_limits, options, tokenizer, sampling, options.need_scores)


@torch.inference_mode()
def score_one_batch(
    compute_logits: TeacherForcing, model: TranslationModel, device: torch.device, pairs: list[TokenPair]
) -> list[float]:
    tokenizer, targets = model.tokenizer, [target for _, target in pairs]
    inputs = pad_sequences([[tokenizer.bos_id, *target] for target in targets], tokenizer.pad_id, device)
    labels = pad_sequences([[*target, tokenizer.eos_id] for target in targets], tokenizer.pad_id, device)
    logits = compute_logits([[*source, tokenizer.eos_id] for source, _ in pairs], inputs)
    label_logits = logits.gather(2, labels[:, :, None])[:, :, 0].float()  # before masking: a target may hold <unk>
    logits[:, :, tokenizer.banned_ids] = -torch.inf
    log_probs = (label_logits - logits.float().logsumexp(dim=2)).masked_fill(labels == tokenizer.pad_id, 0)
    return [
        total / get_length_penalty(len(target) + 1, model.info.decode)
        for target, total in zip(targets, log_probs.sum(dim=1).tolist(), strict=True)
    ]


def attend_one_batch(compute_weights: CrossAttention, tokenizer: Tokenizer, pairs: list[TokenPair]) -> list[np.ndarray]:
    sources = [[*source, tokenizer.eos_id] for source, _ in pairs]
    targets = [[tokenizer.bos_id, *target] for _, target in pairs]
    weights = compute_weights(sources, targets)
    return [x[:, : len(target), : len(source)] for x, source, target in zip(weights, sources, targets, strict=True)]
