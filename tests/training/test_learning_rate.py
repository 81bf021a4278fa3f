import itertools

import pytest

from tests.training.steps import StepRunner
from transformer.training.learning_rate import get_schedule_factor


@pytest.mark.parametrize("step_count", [1, 20, 1000])
def test_linear_schedule_scales_warmup_and_decay_to_budget(step_count):
    config = StepRunner().train_step.config
    factors = [get_schedule_factor(config, step + 1, (step + 0.5) / step_count) for step in range(step_count)]
    assert min(factors) > 0 and 0.5 < max(factors) <= 1 and factors[-1] <= 1 / step_count
    decay_factors = factors[step_count // 10 :]
    assert all(previous >= current for previous, current in itertools.pairwise(decay_factors))
