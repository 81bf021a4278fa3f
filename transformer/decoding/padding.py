"""Conversion between flat tokens and a padded (rows, columns) grid, so that only attention computes on padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from transformer.runtime.devices import copy_to_device
from transformer.runtime.tensors import round_to_bucket


def get_bucket_length(length: int) -> int:
    """The padded length. Sums can round differently at different lengths, so a batch holds one bucket only."""
    return round_to_bucket(length, buckets_per_doubling=2)


def make_length_mask(sequences: Sequence[list[int]]) -> np.ndarray:
    """(sequences, bucket length): True at tokens, False at padding."""
    lengths = np.array(list(map(len, sequences)))
    return np.arange(get_bucket_length(int(lengths.max()))) < lengths[:, None]


def pad_sequences(sequences: Sequence[list[int]], pad_id: int, device: torch.device) -> Tensor:
    """(sequences, maximum length)"""
    return pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=pad_id).to(device)


def get_token_indices(mask: np.ndarray) -> np.ndarray:
    """The flat index of the token in each cell of the boolean `mask`: (rows, columns).

    A padding cell repeats the previous token, so its reader must ignore it.
    """
    return mask.cumsum().reshape(mask.shape) - 1


class PaddingIndex:
    def __init__(self, mask: np.ndarray, device: torch.device) -> None:
        """mask: (rows, columns), True at tokens."""
        self.shape, self.device, self.has_padding = mask.shape, device, not mask.all()
        if self.has_padding:
            self._token_indices = copy_to_device(get_token_indices(mask).ravel(), device)
            self._cell_indices = copy_to_device(np.flatnonzero(mask), device)

    def pad_tokens(self, x: Tensor) -> Tensor:
        """(tokens, ...) -> (rows, columns, ...)"""
        return (x.index_select(0, self._token_indices) if self.has_padding else x).unflatten(0, self.shape)

    def unpad_tokens(self, x: Tensor) -> Tensor:
        """(rows, columns, ...) -> (tokens, ...)"""
        return x.flatten(0, 1).index_select(0, self._cell_indices) if self.has_padding else x.flatten(0, 1)
