"""When to stop: train.max_steps, train.max_minutes and early stopping."""

import math
import time

from transformer.config import TrainConfig
from transformer.training.state import TrainState

_EXIT_SECONDS = 2.5  # for the last checkpoint, the learning curve and interpreter shutdown
_VALIDATION_TIME_RATIO = 1.2  # the time to validate on a target token, relative to training on one


class Budget:
    def __init__(self, config: TrainConfig, state: TrainState, start_time: float, validation_token_count: int) -> None:
        """`start_time` is the `time.monotonic()` at which the command began. `state` is read as it changes."""
        self.config, self.state, self.validation_token_count = config, state, validation_token_count
        self._time_origin = start_time - state.seconds
        # The latest measurements, which the trainer sets.
        self.validation_seconds, self.tokens_per_second = 0.0, math.inf

    def get_elapsed_seconds(self) -> float:
        """Summed over all starts of the run."""
        return time.monotonic() - self._time_origin

    def _get_training_seconds(self) -> float:
        return self.get_elapsed_seconds() - self.state.setup_seconds

    def get_used_fraction(self) -> float:
        """1 or more when the budget is exhausted. A step budget is counted up to the middle of the next step."""
        config, state = self.config, self.state
        step_fraction = (state.step + 0.5) / config.max_steps if config.max_steps else 0
        if not config.max_minutes or state.step == 0:
            return step_fraction
        # The time budget covers the whole command, so it reserves time for the final validations.
        estimate = _VALIDATION_TIME_RATIO * self.validation_token_count / self.tokens_per_second
        validation_seconds = (self.validation_seconds or estimate) * (2 if config.average_last > 1 else 1)
        available_seconds = 60 * config.max_minutes - state.setup_seconds
        reserved_seconds = min(available_seconds / 2, _EXIT_SECONDS + validation_seconds)
        return max(step_fraction, self._get_training_seconds() / max(1e-9, available_seconds - reserved_seconds))

    def estimate_remaining_seconds(self) -> float:
        fraction = self.get_used_fraction()
        return self._get_training_seconds() * max(0, 1 - fraction) / max(fraction, 1e-9)

    def should_stop_early(self) -> bool:
        return self.config.patience is not None and self.state.validations_since_best >= self.config.patience
