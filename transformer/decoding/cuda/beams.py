"""The bookkeeping of `decoding.search.beam_search`, in tensors of fixed shape and without host synchronization.

Hypotheses are never copied. Each step records back pointers, which the host follows once the batch has finished.
"""

import numpy as np
import torch
from torch import Tensor

from transformer.decoding.backend import Hypothesis, SearchOptions
from transformer.decoding.cuda.decoder import SearchShape
from transformer.decoding.cuda.output_layer import BLOCK_SIZE
from transformer.decoding.search import PRUNE_LOOKAHEAD_TOKENS, Vocabulary, get_length_penalty, sample_tokens


def _select_continuations(log_probs: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The best `beam` sums of a hypothesis's score and a token's log-probability. They lie in the best `beam` blocks.

    log_probs: (rows, beam, columns); scores: (rows, beam).
    Returns the sums, best first, and their indices into (beam * columns): (rows, beam) each.
    """
    beam, column_count = log_probs.shape[1:]
    if beam == 1:
        best = log_probs.max(dim=2)
        return best.values + scores, best.indices
    block_maxima = log_probs.unflatten(2, (-1, BLOCK_SIZE)).amax(dim=3) + scores[:, :, None]
    blocks = block_maxima.flatten(1).topk(beam, sorted=False).indices
    indices = torch.add(torch.arange(BLOCK_SIZE, device=blocks.device), blocks[:, :, None], alpha=BLOCK_SIZE).flatten(1)
    totals = log_probs.flatten(1).gather(1, indices) + scores.gather(1, indices // column_count)
    best_totals = totals.topk(beam)
    return best_totals.values, indices.gather(1, best_totals.indices)


class BeamState:
    """Rows are sentences. `advance_beams` works on the first rows: as many as its argument has."""

    def __init__(
        self, shape: SearchShape, options: SearchOptions, vocabulary: Vocabulary, vocab_size: int, device: torch.device
    ) -> None:
        self.options, self.vocabulary, self.vocab_size = options, vocabulary, vocab_size
        sentence_count, _, step_count, beam = shape

        def allocate_rows(*row_shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(sentence_count, *row_shape, dtype=dtype, device=device)

        self.step = torch.zeros(1, dtype=torch.long, device=device)
        self.sentence_indices, self.limits, self.finished_counts = allocate_rows(), allocate_rows(1), allocate_rows(1)
        self.best_final_scores = allocate_rows(1, dtype=torch.float)
        self.tokens, self.scores = allocate_rows(beam), allocate_rows(beam, dtype=torch.float)  # -inf: inactive
        self.uniforms = allocate_rows(step_count, dtype=torch.float)  # for sampling
        # For each step: parent * vocab_size + token for each new hypothesis, and the score with which each former
        # hypothesis ended, or -inf.
        self.back_pointers = allocate_rows(step_count, beam)
        self.final_scores = allocate_rows(step_count, beam, dtype=torch.float)
        lengths = np.arange(1, step_count + 1)[:, None] + [0, PRUNE_LOOKAHEAD_TOKENS]
        self.length_penalties = torch.from_numpy(np.float32(get_length_penalty(lengths, options))).to(device)  # type: ignore[arg-type]

    def get_row_tensors(self) -> list[Tensor]:
        counters = [self.sentence_indices, self.limits, self.finished_counts, self.best_final_scores]
        return [*counters, self.tokens, self.scores, self.uniforms, self.back_pointers, self.final_scores]

    def reset_beams(self, limits: Tensor) -> None:
        """limits: (sentences, 1), the maximum length of each translation. It is 0 in a padding row."""
        self.step.zero_()
        torch.arange(len(limits), out=self.sentence_indices)
        self.limits.copy_(limits)
        self.finished_counts.zero_()
        self.tokens.fill_(self.vocabulary.bos_id)
        for scores in (self.scores, self.final_scores, self.best_final_scores):
            scores.fill_(-torch.inf)
        self.scores[:, :1].masked_fill_(limits > 0, 0)

    def advance_beams(self, log_probs: Tensor, is_first_step: bool) -> Tensor:
        """log_probs: (rows, beam, columns), which is overwritten. Returns the parent beams: (rows, beam)."""
        row_count, beam, column_count = log_probs.shape
        options, eos_id = self.options, self.vocabulary.eos_id
        scores, tokens = self.scores[:row_count], self.tokens[:row_count]
        is_at_limit = self.step >= self.limits[:row_count]
        if is_first_step:
            log_probs[:, :, eos_id].fill_(-torch.inf)
        end_scores = scores + log_probs[:, :, eos_id]
        if options.seed is not None:
            uniforms = self.uniforms[:row_count].index_select(1, self.step)
            log_probs = sample_tokens(log_probs[:, 0], uniforms[:, 0], options.temperature)[:, None]
            end_scores = end_scores.where(is_at_limit, scores + log_probs[:, :, eos_id])
        log_probs[:, :, eos_id].fill_(-torch.inf)
        new_scores, indices = _select_continuations(log_probs, scores.masked_fill(is_at_limit, -torch.inf))
        # An inactive beam can select a padding column.
        parents, new_tokens = indices // column_count, (indices % column_count).clamp_(max=self.vocab_size - 1)

        # An end token finishes a hypothesis if it is among the best `beam` of all candidates.
        top_scores = torch.cat([new_scores, end_scores], dim=1).topk(beam).values
        prune_margin = options.prune if beam > 1 else None
        end_threshold = top_scores[:, -1:]
        if prune_margin:
            prune_threshold = top_scores[:, :1] - prune_margin
            end_threshold = end_threshold.maximum(prune_threshold)
        penalty, lookahead_penalty = self.length_penalties.index_select(0, self.step)[0]
        final_scores = end_scores.masked_fill_(end_scores < end_threshold, -torch.inf).div_(penalty)
        finished_counts = self.finished_counts[:row_count].add_((final_scores > -torch.inf).sum(dim=1, keepdim=True))
        is_dropped = finished_counts >= beam
        if prune_margin:
            best_final_scores = self.best_final_scores[:row_count].clamp_(min=final_scores.amax(dim=1, keepdim=True))
            is_dropped = is_dropped | (new_scores < prune_threshold.maximum(best_final_scores * lookahead_penalty))
            suffixes = torch.add(new_tokens, tokens.gather(1, parents), alpha=self.vocab_size)  # the last two tokens
            is_dropped |= (suffixes[:, :, None] == suffixes[:, None]).tril_(-1).any(dim=2)

        scores.copy_(new_scores.masked_fill_(is_dropped, -torch.inf))
        tokens.copy_(new_tokens)
        back_pointers = torch.add(new_tokens, parents, alpha=self.vocab_size)
        self.back_pointers[:row_count].index_copy_(1, self.step, back_pointers[:, None])
        self.final_scores[:row_count].index_copy_(1, self.step, final_scores[:, None])
        self.step += 1
        return parents

    def get_unfinished_mask(self) -> Tensor:
        """(sentences,)"""
        return self.scores[:, 0] > -torch.inf

    def move_unfinished_rows_first(self) -> Tensor:
        """Returns the former index of each row: (sentences,)."""
        order = self.get_unfinished_mask().byte().argsort(descending=True, stable=True)
        for tensor in self.get_row_tensors():
            tensor.copy_(tensor[order])
        return order

    def copy_records(self, step_count: int) -> list[np.ndarray]:
        """The arguments of `trace_hypotheses` that are on the device."""
        tensors = self.sentence_indices, self.back_pointers[:, :step_count], self.final_scores[:, :step_count]
        return [tensor.to("cpu", copy=True).numpy() for tensor in tensors]


def trace_hypotheses(records: list[np.ndarray], limits: list[int], vocab_size: int) -> list[list[Hypothesis]]:
    """The finished hypotheses of each sentence, best first, from the result of `BeamState.copy_records`."""
    sentence_indices, back_pointers, final_scores = records
    rows, lengths, beams = (final_scores > -np.inf).nonzero()
    scores = final_scores[rows, lengths, beams]
    tokens = np.empty((len(rows), lengths.max(initial=0)), np.int64)
    for step in reversed(range(tokens.shape[1])):
        parents, tokens[:, step] = np.divmod(back_pointers[rows, step, beams], vocab_size)
        beams = np.where(step < lengths, parents, beams)
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    order = (-scores).argsort(kind="stable")
    columns = (x[order].tolist() for x in (sentence_indices[rows], tokens, lengths, scores))
    for index, token_ids, length, score in zip(*columns, strict=True):
        finished[index].append(Hypothesis(token_ids[:length], score, length == limits[index]))
    return finished
