"""What a checkpoint stores besides tensors: the counters of a run, and the definition of its model."""

import math
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from transformer.storage import TranslationModel


@dataclass(frozen=True)
class ModelSpec:
    """What every rank needs from the model that is fine-tuned or resumed. Checkpoints store these field names."""

    tokenizer_files: Mapping[str, bytes]
    architecture: dict[str, Any]
    max_source_length: int
    directions: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_model(cls, model: TranslationModel) -> Self:
        return cls(
            model.tokenizer.files, model.network.arguments, model.info.max_source_length, tuple(model.info.directions)
        )

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        tokenizer_files = {name: b64decode(text) for name, text in values["tokenizer_files"].items()}
        directions = tuple((source_lang, target_lang) for source_lang, target_lang in values.get("directions", ()))
        return cls(tokenizer_files, values["architecture"], values["max_source_length"], directions)

    def to_json(self) -> dict[str, Any]:
        tokenizer_files = {name: b64encode(content).decode() for name, content in self.tokenizer_files.items()}
        return asdict(self) | {"tokenizer_files": tokenizer_files}


@dataclass(frozen=True)
class ValidationScore:
    """A greater score is a better one: higher BLEU, or at equal BLEU a lower loss."""

    bleu: float
    loss: float

    def __gt__(self, other: "ValidationScore") -> bool:
        return (self.bleu, -self.loss) > (other.bleu, -other.loss)


@dataclass
class TrainState:
    """With the optimizer's state dict, this is all that resuming needs. Checkpoints store these field names."""

    step: int = 0
    position: int = 0  # in the sampler's stream of pairs
    seconds: float = 0.0  # summed over all starts of the run
    setup_seconds: float = 0.0  # the part of `seconds` up to the end of the first step
    best_bleu: float = -1.0
    best_loss: float = 0.0
    validations_since_best: int = 0
    validated_step: int = -1
    best_step: int | None = None  # None before the first validation, and in a checkpoint of an earlier release

    def get_best_score(self) -> ValidationScore:
        return ValidationScore(self.best_bleu, self.best_loss)

    def record_validation(self, score: ValidationScore) -> None:
        if self.validated_step == self.step:  # a repeated validation must not count towards early stopping
            return
        self.validated_step = self.step
        self.validations_since_best += 1
        if score > self.get_best_score():
            self.best_bleu, self.best_loss, self.validations_since_best = score.bleu, score.loss, 0
            self.best_step = self.step

    def infer_best_step(self, valid_every: int) -> None:
        """Migrates an earlier release's state. Its validations, except the last, are at multiples of `valid_every`."""
        if self.best_step is None and self.validated_step >= 0:
            best_interval = math.ceil(self.validated_step / valid_every) - self.validations_since_best
            self.best_step = min(self.validated_step, best_interval * valid_every)
