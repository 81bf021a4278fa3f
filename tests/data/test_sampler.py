from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.training.steps import SMALL_STORE
from transformer.data.sampler import BatchSampler, reverse_alternate_pairs, split_micro_batches
from transformer.data.token_store import TokenStore


def make_store(lengths):
    return TokenStore.from_ids([([5] * source, [6] * target) for source, target in lengths])


PAIR_LENGTHS = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=40)


@given(PAIR_LENGTHS, st.integers(1, 200))
def test_batches_respect_max_tokens_and_each_epoch_samples_each_pair_once(lengths, max_tokens):
    store, pair_count = make_store(lengths), len(lengths)
    sampler, sampled_indices = BatchSampler(store, [pair_count], [1.0], seed=3), []
    while len(sampled_indices) < 3 * pair_count:
        batch = sampler.get_batch(len(sampled_indices), max_tokens)
        assert len(batch) == 1 or store.count_target_tokens(batch).sum() <= max_tokens
        resumed_sampler = BatchSampler(store, [pair_count], [1.0], seed=3)
        assert batch.tolist() == resumed_sampler.get_batch(len(sampled_indices), max_tokens).tolist()
        sampled_indices += batch.tolist()
    for epoch in range(3):
        assert sorted(sampled_indices[epoch * pair_count : (epoch + 1) * pair_count]) == list(range(pair_count))


def test_corpus_weights_set_samples_per_epoch():
    sampler = BatchSampler(make_store([(1, 1)] * 30), [10, 10, 30], [3, 1, 0.5], seed=1)
    counts = Counter(sampler.get_batch(0, 10_000).tolist())
    assert [counts[index] for index in range(10)] == [3] * 10
    assert sorted(counts[index] for index in range(10, 30)) == [0] * 10 + [1] * 10


@given(PAIR_LENGTHS, st.integers(1, 100), st.integers(1, 5))
def test_micro_batches_of_all_ranks_partition_the_batch(lengths, max_tokens, world_size):
    store, pair_indices = make_store(lengths), np.arange(len(lengths))
    micro_batches = [
        micro_batch
        for rank in range(world_size)
        for micro_batch in split_micro_batches(store, pair_indices, max_tokens, rank, world_size)
    ]
    assert sorted(np.concatenate(micro_batches)) == list(pair_indices)
    for micro_batch in micro_batches:
        token_counts = store.lengths[micro_batch].max(axis=1) + 1
        assert token_counts.sum() <= max_tokens + token_counts.max()  # a pair is never split across micro-batches


def test_reverse_alternate_pairs_swaps_source_and_target_of_every_second_pair():
    store, pair_indices = reverse_alternate_pairs(SMALL_STORE, np.array([2, 0, 1]))
    expected = [SMALL_STORE.get_pair(2), SMALL_STORE.get_pair(0)[::-1], SMALL_STORE.get_pair(1)]
    assert list(map(store.get_pair, pair_indices)) == expected
