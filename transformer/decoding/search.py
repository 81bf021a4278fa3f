"""Beam search and sampling over an `IncrementalDecoder`.

Vocabulary-sized tensors stay on the model's device. Only the top-k tokens of each hypothesis are copied to numpy, where
the many small operations of the bookkeeping cost a fraction of what they do in torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from transformer.config import DecodeConfig
from transformer.decoding.backend import Hypothesis
from transformer.decoding.topk import ScoreMatrix, select_candidates

PRUNE_LOOKAHEAD_TOKENS = 2
_RECOMBINATION_TOKENS = 2


class IncrementalDecoder(Protocol):
    """A batch of sentences, each with up to `beam` hypotheses that grow by one token per step.

    The search identifies a token by its column in the logits. For the special tokens, that must be the token id.
    """

    def decode_step(self, tokens: np.ndarray, active_mask: np.ndarray) -> ScoreMatrix:
        """Append `tokens` where `active_mask` is True: both (sentences, beam). Returns logits: (active, columns).

        Each row may be divided by its own positive constant, which `apply_row_scales` must then undo.
        """

    def apply_row_scales(self, logits: ScoreMatrix) -> ScoreMatrix:
        """From the result of `decode_step` to the true logits, in place. Greedy search needs only their order."""
        return logits

    def compute_log_probs(self, logits: ScoreMatrix, normalize: bool) -> ScoreMatrix:
        """The log-softmax of each row in fp32, in place if possible. Unless `normalize`, only the order is right."""
        if not normalize:
            return logits
        logits = torch.as_tensor(logits).float()
        return torch.log_softmax(logits, 1, out=logits)

    def reorder_beams(self, parents: np.ndarray) -> None:
        """Hypothesis [s, b] now continues the former hypothesis [s, parents[s, b]]."""

    def compact_batch(self, rows: np.ndarray) -> None:
        """Row i becomes the former row rows[i]. The other sentences leave the batch."""

    def get_token_ids(self, sentence_index: int, columns: list[int]) -> list[int]:
        """The token ids of logit `columns`, for a sentence's index in the initial batch."""
        return columns


class Vocabulary(Protocol):
    bos_id: int
    eos_id: int

    @property
    def banned_ids(self) -> list[int]: ...


@dataclass(frozen=True)
class Sampling:
    uniforms: np.ndarray  # (sentences, steps), uniform in [0, 1)
    temperature: float


def get_length_penalty(length: int, settings: DecodeConfig) -> float:
    """With length_offset=5 this is the paper's ((5 + L) / 6)^alpha; with length_offset=0 it is L^alpha."""
    return ((settings.length_offset + length) / (settings.length_offset + 1)) ** settings.length_penalty


def beam_search(
    model: IncrementalDecoder,
    limits: Sequence[int],
    settings: DecodeConfig,
    vocabulary: Vocabulary,
    sampling: Sampling | None = None,
    scored: bool = True,
) -> list[list[Hypothesis]]:
    """The finished hypotheses of each sentence, best first. Sentence i gets 1 to limits[i] tokens.

    Greedy search and sampling both use beam=1. Unless `scored`, greedy search skips the softmax and scores NaN.
    """
    beam, eos_id, banned_ids = settings.beam, vocabulary.eos_id, vocabulary.banned_ids
    prune_margin = settings.prune if beam > 1 else None
    normalize = scored or beam > 1 or sampling is not None
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    finished_counts, best_finished_scores = np.zeros(len(limits), int), np.full(len(limits), -np.inf)
    sentence_indices, max_lengths = np.arange(len(limits)), np.array(limits)  # sentence_indices: one for each batch row
    history = np.full((len(limits), beam, 1), vocabulary.bos_id)
    scores = np.full((len(limits), beam), -np.inf, np.float32)  # -inf marks an inactive beam
    scores[:, 0] = 0

    for length in range(max(limits) + 1):
        active_mask = scores > -np.inf
        logits = model.decode_step(history[:, :, -1], active_mask)
        for token in banned_ids:
            logits[:, token] = -np.inf
        log_probs = model.compute_log_probs(model.apply_row_scales(logits) if normalize else logits, normalize)
        if length == 0:
            log_probs[:, eos_id] = -np.inf
        if length in limits:
            at_limit = np.flatnonzero(max_lengths[sentence_indices[active_mask.nonzero()[0]]] == length).tolist()
            log_probs[at_limit, :eos_id] = log_probs[at_limit, eos_id + 1 :] = -np.inf
        if sampling:
            log_probs = sample_tokens(log_probs, sampling.uniforms[sentence_indices, length], sampling.temperature)

        # At most `beam` of the 2 * beam candidates end, so the others can always refill the beam.
        scores, parents, tokens = select_candidates(log_probs, active_mask, scores)
        if prune_margin:
            scores[scores < scores[:, :1] - prune_margin] = -np.inf
        is_done = tokens == eos_id
        rows, ranks = (is_done & (scores > -np.inf))[:, :beam].nonzero()
        if len(rows):
            sequences = history[rows, parents[rows, ranks], 1:].tolist()
            final_scores = scores[rows, ranks] / get_length_penalty(length + 1, settings)
            np.maximum.at(best_finished_scores, sentence_indices[rows], final_scores)
            np.add.at(finished_counts, sentence_indices[rows], 1)
            for index, columns, score in zip(
                sentence_indices[rows].tolist(), sequences, final_scores.tolist(), strict=True
            ):
                token_ids = model.get_token_ids(index, columns)
                finished[index].append(Hypothesis(token_ids, score if normalize else np.nan, limits[index] == length))
        if prune_margin:
            # Keep a hypothesis if its score, normalized for a slightly greater length, reaches the best finished score.
            lookahead_penalty = get_length_penalty(length + 1 + PRUNE_LOOKAHEAD_TOKENS, settings)
            is_done |= scores < best_finished_scores[sentence_indices, None] * lookahead_penalty

        scores[is_done] = -np.inf
        if beam > 1:
            row_indices = np.arange(len(scores))[:, None]
            kept_indices = row_indices, is_done.argsort(axis=1, kind="stable")[:, :beam]
            scores, parents, tokens = scores[kept_indices], parents[kept_indices], tokens[kept_indices]
            history = history[row_indices, parents]
            model.reorder_beams(parents)
        history = np.concatenate([history, tokens[:, :, None]], axis=2)
        if prune_margin:
            scores[_find_recombined_hypotheses(history)] = -np.inf

        is_unfinished = (scores[:, 0] > -np.inf) & (finished_counts[sentence_indices] < beam)
        if np.count_nonzero(is_unfinished) < len(sentence_indices):
            kept_rows = _get_compacted_rows(is_unfinished)
            if not len(kept_rows):
                break
            sentence_indices, scores, history = sentence_indices[kept_rows], scores[kept_rows], history[kept_rows]
            model.compact_batch(kept_rows)
    return [sorted(hypotheses, key=lambda hypothesis: -hypothesis.score) for hypotheses in finished]


def _find_recombined_hypotheses(history: np.ndarray) -> np.ndarray:
    """Hypotheses that have the same suffix as a better one, and so are unlikely to overtake it.

    history: (sentences, beam, tokens), best first. Returns a mask: (sentences, beam).
    """
    suffixes = history[:, :, -_RECOMBINATION_TOKENS:]
    return (suffixes[:, :, None] == suffixes[:, None]).all(axis=3).argmax(axis=2) < np.arange(history.shape[1])


def _get_compacted_rows(keep_mask: np.ndarray) -> np.ndarray:
    """The rows to keep, with the last ones moved into the removed rows, so that a KV cache copies the fewest."""
    rows = np.arange(np.count_nonzero(keep_mask))
    rows[~keep_mask[: len(rows)]] = len(rows) + keep_mask[len(rows) :].nonzero()[0]
    return rows


def sample_tokens(log_probs: ScoreMatrix, uniforms: np.ndarray | Tensor, temperature: float) -> Tensor:
    """Inverse-CDF sampling. uniforms: (sentences,). Returns `log_probs` with all but the sampled token at -inf."""
    log_probs = torch.as_tensor(log_probs).float()
    cdf = (log_probs / temperature).softmax(dim=1).cumsum(dim=1)
    thresholds = torch.as_tensor(uniforms, device=cdf.device)[:, None] * cdf[:, -1:]
    sampled = torch.searchsorted(cdf, thresholds, right=True).clamp_(max=cdf.size(1) - 1)  # in range even for NaN
    return torch.full_like(log_probs, -torch.inf).scatter_(1, sampled, log_probs.gather(1, sampled))
