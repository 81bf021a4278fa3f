"""Interpolates a fine-tuned network with its initial weights, where there is no general corpus to replay.

Most forgetting comes from the tied embedding matrix: every step lowers the logits of the tokens that the corpus lacks,
and Adam scales those small gradients up to full steps. So a row keeps its change only as far as its token is frequent.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from transformer.data.token_store import TokenStore
from transformer.storage import TranslationModel, get_weights, set_weights

_LAYER_FRACTION = 0.85  # of the change in all other parameters
_HALF_WEIGHT_COUNT = 20  # the target token count at which a row keeps half of its change
_MAX_COUNTED_PAIRS = 1_000_000


@contextmanager
def interpolate_weights(
    model: TranslationModel, initial_weights: Mapping[str, Tensor], store: TokenStore
) -> Iterator[None]:
    """Inside the block, `model.network` has the interpolated weights. `store` is the fine-tuning corpus."""
    pair_indices = np.arange(0, len(store), len(store) // _MAX_COUNTED_PAIRS + 1)
    counts = torch.from_numpy(np.bincount(store.get_tokens(pair_indices, 1), minlength=len(model.tokenizer)))
    counts[model.tokenizer.eos_id] = len(pair_indices)
    row_fractions = (counts / (counts + _HALF_WEIGHT_COUNT))[:, None]
    trained_weights = {name: weight.to("cpu", copy=True) for name, weight in get_weights(model.network).items()}
    interpolated_weights = {
        name: initial_weights[name].lerp(weight, row_fractions if name == "embedding.weight" else _LAYER_FRACTION)
        for name, weight in trained_weights.items()
    }
    set_weights(model.network, interpolated_weights)
    try:
        yield
    finally:
        set_weights(model.network, trained_weights)
