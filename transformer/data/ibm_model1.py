"""Unsupervised word alignment with IBM Model 1 and a diagonal prior.

Both directions are trained jointly by EM (alignment by agreement): the weight of a link is the product of its
source-to-target and target-to-source posteriors.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from transformer.data.token_store import Indices, TokenStore

_EM_ITERATIONS = 4
_DIAGONAL_TENSION = 4  # the prior is exp(-tension * |source position - target position|), as in fast_align
_MIN_LINK_WEIGHT = 0.05
_LINKS_PER_BATCH = 2**17  # approximate number of candidate links, which bounds the size of the score tensors
# Expected counts are stored in a hash table keyed by (source token, target token), without collision handling. Few
# token pairs have significant weight, so collisions between them are rare.
_HASH_BUCKETS = 2**22
_HASH_MULTIPLIER = 2_654_435_761


def _iter_padded_batches(store: TokenStore, pair_indices: Indices) -> Iterator[list[Tensor]]:
    """Yield [source ids, source positions, target ids, target positions] for batches of pairs of similar length.

    Each tensor is (batch, padded length of that side). Positions are relative: below 1 for tokens, above 1 for padding.
    """
    max_lengths = store.lengths[pair_indices].max(axis=1).astype(np.int64)
    order = np.argsort(max_lengths, kind="stable")
    batch_ids = (max_lengths[order] ** 2).cumsum() // _LINKS_PER_BATCH
    for batch_indices in np.split(pair_indices[order], np.flatnonzero(np.diff(batch_ids)) + 1):
        tensors = []
        for side, lengths in enumerate(torch.from_numpy(store.lengths[batch_indices]).T):
            positions = (torch.arange(int(lengths.max())) + 0.5) / lengths[:, None]
            ids = torch.zeros_like(positions, dtype=torch.long)
            ids[positions < 1] = torch.from_numpy(store.get_tokens(batch_indices, side).astype(np.int64))
            tensors += [ids, positions]
        yield tensors


def align_words(store: TokenStore, pair_indices: Indices, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the source token ids, target token ids and weights of the alignment links, each of shape (links,).

    Weights are at most 1. Only links with a weight above _MIN_LINK_WEIGHT are returned.
    """
    batches = list(_iter_padded_batches(store, pair_indices))
    links = []
    link_counts = torch.ones(_HASH_BUCKETS)
    token_counts = torch.ones(2, vocab_size)  # the marginals of link_counts: row 0 by source token, row 1 by target
    for iteration in range(_EM_ITERATIONS):
        new_link_counts, new_token_counts = torch.zeros_like(link_counts), torch.ones_like(token_counts)
        for source, source_positions, target, target_positions in batches:
            # buckets, prior, scores and weights are (batch, source length, target length).
            rows, columns = source_positions[:, :, None], target_positions[:, None, :]
            buckets = (source[:, :, None] * _HASH_MULTIPLIER + target[:, None, :]).bitwise_and_(_HASH_BUCKETS - 1)
            prior = (rows - columns).abs_().mul_(-_DIAGONAL_TENSION).exp_().mul_(rows < 1).mul_(columns < 1)
            scores = prior.mul_(link_counts.take(buckets))
            # E-step: the posterior of each link in each direction.
            forward = scores / token_counts[0, source, None]
            backward = scores / token_counts[1, target][:, None, :]
            forward.div_(forward.sum(1, keepdim=True) + 1e-20)
            backward.div_(backward.sum(2, keepdim=True) + 1e-20)
            weights = forward.mul_(backward)
            if iteration < _EM_ITERATIONS - 1:
                # M-step: the expected count of a link is the geometric mean of its two posteriors.
                expected_counts = weights.sqrt_()
                new_link_counts.scatter_add_(0, buckets.flatten(), expected_counts.flatten())
                new_token_counts[0].scatter_add_(0, source.flatten(), expected_counts.sum(2).flatten())
                new_token_counts[1].scatter_add_(0, target.flatten(), expected_counts.sum(1).flatten())
            else:
                pair, i, j = (weights > _MIN_LINK_WEIGHT).nonzero(as_tuple=True)
                links.append((source[pair, i], target[pair, j], weights[pair, i, j]))
        link_counts, token_counts = new_link_counts, new_token_counts
    source_ids, target_ids, link_weights = map(torch.cat, zip(*links, strict=True))
    return source_ids, target_ids, link_weights
