"""Replay (train.replay): general pairs that fine-tuning mixes into each batch, so that the model does not forget."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from transformer.config import DataConfig
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.data.readers.reader import HeldOutSet, Pair
from transformer.data.sampler import BatchSampler
from transformer.data.token_store import Indices, TokenStore
from transformer.errors import UserError
from transformer.text.tokenizer import Tokenizer

_MAX_HELD_OUT_PAIRS = 1000


@dataclass(frozen=True)
class ReplayData:
    store: TokenStore | None  # contiguous; None if there is nothing to replay
    held_out: list[Pair]  # general text that measures what fine-tuning loses; empty if there is none
    initial_bleu: float = 0.0  # on `held_out`
    initial_weights: dict[str, Tensor] = field(default_factory=dict)  # for interpolation, which replaces `store`


def sample_corpus(
    config: DataConfig, fingerprint: str, tokenizer: Tokenizer, token_count: int, seed: int
) -> tuple[TokenStore, HeldOutSet]:
    """About `token_count` target tokens of the training corpora, at their weights, and some validation pairs.

    Raises UserError unless the corpora can be read, and still have the content that `fingerprint` identifies.
    """
    corpora = CorpusSet(config)
    if corpora.fingerprint != fingerprint:
        raise UserError("The files have changed since.")
    data = prepare_data(corpora, tokenizer)
    sampler = BatchSampler(data.train, data.corpus_ends, [corpus.weight for corpus in config.train], seed)
    held_out = {key: pairs[:: -(-len(pairs) // _MAX_HELD_OUT_PAIRS)] for key, pairs in data.valid.items()}
    return data.train.select_pairs(sampler.get_batch(0, token_count)), held_out


class ReplayMixer:
    def __init__(self, store: TokenStore, batch_tokens: int, seed: int) -> None:
        """Adds up to `batch_tokens` target tokens of `store` to each batch."""
        self.store, self.batch_tokens = store, batch_tokens
        self.sampler = BatchSampler(store, [len(store)], [1], seed)
        self.pairs_per_step = batch_tokens / (store.lengths[:, 1].mean() + 1)

    def mix_pairs(self, store: TokenStore, pair_indices: Indices, step: int) -> tuple[TokenStore, Indices]:
        """Returns a new store and its indices. The added pairs depend only on `step`."""
        replayed = self.sampler.get_batch(int(step * self.pairs_per_step), self.batch_tokens)
        mixed = TokenStore.concatenate([store.select_pairs(pair_indices), self.store.select_pairs(replayed)])
        return mixed, np.arange(len(mixed))
