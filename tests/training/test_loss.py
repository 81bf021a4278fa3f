"""The chunked cross-entropy, sampled softmax and the consistency loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import get_demo_tokenizer, make_random_network
from tests.training.steps import SMALL_STORE, make_collator, make_random_pairs
from transformer.data.token_store import TokenStore
from transformer.training.step import loss as loss_module
from transformer.training.step.loss import BatchLoss, LossOptions, compute_cross_entropy
from transformer.training.step.sampled_softmax import Candidates, CandidateSampler


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
@pytest.mark.parametrize("token_count", [1, 128, 300])
@pytest.mark.parametrize("bias", [False, True])
def test_chunked_cross_entropy_matches_torch(monkeypatch, label_smoothing, token_count, bias):
    monkeypatch.setattr(loss_module, "_CPU_CHUNK_LOGITS", 1)
    states, generator = torch.randn(token_count, 8).double().requires_grad_(), torch.nn.Linear(8, 30, bias).double()
    labels, inputs = torch.randint(30, (token_count,)), [states, *generator.parameters()]
    actual = compute_cross_entropy(states, generator, labels, LossOptions(label_smoothing))
    expected = F.cross_entropy(generator(states), labels, label_smoothing=label_smoothing, reduction="sum")
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(0.3 * actual, inputs), torch.autograd.grad(0.3 * expected, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_loss_does_not_underflow_for_improbable_label(dtype):
    generator = torch.nn.Linear(1, 2, bias=False)
    generator.weight.data = torch.tensor([[30.0], [0.0]])
    with torch.autocast("cpu", dtype):
        loss = compute_cross_entropy(torch.ones(1, 1), generator, torch.tensor([1]), LossOptions())
    assert loss.item() == pytest.approx(30, abs=0.01)


@pytest.mark.parametrize("bias", [False, True])
def test_sampled_softmax_matches_cross_entropy_with_candidates_repeated_by_weight(bias):
    candidate_ids, weights = torch.tensor([1, 4, 5, 9]), torch.tensor([1, 3, 1, 5])
    states, generator = torch.randn(6, 8).double().requires_grad_(), torch.nn.Linear(8, 10, bias).double()
    labels, inputs = torch.tensor([1, 5] * 3), [states, *generator.parameters()]
    actual = compute_cross_entropy(states, generator, labels, LossOptions(0.1, Candidates(candidate_ids, weights)))
    repeated_ids = candidate_ids.repeat_interleave(weights)
    logits, label_columns = generator(states)[:, repeated_ids], torch.searchsorted(repeated_ids, labels)
    expected = F.cross_entropy(logits, label_columns, label_smoothing=0.1, reduction="sum")
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))


def test_sampled_candidates_include_all_labels_and_have_unbiased_weights():
    sampler, labels = CandidateSampler(SMALL_STORE, get_demo_tokenizer(), 0.25), np.array([7, 399, 7])
    required_ids = torch.tensor([3, 7, 399])  # the end token and the labels
    mean_weights, rng, sample_count = torch.zeros(400), np.random.default_rng(0), 2000
    for _ in range(sample_count):
        candidates = sampler.sample_candidates(labels, rng)
        mean_weights[candidates.ids] += candidates.weights / sample_count
        assert 100 <= len(candidates.ids) < 120
        assert candidates.weights[torch.isin(candidates.ids, required_ids)].sum() == 3
    assert (mean_weights - 1).abs().max() < 0.2 and mean_weights.mean() == pytest.approx(1, abs=0.01)
    assert sampler.sample_candidates(np.arange(300), rng) is None


def test_consistency_gradient_matches_cross_entropy_with_other_copy_as_soft_target():
    network, pairs = make_random_network(pad_id=1).double(), make_random_pairs([(3, 2), (5, 4)])
    batch = make_collator(network).collate_pairs(TokenStore.from_ids(pairs), np.arange(2), duplicate=True)
    batch.source[[0, 8]] = 0  # simulates token dropout in the first copy of each pair
    actual = torch.autograd.grad(BatchLoss(network)(batch, LossOptions(consistency=1.5)), network.parameters())
    reference_loss = 0
    for source, target in pairs:
        logits = network(torch.tensor([[0, *source[1:], 3], [*source, 3]]), torch.tensor([[2, *target]] * 2)).mT
        soft_targets = logits.detach().flip(0).softmax(1)
        reference_loss += F.cross_entropy(logits, torch.tensor([[*target, 3]] * 2), reduction="sum")
        reference_loss += 1.5 * F.cross_entropy(logits, soft_targets, reduction="sum")
    torch.testing.assert_close(actual, torch.autograd.grad(reference_loss, network.parameters()))
