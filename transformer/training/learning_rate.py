"""The learning rate schedule (equation 3, or linear decay)."""

from transformer.config import TrainConfig

_MAX_WARMUP_FRACTION = 0.1  # of the budget
_FINE_TUNING_FACTOR = 0.25


def get_peak_learning_rate(config: TrainConfig, d_model: int) -> float:
    if config.learning_rate:
        return config.learning_rate
    paper_rate = (d_model * config.warmup_steps) ** -0.5  # equation 3, at its peak
    rate = paper_rate if config.optimizer == "adam" else 0.09 * d_model**-0.5
    return rate * (_FINE_TUNING_FACTOR if config.init_from else 1)


def get_schedule_factor(config: TrainConfig, step: int, budget_fraction: float) -> float:
    """The fraction of the peak rate for `step` (from 1), when `budget_fraction` (0 to 1) of the budget is used."""
    warmup_fraction = max(step / config.warmup_steps, budget_fraction / _MAX_WARMUP_FRACTION)
    if warmup_fraction < 1:
        return warmup_fraction
    if config.schedule == "inverse_sqrt":
        return warmup_fraction**-0.5
    return min(1, max(0, 1 - budget_fraction) / (1 - _MAX_WARMUP_FRACTION))
