"""FlexAttention over packed sentences. It requires torch.compile.

Flash attention gives each sentence its own tile of 128 x 128 scores, of which a typical sentence fills 5%. Here
consecutive sentences share a tile under a mask, and tiles that are masked whole are skipped.
"""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from transformer.model import Layout
from transformer.training.step.collate import PackedBatch
from transformer.training.step.static_batch import TOKEN_MULTIPLE

MIN_HEAD_SIZE = 16  # of Triton's matmul


def _list_tiles(is_visible: Tensor) -> tuple[Tensor, Tensor]:
    """From (rows, columns) to the count (1, 1, rows) and the indices (1, 1, rows, columns) of each row's true entries.

    The true entries of a row must be consecutive.
    """
    column_count = is_visible.size(1)
    indices = is_visible.int().argmax(1, keepdim=True) + torch.arange(column_count, device=is_visible.device)
    return is_visible.sum(1).int()[None, None], (indices % column_count).int()[None, None]


class TiledLayout(Layout):
    def __init__(self, query_sentences: Tensor, key_sentences: Tensor, is_causal: bool) -> None:
        """Each tensor holds the index of each token's sentence: (tokens,), ascending."""

        def may_attend(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_same_sentence = query_sentences[query] == key_sentences[key]
            return is_same_sentence & (query >= key) if is_causal else is_same_sentence

        queries, keys = query_sentences.view(-1, TOKEN_MULTIPLE), key_sentences.view(-1, TOKEN_MULTIPLE)
        is_visible = (queries[:, :1] <= keys[:, -1]) & (queries[:, -1:] >= keys[:, 0])
        self.block_mask = BlockMask.from_kv_blocks(
            *_list_tiles(is_visible.tril() if is_causal else is_visible),
            BLOCK_SIZE=TOKEN_MULTIPLE,
            mask_mod=may_attend,
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v and the result: (tokens, heads, d_k)."""
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
        return flex_attention(q, k, v, block_mask=self.block_mask).transpose(1, 2)[0]


def create_tiled_layouts(batch: PackedBatch) -> tuple[Layout, Layout, Layout]:
    """For encoder self-attention, decoder self-attention and cross-attention. `batch` comes from a `StaticBatch`."""
    source, target = ((x == 0).cumsum(0, dtype=torch.int32) for x in (batch.source_positions, batch.target_positions))
    return (
        TiledLayout(source, source, is_causal=False),
        TiledLayout(target, target, is_causal=True),
        TiledLayout(target, source, is_causal=False),
    )
