"""Sizes and attention masks."""

from typing import Any

import torch
from torch import Tensor


def round_up(size: Any, multiple: int) -> Any:
    """`size` is an integer or an array of integers."""
    return -(-size // multiple) * multiple


def round_to_bucket(size: int, buckets_per_doubling: int) -> int:
    """The smallest bucket size that is at least `size`. Bucket sizes are multiples of 16.

    With two buckets per doubling they are 16, 32, 48, 64, 96, 128, 192...
    """
    return round_up(size, max(16, 2 ** (size - 1).bit_length() // (2 * buckets_per_doubling)))


def round_matmul_size(size: int) -> int:
    """Rounds up by about 2%. oneDNN builds and caches a kernel for each matmul shape, so shapes must repeat."""
    return round_to_bucket(size, buckets_per_doubling=32)


def make_additive_mask(may_attend: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask to add to attention scores, of the same shape as the boolean `may_attend`.

    Masked entries are finite, because a padding query may have no visible key. They are half of the minimum of `dtype`,
    so that adding a score cannot overflow.
    """
    return (~may_attend).to(dtype).mul_(torch.finfo(dtype).min / 2)
