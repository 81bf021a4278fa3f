"""Top-k selection over the vocabulary, for beam search."""

import numpy as np
import torch
from torch import Tensor

type ScoreMatrix = Tensor | np.ndarray  # (hypotheses, vocabulary), in the array type of the backend

_MAX_ARGMAX_PASSES = 16  # for a larger k, torch.topk is faster
_BLOCK_SIZE = 128  # columns
_MIN_COLUMNS_FOR_BLOCKS = 64 * _BLOCK_SIZE


def _select_topk_by_argmax(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """k passes of argmax, which unlike topk uses SIMD instructions. Overwrites the selected entries of `scores`."""
    rows = np.arange(len(scores))
    values, columns = np.empty((k, len(scores)), scores.dtype), np.empty((k, len(scores)), np.intp)
    for rank in range(k):
        maxima = rows, scores.argmax(axis=1, out=columns[rank])
        values[rank], scores[maxima] = scores[maxima], -np.inf
    return values.T, columns.T


def _select_topk_by_blocks(scores: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The top k entries are in the k blocks with the largest maxima, or in the remainder after the last block."""
    blocks, rows = scores.unfold(1, _BLOCK_SIZE, _BLOCK_SIZE), np.arange(len(scores))[:, None]
    block_indices = np.full((len(blocks), k + 1), blocks.size(1))  # the last column is the remainder's index
    maxima = blocks.amax(dim=2).nan_to_num_()  # with -inf among the maxima, a block could be selected twice
    block_indices[:, :k] = _select_topk_by_argmax(maxima.numpy(), k)[1]
    selected_blocks = blocks.numpy()[rows, block_indices[:, :k]].reshape(len(blocks), -1)
    remainder = scores.numpy()[:, blocks[0].numel() :]
    values, offsets = _select_topk_by_argmax(np.concatenate([selected_blocks, remainder], axis=1), k)
    return values, block_indices[rows, offsets // _BLOCK_SIZE] * _BLOCK_SIZE + offsets % _BLOCK_SIZE


def _select_topk(scores: ScoreMatrix, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k largest entries of each row, and their columns: (rows, k) each. May overwrite `scores`."""
    if k > _MAX_ARGMAX_PASSES or (isinstance(scores, Tensor) and not scores.is_cpu):
        top = torch.as_tensor(scores).topk(k)
        return top.values.float().cpu().numpy(), top.indices.cpu().numpy()
    array = scores.float().numpy() if isinstance(scores, Tensor) else scores
    if k > 1 and array.shape[1] >= _MIN_COLUMNS_FOR_BLOCKS:
        return _select_topk_by_blocks(torch.from_numpy(array), k)
    return _select_topk_by_argmax(array, k)


def select_candidates(
    log_probs: ScoreMatrix, active_mask: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best continuations of each sentence, best first, from the top beam + 1 tokens of each hypothesis.

    log_probs: (active, vocabulary), which may be overwritten; active_mask, scores: (sentences, beam).
    Returns their total scores, their parent beams and their tokens: (sentences, up to 2 * beam) each.
    """
    sentence_count, beam = scores.shape
    if beam == 1:  # if the best token ends the sentence, no other is needed
        values, tokens = _select_topk(log_probs, 1)
        return scores + values, np.zeros(tokens.shape, np.intp), tokens
    k = min(beam + 1, log_probs.shape[1])  # one hypothesis can fill the beam even if one of its tokens is the end token
    totals, tokens = np.zeros((sentence_count, beam, k), np.float32), np.zeros((sentence_count, beam, k), np.intp)
    totals[active_mask], tokens[active_mask] = _select_topk(log_probs, k)
    totals = (totals + scores[:, :, None]).reshape(sentence_count, -1)
    rows, order = np.arange(sentence_count)[:, None], (-totals).argsort(axis=1, kind="stable")[:, : 2 * beam]
    return totals[rows, order], order // k, tokens.reshape(sentence_count, -1)[rows, order]
