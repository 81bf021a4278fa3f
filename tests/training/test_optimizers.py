import copy

import pytest
import torch

from tests.helpers import assert_identical
from tests.training.steps import ALL_PAIR_INDICES, SMALL_STORE, StepRunner


@pytest.mark.parametrize("override", ["train.optimizer=adam", "train.optimizer=muon", "train.precision=fp16"])
def test_non_finite_gradient_skips_update(override):
    runner = StepRunner(override)
    runner.run_step(1, SMALL_STORE, ALL_PAIR_INDICES, 0.01)
    state_before = copy.deepcopy(runner.optimizer.state_dict())
    runner.compute_gradients(SMALL_STORE, ALL_PAIR_INDICES)
    runner.get_gradients()[3].view(-1)[0] = torch.inf
    runner.optimizer.update_parameters(0.01)
    state_after = copy.deepcopy(runner.optimizer.state_dict())
    assert ("loss_scale" in state_before) == (override == "train.precision=fp16")
    if "loss_scale" in state_before:
        assert state_after.pop("loss_scale")[0] == state_before.pop("loss_scale")[0] / 2
    assert_identical(state_after, state_before)
    assert runner.optimizer.consecutive_skip_count == 1

    runner.run_step(2, SMALL_STORE, ALL_PAIR_INDICES, 0.01)
    assert runner.optimizer.consecutive_skip_count == 0
    key = "weights/embedding.weight"
    assert not torch.equal(runner.optimizer.state_dict()[key], state_before[key])


@pytest.mark.parametrize("override", ["train.optimizer=adam", "train.optimizer=muon", "train.precision=fp16"])
def test_step_after_load_state_dict_is_bitwise_identical(override):
    original_runner, restored_runner = (StepRunner(override, dropout=0.1) for _ in range(2))
    original_runner.run_step(1, SMALL_STORE, ALL_PAIR_INDICES, 0.01)
    restored_runner.optimizer.load_state_dict(original_runner.optimizer.state_dict())
    for runner in (original_runner, restored_runner):
        runner.run_step(2, SMALL_STORE, ALL_PAIR_INDICES, 0.01)
    assert_identical(restored_runner.optimizer.state_dict(), original_runner.optimizer.state_dict())


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("init_from", ["null", "runs/parent"])
def test_weight_decay_excludes_norm_gains_and_in_fine_tuning_applies_only_to_layer_matrices(optimizer, init_from):
    runner = StepRunner(f"train.optimizer={optimizer}", "train.weight_decay=0.5", f"train.init_from={init_from}")
    initial_weights = copy.deepcopy(runner.network.state_dict())
    for parameter in runner.network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    runner.optimizer.update_parameters(0.1)
    for name, parameter in runner.network.named_parameters():
        is_layer_matrix = ".w_" in name and name.endswith("weight")
        is_decayed = "norm.weight" not in name and (init_from == "null" or is_layer_matrix)
        torch.testing.assert_close(parameter, initial_weights[name] * (0.95 if is_decayed else 1), msg=name)
