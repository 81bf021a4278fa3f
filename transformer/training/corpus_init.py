"""Initial weights from corpus statistics (train.head_start).

Embeddings start from a truncated SVD of PPMI co-occurrence counts, mixed across languages by IBM Model 1.
Cross-attention starts with tied query and key projections, and with an output projection that inverts the value
projection. So at first it retrieves the source token that is most similar to its query, and copies it.
"""

from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer.data.ibm_model1 import align_words
from transformer.data.token_store import Indices, TokenStore, get_sequence_positions
from transformer.model import MultiHeadAttention, Transformer

_MAX_LINKS = 2e7  # source length times target length, summed over the sampled pairs
_CONTEXT_WINDOW = 2  # tokens on each side
_POWER_ITERATIONS = 3
_TRANSLATION_WEIGHT, _NOISE_WEIGHT = 3.0, 0.1  # relative to a token's own co-occurrence vector
_EMBEDDING_NORM = 0.7
_QUERY_GAIN, _VALUE_GAIN = 1.2, 0.7


def _make_sparse_matrix(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """Values with the same index are summed."""
    with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns even with check_invariants=False
        return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape)


def _compute_ppmi(store: TokenStore, pair_indices: Indices, vocab_size: int) -> Tensor:
    """Positive pointwise mutual information, sparse: (vocabulary, contexts). A context is a token at an offset."""
    tokens = np.concatenate([store.get_tokens(pair_indices, side) for side in (0, 1)]).astype(np.int64)
    positions, entries = get_sequence_positions(store.lengths[pair_indices].T.flatten()), []
    for distance in range(1, _CONTEXT_WINDOW + 1):
        bigrams = (tokens[:-distance] * vocab_size + tokens[distance:])[positions[distance:] >= distance]
        unique_bigrams, bigram_counts = np.unique(bigrams, return_counts=True)
        left, right = np.divmod(unique_bigrams, vocab_size)
        entries += [(left, right + (2 * distance - 2) * vocab_size, bigram_counts)]
        entries += [(right, left + (2 * distance - 1) * vocab_size, bigram_counts)]
    token, context, counts = torch.from_numpy(np.concatenate(entries, axis=1))
    counts = counts.float()
    # The exponent 0.75 down-weights rare contexts, and the log1p factors down-weight rare entries and rare tokens.
    token_counts, context_counts = token.bincount(counts)[token], context.bincount(counts) ** 0.75
    weights = (counts / token_counts * context_counts.sum() / context_counts[context]).log_().relu_()
    weights *= counts.log1p()
    weights *= (token_counts / (2 * _CONTEXT_WINDOW)).log1p() / (token.bincount(weights**2).sqrt()[token] + 1e-9)
    return _make_sparse_matrix(token, context, weights, (vocab_size, 2 * _CONTEXT_WINDOW * vocab_size))


def _compute_svd_features(matrix: Tensor, width: int) -> Tensor:
    """U sqrt(S) of a randomized truncated SVD: (rows, width). A random rotation evens the channels' variances."""
    transposed, projection = matrix.T, torch.randn(len(matrix), width)
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(projection).Q
        projection = matrix @ (transposed @ basis)
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ projection)
    rotation = nn.init.orthogonal_(torch.empty(len(eigenvalues), width))
    return basis @ ((eigenvectors * eigenvalues.relu() ** 0.25) @ rotation)


def compute_corpus_embeddings(store: TokenStore, vocab_size: int, width: int) -> Tensor:
    """(vocab_size, width). Tokens that the corpus lacks get random embeddings."""
    pair_indices = np.arange(0, len(store), int(store.lengths.prod(axis=1, dtype=np.int64).sum() // _MAX_LINKS) + 1)
    ppmi = _compute_ppmi(store, pair_indices, vocab_size)
    is_seen = (ppmi @ torch.ones(ppmi.size(1), 1)).flatten() > 0
    features = _compute_svd_features(ppmi, width)[is_seen]
    monolingual = _NOISE_WEIGHT * F.normalize(torch.randn(vocab_size, width))
    monolingual[is_seen] += F.normalize(features - features.mean(0))

    sources, targets, weights = align_words(store, pair_indices, vocab_size)
    tokens, aligned_tokens, weights = torch.cat([sources, targets]), torch.cat([targets, sources]), weights.repeat(2)
    probabilities = weights / (tokens.bincount(weights)[tokens] + 0.5)  # smoothing discounts rare tokens
    translations = _make_sparse_matrix(tokens, aligned_tokens, probabilities, (vocab_size, vocab_size)) @ monolingual
    return _EMBEDDING_NORM * F.normalize(monolingual + _TRANSLATION_WEIGHT * translations)


@torch.no_grad()
def initialize_from_corpus(network: Transformer, store: TokenStore) -> None:
    network.embedding.weight.copy_(compute_corpus_embeddings(store, *network.embedding.weight.shape))
    for layer in network.decoder.layers:
        attention = cast(MultiHeadAttention, layer.cross_attention)
        attention.w_k.weight.copy_(attention.w_q.weight.mul_(_QUERY_GAIN))
        attention.w_o.weight.copy_(nn.init.orthogonal_(attention.w_v.weight, _VALUE_GAIN).T)
