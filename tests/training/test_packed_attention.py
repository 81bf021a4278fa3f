"""Attention over packed sentences, with the block-diagonal and the varlen (flash attention) layouts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import make_random_network
from tests.mock_graphs import compute_dense_varlen_attention
from tests.training.steps import compute_padded_loss, make_collator, make_random_pairs
from transformer.data.token_store import TokenStore
from transformer.training.step import packed_attention, varlen_attention
from transformer.training.step.loss import BatchLoss, LossOptions


def assert_packed_matches_padded(network, collator, lengths):
    pairs = make_random_pairs(lengths)
    batch = collator.collate_pairs(TokenStore.from_ids(pairs), np.arange(len(pairs)))
    actual = BatchLoss(network)(batch, LossOptions(label_smoothing=0.1))
    expected = compute_padded_loss(network, pairs, label_smoothing=0.1)
    torch.testing.assert_close(actual, expected)
    parameters = list(network.parameters())
    torch.testing.assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))


def compute_reference_attention(q, k, v, query_lengths, key_lengths, is_causal=False):
    """torch's attention, applied to each sentence separately. q, k, v and the result: (tokens, heads, d_k)."""
    sentences = zip(q.split(query_lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
    outputs = [
        F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in qkv), is_causal=is_causal) for qkv in sentences
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=8), st.booleans())
def test_block_diagonal_loss_and_gradients_match_padded_batch(monkeypatch, lengths, pre_norm):
    # With a small multiple, even these few short sentences share rows and form buckets of several widths.
    monkeypatch.setattr(packed_attention, "_WIDTH_MULTIPLE", 6)
    network = make_random_network(pre_norm=pre_norm).double()
    assert_packed_matches_padded(network, make_collator(network), lengths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_block_diagonal_attention_matches_per_sentence_attention(dtype):
    lengths = np.array([[3, 9], [20, 4], [7, 7], [40, 33]])
    source_lengths, target_lengths = lengths.T.tolist()
    source_count, target_count = sum(source_lengths), sum(target_lengths)
    _, _, cross_layout = packed_attention.BlockDiagonalIndex.from_lengths(lengths, (80, 64), 2).create_layouts(dtype)
    q, k, v = (torch.randn(padded_size, 2, 8).to(dtype).requires_grad_() for padded_size in (64, 80, 80))
    output = cross_layout.attend(q, k, v)[:target_count].float()
    unpadded_qkv = q[:target_count].float(), k[:source_count].float(), v[:source_count].float()
    reference_output = compute_reference_attention(*unpadded_qkv, target_lengths, source_lengths)
    gradients = torch.autograd.grad(output.square().sum(), (q, k, v))
    reference_gradients = torch.autograd.grad(reference_output.square().sum(), (q, k, v))
    for actual, expected in zip((output, *gradients), (reference_output, *reference_gradients), strict=True):
        assert (actual - expected).float().norm() < 4 * torch.finfo(dtype).eps * expected.float().norm()


def test_pack_sequences_adds_under_ten_percent_padding():
    lengths = np.random.default_rng(0).gamma(6, 3, 200)[:, None].astype(int) + np.array([1, 2])
    _, _, row_widths = packed_attention.pack_sequences(lengths)
    assert row_widths.sum() < 1.1 * lengths[:, 1].sum()


def test_varlen_loss_and_gradients_match_padded_batch(monkeypatch):
    monkeypatch.setattr(varlen_attention, "varlen_attn", compute_dense_varlen_attention)
    network = make_random_network().double()
    assert_packed_matches_padded(network, make_collator(network, varlen_max_length=10), [(2, 5), (9, 1), (4, 4)])
