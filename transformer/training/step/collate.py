"""Collation, on the host. Sentences are packed end to end in (tokens,) tensors, and only attention separates them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from transformer.config import TrainConfig
from transformer.data.sampler import split_micro_batches
from transformer.data.token_store import Indices, TokenStore, get_sequence_positions
from transformer.runtime.devices import copy_to_device
from transformer.runtime.distributed import DistributedContext
from transformer.runtime.tensors import round_matmul_size
from transformer.text.tokenizer import Tokenizer
from transformer.training.step.dropout import drop_tokens
from transformer.training.step.packed_attention import BlockDiagonalIndex
from transformer.training.step.sampled_softmax import Candidates, CandidateSampler
from transformer.training.step.varlen_attention import VarlenIndex

_MIN_TOKENS_PER_WORKER = 400  # with fewer, a worker mostly waits for the GIL


@dataclass(frozen=True)
class PackedBatch:
    """One micro-batch. Each side may end with padding tokens."""

    source: Tensor  # (source tokens,): each sentence, then the end token
    source_positions: Tensor
    target: Tensor  # (target tokens,): the start token, then each sentence
    target_positions: Tensor
    labels: Tensor  # (target tokens without padding,): each sentence, then the end token
    label_order: Tensor | None  # (target tokens,): the target index of each label, if labels are permuted
    attention_index: VarlenIndex | BlockDiagonalIndex
    dropout_generator: np.random.BitGenerator | None = None  # in training
    label_mask: Tensor | None = None  # (target tokens,): if labels are padded too, False at their padding

    def to(self, device: torch.device) -> Self:
        tensors = {name: copy_to_device(x, device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, attention_index=self.attention_index.to(device), **tensors)  # type: ignore[arg-type]


@dataclass(frozen=True)
class StepBatch:
    """One rank's input for one optimizer step."""

    micro_batches: list[PackedBatch]
    token_count: int  # target tokens over all ranks, counting each pair once
    loss_weight: float  # 1 / copies of each pair; 0 if this rank has no pair of its own
    candidates: Candidates | None  # for sampled softmax
    torch_seed: int
    worker_count: int  # micro-batches to run concurrently; together they hold up to train.micro_batch_tokens


def _pad_array(values: Indices, size: int, padding_value: int = 0) -> Tensor:
    return torch.from_numpy(np.concatenate([values, np.full(size - len(values), padding_value)]))


@dataclass(frozen=True)
class PackedCollator:
    tokenizer: Tokenizer
    head_count: int
    varlen_max_length: int | None = None  # if set, pack for flash attention, with sentences up to this length

    def collate_pairs(self, store: TokenStore, pair_indices: Indices, duplicate: bool = False) -> PackedBatch:
        """`duplicate` packs two copies of each pair, and interleaves their labels token by token."""
        pair_indices = pair_indices.repeat(2 if duplicate else 1)
        lengths, eos_id = store.lengths[pair_indices].astype(np.int64), self.tokenizer.eos_id
        source, labels = (
            np.insert(store.get_tokens(pair_indices, side).astype(np.int64), lengths[:, side].cumsum(), eos_id)
            for side in (0, 1)
        )
        lengths += 1
        source_positions, target_positions = map(get_sequence_positions, lengths.T)
        target = np.where(target_positions == 0, self.tokenizer.bos_id, np.roll(labels, 1))

        attention_index: VarlenIndex | BlockDiagonalIndex
        if self.varlen_max_length:
            source_size, target_size = len(source), len(target)
            attention_index = VarlenIndex.from_lengths(lengths, self.varlen_max_length)
        else:
            source_size, target_size = round_matmul_size(len(source) + 1), round_matmul_size(len(target) + 1)
            attention_index = BlockDiagonalIndex.from_lengths(lengths, (source_size, target_size), self.head_count)
        label_order = None
        if duplicate:
            order = np.lexsort((target_positions, np.repeat(np.arange(len(pair_indices)) // 2, lengths[:, 1])))
            labels, label_order = labels[order], _pad_array(order, target_size, target_size - 1)
        return PackedBatch(
            source=_pad_array(source, source_size),
            source_positions=_pad_array(source_positions, source_size),
            target=_pad_array(target, target_size),
            target_positions=_pad_array(target_positions, target_size),
            labels=torch.from_numpy(labels),
            label_order=label_order,
            attention_index=attention_index,
        )


class StepCollator:
    """All randomness of a step derives from the seed, the step and the rank, so checkpoints need no RNG state."""

    def __init__(
        self,
        packed_collator: PackedCollator,
        config: TrainConfig,
        seed: int,
        corpus: TokenStore,
        context: DistributedContext,
        max_worker_count: int,
    ) -> None:
        self.packed_collator, self.config, self.seed, self.context = packed_collator, config, seed, context
        self.max_worker_count, self.candidate_sampler = max_worker_count, None
        if config.vocabulary_share < 1:
            self.candidate_sampler = CandidateSampler(corpus, packed_collator.tokenizer, config.vocabulary_share)

    def collate_step(self, store: TokenStore, pair_indices: Indices, step: int) -> StepBatch:
        """This rank's shard of `pair_indices`, which are the same on all ranks."""
        rank, copy_count = self.context.rank, self.config.copy_count
        token_count, seed = int(store.count_target_tokens(pair_indices).sum()), [self.seed, step, rank]
        candidates = None
        if self.candidate_sampler:
            rng = np.random.default_rng([self.seed, step])
            candidates = self.candidate_sampler.sample_candidates(store.get_tokens(pair_indices, 1), rng)

        worker_count = min(self.max_worker_count, -(-copy_count * token_count // _MIN_TOKENS_PER_WORKER))
        max_tokens = -(-self.config.micro_batch_tokens // copy_count)
        parts = self._split_shard(store, pair_indices, max_tokens, worker_count)
        # With fewer pairs than ranks, every rank must still take part in the all-reduce.
        parts, loss_weight = (parts, 1 / copy_count) if parts else ([pair_indices[:1]], 0)
        micro_batches = [self._collate_micro_batch(store, part, [*seed, i]) for i, part in enumerate(parts)]
        torch_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        return StepBatch(micro_batches, token_count, loss_weight, candidates, torch_seed, worker_count)

    def _split_shard(
        self, store: TokenStore, pair_indices: Indices, max_tokens: int, worker_count: int
    ) -> list[Indices]:
        rank, world_size = self.context.rank, self.context.world_size
        return split_micro_batches(store, pair_indices, max_tokens, rank, world_size, worker_count)

    def _collate_micro_batch(self, store: TokenStore, pair_indices: Indices, seed: list[int]) -> PackedBatch:
        batch = self.packed_collator.collate_pairs(store, pair_indices, duplicate=bool(self.config.consistency))
        generator, pad_id = np.random.SFC64(seed), self.packed_collator.tokenizer.pad_id
        if rate := self.config.token_dropout:
            source, target = (drop_tokens(x, rate, pad_id, generator) for x in (batch.source, batch.target))
            batch = replace(batch, source=source, target=target)
        return replace(batch, dropout_generator=generator)


class UniformStepCollator(StepCollator):
    """Gives all micro-batches the same distribution of lengths, so that they fit one shape with little padding."""

    micro_batch_count = 1  # it never decreases, so that batches near a multiple of the limit do not alternate in size

    def _split_shard(
        self, store: TokenStore, pair_indices: Indices, max_tokens: int, worker_count: int
    ) -> list[Indices]:
        sorted_parts = super()._split_shard(store, pair_indices, max_tokens, worker_count)
        if not sorted_parts:
            return []
        self.micro_batch_count = count = max(self.micro_batch_count, len(sorted_parts))
        shard = np.concatenate(sorted_parts)[::-1]
        # Round-robin that reverses direction after each round, so that no part takes the longest pair of every round.
        turns = np.arange(len(shard)) % (2 * count)
        part_indices = np.minimum(turns, 2 * count - 1 - turns)
        return [shard[part_indices == part] for part in range(min(count, len(shard)))]
