"""Sample the batch of each training step, shard it across ranks and split it into micro-batches."""

import numpy as np

from transformer.data.token_store import Indices, TokenStore


class BatchSampler:
    """An infinite stream of pair indices, reshuffled each epoch. A position in the stream is enough to resume it."""

    def __init__(self, store: TokenStore, corpus_ends: list[int], weights: list[float], seed: int) -> None:
        self.store, self.seed = store, seed
        # For each non-empty corpus: (index of its first pair, pair count, samples per epoch).
        self.corpora = [
            (start, end - start, max(1, round((end - start) * weight)))
            for start, end, weight in zip([0, *corpus_ends], corpus_ends, weights, strict=False)
            if end > start
        ]
        self.epoch_size = sum(sample_count for _, _, sample_count in self.corpora)
        self._epoch_cache: dict[int, Indices] = {}

    def _get_epoch_indices(self, epoch: int) -> Indices:
        """Return the shuffled pair indices of `epoch`: (epoch_size,)."""
        if epoch not in self._epoch_cache:
            rng = np.random.default_rng([self.seed, epoch])
            indices_by_corpus = [
                start + np.resize(rng.permutation(pair_count), sample_count)
                for start, pair_count, sample_count in self.corpora
            ]
            indices = np.concatenate(indices_by_corpus)
            rng.shuffle(indices)
            # A batch can span two epochs, so the previous epoch stays cached.
            self._epoch_cache = {key: value for key, value in self._epoch_cache.items() if key == epoch - 1}
            self._epoch_cache[epoch] = indices
        return self._epoch_cache[epoch]

    def get_batch(self, position: int, max_tokens: int) -> Indices:
        """Return the pair indices from `position` onward that fit in `max_tokens` target tokens.

        The batch has at least one pair and at most `epoch_size` pairs.
        """
        epoch, offset = divmod(position, self.epoch_size)
        max_pairs = min(max_tokens, self.epoch_size)
        indices = self._get_epoch_indices(epoch)[offset : offset + max_pairs]
        if len(indices) < max_pairs:
            indices = np.concatenate([indices, self._get_epoch_indices(epoch + 1)[: max_pairs - len(indices)]])
        batch_size = int(np.searchsorted(self.store.count_target_tokens(indices).cumsum(), max_tokens, side="right"))
        return indices[: max(1, batch_size)]


def reverse_alternate_pairs(store: TokenStore, pair_indices: Indices) -> tuple[TokenStore, Indices]:
    """Copy the pairs to a new store, swapping source and target in every second one. Return it and its indices."""
    pairs = [
        (target, source) if i % 2 else (source, target)
        for i, (source, target) in enumerate(map(store.get_pair, pair_indices))
    ]
    return TokenStore.from_ids(pairs), np.arange(len(pair_indices))


def split_micro_batches(
    store: TokenStore, pair_indices: Indices, max_tokens: int, rank: int = 0, world_size: int = 1, worker_count: int = 1
) -> list[Indices]:
    """Return this rank's shard of `pair_indices`, sorted by length, as micro-batches of about equal token count.

    Any `worker_count` micro-batches together hold at most about `max_tokens`, counting each pair's longer side.
    """
    lengths = store.lengths[pair_indices].max(axis=1).astype(np.int64) + 1
    shard = np.argsort(lengths, kind="stable")[rank::world_size]  # round-robin by length balances the shards
    shard_lengths = lengths[shard]
    shard_tokens = int(shard_lengths.sum())
    micro_batch_count = worker_count * -(-shard_tokens // max_tokens)
    # Each pair goes to the micro-batch whose token range contains its midpoint.
    midpoints = shard_lengths.cumsum() - shard_lengths / 2
    boundaries = np.arange(1, micro_batch_count) * shard_tokens / max(1, micro_batch_count)
    micro_batches = np.split(pair_indices[shard], np.searchsorted(midpoints, boundaries))
    return [micro_batch for micro_batch in micro_batches if len(micro_batch)]
