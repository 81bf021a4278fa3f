import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_random_network
from transformer.data import ibm_model1
from transformer.data.token_store import TokenStore
from transformer.training import corpus_init

SENTENCES = st.lists(st.integers(4, 15), min_size=1, max_size=6)
CORPORA = st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=8)


def compute_reference_links(pairs):
    """IBM Model 1 without batching or hashing. Returns (source id, target id, weight) for each link."""
    link_counts, source_counts, target_counts = None, Counter(), Counter()
    for _ in range(4):
        links = []
        for source, target in pairs:
            scores = np.ones((len(source), len(target)))
            for i, j in np.ndindex(scores.shape):
                scores[i, j] = math.exp(-4 * abs((i + 0.5) / len(source) - (j + 0.5) / len(target)))
                scores[i, j] *= link_counts[source[i], target[j]] if link_counts else 1
            forward = scores / [[1 + source_counts[token]] for token in source]
            backward = scores / [1 + target_counts[token] for token in target]
            weights = forward / forward.sum(0) * backward / backward.sum(1, keepdims=True)
            links += [(source[i], target[j], weights[i, j]) for i, j in np.ndindex(scores.shape)]
        link_counts, source_counts, target_counts = Counter(), Counter(), Counter()
        for source_id, target_id, weight in links:
            link_counts[source_id, target_id] += weight**0.5
            source_counts[source_id] += weight**0.5
            target_counts[target_id] += weight**0.5
    return links


def sum_link_weights(links):
    total_weights = np.zeros((16, 16))
    for source_id, target_id, weight in links:
        total_weights[source_id, target_id] += float(weight)
    return total_weights


@given(CORPORA, st.sampled_from([1, 40, 10_000]))
@settings(max_examples=20)
def test_align_words_matches_reference_for_any_batch_size(pairs, links_per_batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ibm_model1, "_LINKS_PER_BATCH", links_per_batch)
        patch.setattr(ibm_model1, "_MIN_LINK_WEIGHT", 0)
        source_ids, target_ids, weights = ibm_model1.align_words(TokenStore.from_ids(pairs), np.arange(len(pairs)), 16)
    actual = sum_link_weights(zip(source_ids, target_ids, weights, strict=True))
    np.testing.assert_allclose(actual, sum_link_weights(compute_reference_links(pairs)), atol=1e-4)


def test_embeddings_cluster_by_word_class_and_match_translations_despite_reversed_word_order():
    rng, word_classes = random.Random(0), [range(0, 40), range(40, 80), range(80, 120)]
    sources = [[rng.choice(word_class) for word_class in word_classes] for _ in range(4000)]
    store = TokenStore.from_ids([(source, [word + 120 for word in reversed(source)]) for source in sources])
    embeddings = F.normalize(corpus_init.compute_corpus_embeddings(store, 250, 64))
    similarity = embeddings @ embeddings.T
    monolingual_similarity, cross_lingual_similarity = similarity[:120, :120], similarity[:120, 120:240]
    same_class_mask = torch.block_diag(*[torch.ones(40, 40)] * 3).bool()
    assert monolingual_similarity[same_class_mask].mean() > monolingual_similarity[~same_class_mask].mean() + 0.3
    assert (cross_lingual_similarity.argmax(dim=1) == torch.arange(120)).float().mean() > 0.9


def test_randomized_svd_features_match_full_svd():
    matrix = torch.randn(30, 5) @ torch.randn(5, 50)
    features = corpus_init._compute_svd_features(matrix.to_sparse(), 5)
    u, s, _ = torch.linalg.svd(matrix)
    torch.testing.assert_close(features @ features.T, u[:, :5] * s[:5] @ u[:, :5].T, atol=1e-3, rtol=0)


@given(CORPORA, st.sampled_from([2, 32]))
@settings(max_examples=20)
def test_initial_embeddings_have_equal_norm_for_any_corpus(pairs, d_model):
    network = make_random_network(20, d_model=d_model)
    corpus_init.initialize_from_corpus(network, TokenStore.from_ids(pairs))
    torch.testing.assert_close(network.embedding.weight.norm(dim=1), torch.full((20,), 0.7))
