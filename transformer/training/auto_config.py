"""Selects a model size and regularization from the corpus, the budget and the machine's measured speed."""

import logging
import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from transformer.config import Config, ConfigValues
from transformer.data.token_store import PreparedData
from transformer.runtime.distributed import DistributedContext
from transformer.training.step.timing import measure_tokens_per_second

logger = logging.getLogger(__name__)


class ModelShape(NamedTuple):
    encoder_layers: int
    decoder_layers: int
    d_model: int
    num_heads: int
    d_ff: int

    def make_student(self) -> "ModelShape":
        """Moves decoder layers to the encoder. The decoder runs step by step, so its layers cost more time."""
        decoder_layers = max(1, self.decoder_layers // 3)
        encoder_layers = self.encoder_layers + self.decoder_layers - decoder_layers
        return self._replace(encoder_layers=encoder_layers, decoder_layers=decoder_layers)

    def count_training_flops(self, scored_vocab_size: float, source_ratio: float = 1.0) -> float:
        """Matmul FLOPs per target token, forward and backward. `source_ratio` is source tokens per target token."""
        d_model, feed_forward = self.d_model, 2 * self.d_ff
        # Weights that a token passes through, over d_model. Cross-attention's w_k and w_v read source tokens.
        source_weights = self.encoder_layers * (4 * d_model + feed_forward) + self.decoder_layers * 2 * d_model
        target_weights = self.decoder_layers * (6 * d_model + feed_forward) + scored_vocab_size
        return 6 * d_model * (source_ratio * source_weights + target_weights)


@dataclass(frozen=True)
class _Preset:
    shape: ModelShape
    batch_tokens: int
    vocabulary_share: float
    # The preset is selected only if the budget trains on, and the corpus has, at least this many target tokens.
    min_training_tokens: float
    min_corpus_tokens: float


_PRESETS = [
    _Preset(ModelShape(3, 2, 128, 4, 384), 1500, 0.2, 0, 0),
    _Preset(ModelShape(3, 2, 192, 4, 576), 2000, 0.2, 4e6, 1e6),
    _Preset(ModelShape(4, 3, 256, 4, 1024), 4000, 0.3, 3e7, 4e6),
    _Preset(ModelShape(6, 6, 512, 8, 2048), 16000, 1.0, 4e8, 3e7),
]
# Minimum epochs, dropout, other train keys. Regularization slows learning, so it helps only over several epochs.
_REGULARIZATION: list[tuple[float, float, dict[str, float]]] = [
    (0, 0.0, {}),
    (3, 0.05, {}),
    (8, 0.1, {}),
    (20, 0.15, {"token_dropout": 0.1, "both_directions": 0.3}),
    (40, 0.15, {"token_dropout": 0.1, "both_directions": 0.3, "consistency": 1.5}),
]
_MAX_VALID_PAIRS = 1500  # on a CPU, validating on 7,000 pairs takes as long as a hundred steps
# In a short run, the smallest preset does better with a higher learning rate and a shorter warm-up.
_MAX_SHORT_RUN_STEPS, _SHORT_RUN_VALUES = 3000, {"learning_rate": 0.0105, "warmup_steps": 50}


def _get_preset_values(preset: _Preset, batch_tokens: int) -> ConfigValues:
    train_values = {"batch_tokens": batch_tokens, "vocabulary_share": preset.vocabulary_share, "weight_decay": 0.2}
    return {"model": preset.shape._asdict(), "train": train_values}


def select_hyperparameters(config: Config, data: PreparedData, context: DistributedContext) -> ConfigValues:
    """Defaults for `config.apply_defaults`. Empty if the config fine-tunes a model or gives any part of its shape."""
    train = config.train
    if train.init_from or any(getattr(config.model, key) for key in ModelShape._fields):
        return {}
    corpus_tokens = int(data.train.lengths[:, 1].sum()) + len(data.train)

    def get_batch_tokens(preset: _Preset) -> int:
        return train.batch_tokens if "batch_tokens" in train.model_fields_set else preset.batch_tokens

    def count_flops(preset: _Preset) -> float:
        return preset.shape.count_training_flops(preset.vocabulary_share * len(data.tokenizer))

    @cache
    def measure_flops_per_second(preset: _Preset) -> float:
        probe_config = config.apply_defaults(_get_preset_values(preset, get_batch_tokens(preset)))
        return count_flops(preset) * measure_tokens_per_second(probe_config, data, context.device) * context.world_size

    def estimate_training_tokens(preset: _Preset) -> float:
        step_budget = (train.max_steps or math.inf) * get_batch_tokens(preset)
        if not train.max_minutes:
            return step_budget
        # A GPU's rate depends on the model's size. Elsewhere it hardly does, and a large model's step takes seconds.
        flops_per_second = measure_flops_per_second(preset if context.device.type == "cuda" else _PRESETS[0])
        return min(step_budget, 60 * train.max_minutes * flops_per_second / count_flops(preset))

    preset = next(
        preset
        for preset in reversed(_PRESETS)
        if corpus_tokens >= preset.min_corpus_tokens and estimate_training_tokens(preset) >= preset.min_training_tokens
    )
    training_tokens, batch_tokens = estimate_training_tokens(preset), get_batch_tokens(preset)
    _, dropout, regularization = [row for row in _REGULARIZATION if training_tokens / corpus_tokens >= row[0]][-1]
    values = _get_preset_values(preset, batch_tokens)
    if train.teacher:
        values["model"] |= preset.shape.make_student()._asdict()
    values["model"]["dropout"] = dropout
    values["train"] |= regularization | {"max_valid_pairs": _MAX_VALID_PAIRS}
    # Decay acts at every step, but each direction supplies only its share of the gradient.
    values["train"]["weight_decay"] /= len(config.data.directions)
    is_short_run = preset is _PRESETS[0] and training_tokens < _MAX_SHORT_RUN_STEPS * batch_tokens
    if is_short_run and (train.optimizer, train.schedule) == ("muon", "linear"):
        values["train"] |= _SHORT_RUN_VALUES
    resolved = config.apply_defaults(values)
    overrides = (f"{name}.{key}={getattr(getattr(resolved, name), key)}" for name in values for key in values[name])
    logger.info(f"For this corpus and budget: {' '.join(overrides)}")
    return values
