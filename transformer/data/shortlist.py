"""Lexical shortlist (vocabulary selection): decoding computes logits only for the likely target tokens of a sentence.

A sentence's shortlist consists of the common tokens, which all sentences share, followed by per-sentence candidates:
its own source tokens, so that names and numbers can be copied, and the target tokens that co-occur most with them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from transformer.data.token_store import Indices, TokenStore, get_sequence_positions
from transformer.text.tokenizer import SPACE_SYMBOL, Tokenizer

_CANDIDATES_PER_SOURCE_TOKEN = 4
_LEXICON_WIDTH = 32  # entries stored per source token
_COPY_WEIGHT = 1e4  # weight of the source token itself; exceeds any sum of co-occurrence weights
_VARIANT_WEIGHT, _MAX_VARIANT_TOKENS = 1e2, 4
_MIN_PAIRS = 10_000
_MAX_PAIRS = 500_000
_HELD_OUT_PAIRS = 1000
_MAX_PAIRS_PER_TOKEN = 200  # occurrences of each source token that are used for co-occurrence counts
_COOCCURRENCES_PER_CHUNK = 2**22
_FREQUENT_TOKEN_COUNT = 256  # the most frequent target tokens are always common, so the lexicon excludes them
_MIN_COVERAGE = 0.97  # fraction of held-out target tokens that the shortlist must contain
_MIN_COMMON_TOKENS = 1024
_COMMON_TOKEN_MULTIPLE = 128


@dataclass(frozen=True)
class Shortlist:
    """The field names are the tensor names in shortlist.safetensors. `companions` and `weights` form the lexicon."""

    common: Tensor  # (common tokens,): ascending ids, so each special token's index equals its id
    companions: Tensor  # (vocab_size, lexicon width): for each source token, its own id, then its likely target ids
    weights: Tensor  # (vocab_size, lexicon width): the score of each entry of `companions`

    @cached_property
    def uncommon_ids(self) -> Tensor:
        """The ascending ids that are not in `common`: (vocab_size - common tokens,)."""
        return torch.ones(len(self.companions), dtype=torch.bool).index_fill_(0, self.common, False).nonzero()[:, 0]

    def select_candidates(self, source_ids: Tensor, count: int) -> Tensor:
        """Return the `count` highest-scoring tokens outside `common` for each sentence: (batch, count).

        source_ids: (batch, source length), padded with a special token.
        """
        batch_size, vocab_size = len(source_ids), len(self.companions)
        lexicon_ids = self.companions[source_ids].flatten(1).long()
        scores = torch.zeros(batch_size, vocab_size)
        scores.scatter_add_(1, lexicon_ids, self.weights[source_ids].flatten(1)).index_fill_(1, self.common, -1)
        # topk over the full vocabulary is slow. Restrict it to the lexicon entries, plus `count` uncommon tokens that
        # guarantee enough distinct candidates.
        pool_ids = torch.cat([lexicon_ids, self.uncommon_ids[:count].expand(batch_size, -1)], dim=1)
        # Deduplicate: scatter_ records one column per id, and the other occurrences of that id are masked.
        columns = torch.arange(pool_ids.size(1)).expand_as(pool_ids)
        column_by_id = torch.empty_like(scores, dtype=torch.long).scatter_(1, pool_ids, columns)
        is_duplicate = column_by_id.gather(1, pool_ids) != columns
        pool_scores = scores.gather(1, pool_ids).masked_fill_(is_duplicate, -1)
        return pool_ids.gather(1, pool_scores.topk(count, sorted=False).indices)

    def get_candidate_count(self, source_length: int) -> int:
        return min(_CANDIDATES_PER_SOURCE_TOKEN * source_length, len(self.uncommon_ids))


def _rank_within_groups(sorted_group_ids: Indices) -> Indices:
    """[4, 4, 7, 7, 7] -> [0, 1, 0, 1, 2]"""
    return get_sequence_positions(np.bincount(sorted_group_ids))


def _build_lexicon(
    store: TokenStore, pair_indices: Indices, target_counts: Indices, excluded_ids: Indices
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return `Shortlist.companions`, `Shortlist.weights` and the predictability of each target token, (vocab_size,).

    Predictability is the largest fraction of a target token's occurrences that a single source token accounts for.
    `target_counts` is (vocab_size,). Target tokens in `excluded_ids` get no co-occurrence entries.
    """
    vocab_size = len(target_counts)
    ids = np.zeros((vocab_size, _LEXICON_WIDTH), np.int32)
    weights = np.zeros((vocab_size, _LEXICON_WIDTH), np.float32)
    ids[:, 0], weights[:, 0] = np.arange(vocab_size), _COPY_WEIGHT
    predictability = np.zeros(vocab_size)

    # One element per source token occurrence, sorted by token id and limited to _MAX_PAIRS_PER_TOKEN for each id.
    source_tokens = store.get_tokens(pair_indices, 0).astype(np.int64)
    source_counts = np.bincount(source_tokens)
    order = source_tokens.argsort(kind="stable")
    order = order[_rank_within_groups(source_tokens[order]) < _MAX_PAIRS_PER_TOKEN]
    source_tokens = source_tokens[order]
    occurrence_pairs = np.repeat(pair_indices, store.lengths[pair_indices, 0])[order]
    target_lengths = store.lengths[occurrence_pairs, 1].astype(np.int64)

    # All occurrences of a source token get the chunk id of its first occurrence, so its counts are never split.
    chunk_ids = target_lengths.cumsum()[np.searchsorted(source_tokens, source_tokens)] // _COOCCURRENCES_PER_CHUNK
    for chunk in np.split(np.arange(len(occurrence_pairs)), np.flatnonzero(np.diff(chunk_ids)) + 1):
        # A key encodes a co-occurrence as source id * vocab_size + target id.
        keys = np.repeat(source_tokens[chunk], target_lengths[chunk]) * vocab_size
        keys += store.get_tokens(occurrence_pairs[chunk], 1)
        keys = keys[~np.isin(keys % vocab_size, excluded_ids, kind="table")]
        keys, cooccurrence_counts = np.unique(keys, return_counts=True)
        source, target = np.divmod(keys, vocab_size)
        p_target_given_source = cooccurrence_counts / (np.minimum(source_counts[source], _MAX_PAIRS_PER_TOKEN) + 1)
        estimated_joint_counts = p_target_given_source * source_counts[source]
        p_source_given_target = np.minimum(1, estimated_joint_counts / (target_counts[target] + 1))
        np.maximum.at(predictability, target, p_source_given_target * (p_target_given_source > 0.1))
        scores = p_target_given_source * p_source_given_target**0.3
        # Store each source token's targets by descending score, after the copy entry in column 0.
        entries, columns = np.lexsort((-scores, source)), 1 + _rank_within_groups(source)
        entries, columns = entries[columns < _LEXICON_WIDTH], columns[columns < _LEXICON_WIDTH]
        ids[source[entries], columns] = target[entries]
        weights[source[entries], columns] = scores[entries]
    return torch.from_numpy(ids), torch.from_numpy(weights), predictability


def add_spacing_variants(shortlist: Shortlist, tokenizer: Tokenizer) -> Shortlist:
    """Add the tokens that a copy needs where it gains or loses a leading space: "(Obama" and " Obama" share none."""
    pieces = [tokenizer.get_piece(token) for token in range(len(tokenizer))]
    ids_by_piece = {piece: token for token, piece in enumerate(pieces)}
    variants = np.zeros((len(pieces), _MAX_VARIANT_TOKENS), np.int32)
    copied_texts = {}
    for token, piece in enumerate(pieces):
        if not piece.startswith(SPACE_SYMBOL):
            variants[token, 0] = ids_by_piece.get(SPACE_SYMBOL + piece, ids_by_piece.get(SPACE_SYMBOL, 0))
        elif piece[1:2].isupper() or piece[1:2].isdigit():
            copied_texts[token] = piece[1:]
    for token, ids in zip(copied_texts, tokenizer.encode_without_space([*copied_texts.values()], True), strict=True):
        variants[token, : len(ids)] = ids[:_MAX_VARIANT_TOKENS]
    companions = torch.from_numpy(variants)
    weights = torch.full(companions.shape, _VARIANT_WEIGHT)  # id 0 is a common token, so its weight has no effect
    return Shortlist(
        shortlist.common, torch.cat([shortlist.companions, companions], 1), torch.cat([shortlist.weights, weights], 1)
    )


def extend_shortlist(shortlist: Shortlist, store: TokenStore) -> Shortlist:
    """Add the frequent tokens and the lexicon of a fine-tuning corpus, without removing any general entry."""
    pair_indices = np.arange(0, len(store), len(store) // _MAX_PAIRS + 1)
    target_counts = np.bincount(store.get_tokens(pair_indices, 1), minlength=len(shortlist.companions))
    frequent_ids = np.argsort(-target_counts, kind="stable")[:_FREQUENT_TOKEN_COUNT]
    common_ids = np.union1d(shortlist.common.numpy(), frequent_ids)
    companions, weights, _ = _build_lexicon(store, pair_indices, target_counts, common_ids)
    return Shortlist(
        torch.from_numpy(common_ids),
        torch.cat([shortlist.companions, companions[:, 1:]], dim=1),  # column 0 is the copy entry
        torch.cat([shortlist.weights, weights[:, 1:]], dim=1),
    )


def learn_shortlist(store: TokenStore, tokenizer: Tokenizer) -> Shortlist | None:
    """Build a shortlist with enough common tokens to reach _MIN_COVERAGE on held-out pairs.

    Return None if the corpus or the vocabulary is too small, or if more than half of the vocabulary would be common,
    because the speedup would then be small.
    """
    vocab_size = len(tokenizer)
    if len(store) < _MIN_PAIRS or vocab_size < 2 * _MIN_COMMON_TOKENS:
        return None
    sample_indices = np.random.default_rng(0).choice(len(store), min(len(store), _MAX_PAIRS), replace=False)
    held_out_indices, train_indices = sample_indices[:_HELD_OUT_PAIRS], sample_indices[_HELD_OUT_PAIRS:]
    target_counts = np.bincount(store.get_tokens(train_indices, 1), minlength=vocab_size)
    special_ids = np.arange(1 + max(tokenizer.eos_id, *tokenizer.banned_ids))
    always_common_ids = np.union1d(special_ids, np.argsort(-target_counts, kind="stable")[:_FREQUENT_TOKEN_COUNT])
    companions, weights, predictability = _build_lexicon(store, train_indices, target_counts, always_common_ids)

    # Rank tokens by the occurrences that no source token predicts, rather than by raw frequency. This favors tokens
    # such as inflectional suffixes, which the lexicon would miss.
    priority = target_counts * (1 - predictability)
    priority[always_common_ids] = np.inf
    ranked_ids = np.argsort(-priority, kind="stable")
    rank_by_id = ranked_ids.argsort()

    # A held-out target token is covered if it is a candidate (rank 0 here) or if the common tokens include its rank.
    minimal_shortlist = Shortlist(torch.from_numpy(ranked_ids[:_MIN_COMMON_TOKENS]), companions, weights)
    required_ranks = []
    for source, target in map(store.get_pair, held_out_indices):
        candidate_count = minimal_shortlist.get_candidate_count(len(source))
        candidates = minimal_shortlist.select_candidates(torch.tensor([source], dtype=torch.long), candidate_count)
        required_ranks.append(rank_by_id[target] * ~np.isin(target, candidates[0].numpy()))
    coverage_rank = int(np.quantile(np.concatenate(required_ranks), _MIN_COVERAGE))
    common_count = max(_MIN_COMMON_TOKENS, (coverage_rank // _COMMON_TOKEN_MULTIPLE + 1) * _COMMON_TOKEN_MULTIPLE)
    if common_count > vocab_size // 2:
        return None
    return Shortlist(torch.from_numpy(np.sort(ranked_ids[:common_count])), companions, weights)
