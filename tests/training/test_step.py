"""The train step: gradient accumulation, worker threads, mixed precision and host synchronization."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import assert_identical, get_demo_tokenizer
from tests.training.steps import ALL_PAIR_INDICES, SMALL_STORE, StepRunner, compute_padded_loss, make_random_pairs
from transformer.data.token_store import TokenStore
from transformer.runtime.threads import use_torch_threads
from transformer.training.step.eager import EagerStep
from transformer.training.step.threaded import ThreadedStep

STOCHASTIC_OVERRIDES = ["train.token_dropout=0.1", "train.consistency=1", "train.vocabulary_share=0.3"]


def flatten_gradients(runner):
    return torch.cat([gradient.flatten() for gradient in runner.get_gradients()])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_threaded_step_matches_eager_step_and_is_deterministic(precision):
    store = TokenStore.from_ids(make_random_pairs([(length % 23, length % 31) for length in range(70)]))
    base_overrides = f"train.precision={precision}", "train.micro_batch_tokens=500"

    def compute_loss_and_gradient(worker_count, *overrides, **network_arguments):
        with use_torch_threads(worker_count):
            runner = StepRunner(*base_overrides, *overrides, **network_arguments)
            assert type(runner.train_step) is (ThreadedStep if worker_count > 1 else EagerStep)
            loss = runner.compute_gradients(store, np.arange(70))
        return loss, flatten_gradients(runner)

    eager_loss, eager_gradient = compute_loss_and_gradient(1)
    threaded_loss, threaded_gradient = compute_loss_and_gradient(2)
    tolerance = {"fp32": 1e-5, "bf16": 0.02}[precision]
    assert (threaded_gradient - eager_gradient).norm() < tolerance * eager_gradient.norm()
    assert float(threaded_loss) == pytest.approx(float(eager_loss), rel=1e-3)

    vocab_size = len(get_demo_tokenizer())
    first_result = compute_loss_and_gradient(2, *STOCHASTIC_OVERRIDES, dropout=0.1, vocab_size=vocab_size)
    second_result = compute_loss_and_gradient(2, *STOCHASTIC_OVERRIDES, dropout=0.1, vocab_size=vocab_size)
    assert_identical(second_result, first_result)


def test_accumulated_gradient_matches_full_batch_gradient():
    pairs = make_random_pairs([(3, 2), (40, 50)])
    target_token_count = sum(len(target) + 1 for _, target in pairs)
    reference_network = StepRunner().network
    reference_loss = compute_padded_loss(reference_network, pairs, label_smoothing=0.1) / target_token_count
    expected = torch.autograd.grad(reference_loss, reference_network.parameters())
    for micro_batch_tokens in (1000, 1):
        runner = StepRunner(f"train.micro_batch_tokens={micro_batch_tokens}")
        runner.compute_gradients(TokenStore.from_ids(pairs), np.arange(2))
        torch.testing.assert_close(runner.get_gradients(), list(expected))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gradient_approximates_fp32(precision):
    fp32_runner = StepRunner("train.clip_norm=null")
    mixed_runner = StepRunner("train.clip_norm=null", f"train.precision={precision}")
    for runner in (fp32_runner, mixed_runner):
        runner.run_step(1, SMALL_STORE, ALL_PAIR_INDICES, 0.01)
    actual, expected = flatten_gradients(mixed_runner), flatten_gradients(fp32_runner)
    assert 0 < (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_step_does_not_synchronize_with_host(optimizer):
    class CountHostSyncs(TorchDispatchMode):
        sync_count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.sync_count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return func(*args, **(kwargs or {}))

    runner = StepRunner(f"train.optimizer={optimizer}", *STOCHASTIC_OVERRIDES, vocab_size=len(get_demo_tokenizer()))
    with CountHostSyncs() as counter:
        loss = runner.run_step(1, SMALL_STORE, ALL_PAIR_INDICES, 0.01)
        assert counter.sync_count == 0
        float(loss)
        assert counter.sync_count == 1


def test_collation_runs_no_torch_operator():
    """Collation must be able to run on the host while the device computes."""
    operators = []

    class RecordOperators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.append(func)
            return func(*args, **(kwargs or {}))

    runner = StepRunner(*STOCHASTIC_OVERRIDES, vocab_size=len(get_demo_tokenizer()))
    with RecordOperators():
        batch = runner.collator.collate_step(SMALL_STORE, ALL_PAIR_INDICES, step=1)
    assert set(operators) <= {torch.ops.aten.lift_fresh.default, torch.ops.aten.detach.default}  # numpy conversions
    assert sum(len(micro_batch.labels) for micro_batch in batch.micro_batches) == 2 * batch.token_count == 2 * 62
