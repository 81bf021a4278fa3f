"""The checkpoints and models in a run directory. docs/formats.md describes their files."""

import logging
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transformer import files
from transformer.data.replay import ReplayData
from transformer.data.token_store import TokenStore
from transformer.errors import UserError
from transformer.storage import (
    CORRUPT_FILE_ERRORS,
    MODEL_FILE_NAMES,
    WEIGHTS_FILE,
    TranslationModel,
    check_state_dict,
    create_uninitialized_network,
    get_weights,
    load_metadata,
    load_model,
    load_verified_tensors,
    load_with_fingerprint,
    save_tensors,
    select_weights,
    set_weights,
    update_model,
)
from transformer.training.state import ModelSpec, TrainState, ValidationScore

logger = logging.getLogger(__name__)

_KEPT_CHECKPOINT_COUNT = 2
_CHECKPOINT_PREFIX, _WEIGHTS_PREFIX = "step", "weights"
_SUFFIX_PATTERN = r"-[0-9]{9}\.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    state_dict: dict[str, Tensor]
    state: TrainState
    model_spec: ModelSpec | None  # None if an earlier release saved the checkpoint


def _load_checkpoint(path: Path) -> Checkpoint:
    state_dict, metadata = load_verified_tensors(path)
    model_spec = ModelSpec.from_json(metadata["model"]) if "model" in metadata else None
    return Checkpoint(state_dict, TrainState(**metadata["progress"]), model_spec)


def _describe_model(model: TranslationModel) -> dict[str, Any]:
    """The metadata by which a file of only weights is recognized as this model's."""
    return {"tokenizer": model.tokenizer.compute_fingerprint(), "architecture": model.network.arguments}


def _is_model_intact(model: TranslationModel, directory: Path) -> bool:
    """Whether `directory` holds `model` at any training step."""
    with suppress(*CORRUPT_FILE_ERRORS):
        saved = load_model(directory)
        has_shortlist = saved.shortlist is not None or model.shortlist is None
        same_tokenizer = saved.tokenizer.files == model.tokenizer.files
        return has_shortlist and same_tokenizer and saved.network.arguments == model.network.arguments
    return False


class CheckpointManager:
    def __init__(self, run_path: Path) -> None:
        self.run_path, self.directory = run_path, run_path / "checkpoints"
        self.model_paths = [run_path / name for name in ("last", "best", "average")]
        self.last_model_path, self.best_model_path, self.average_model_path = self.model_paths
        self.replay_path = self.directory / "replay.safetensors"
        self._averaging_steps: list[int] = []  # recorded in checkpoints, so that a missing weights file is detected

    def _get_path(self, prefix: str, step: int) -> Path:
        return self.directory / f"{prefix}-{step:09d}.safetensors"

    def _list_steps(self, prefix: str, max_step: int | None = None) -> list[int]:
        """Ascending. If the run resumed from an earlier checkpoint, files after `max_step` are stale."""
        paths = files.find_matching_paths(self.directory, prefix + _SUFFIX_PATTERN)
        steps = [int(path.stem.removeprefix(f"{prefix}-")) for path in paths]
        return [step for step in steps if max_step is None or step <= max_step]

    def _save_and_rotate(
        self, prefix: str, step: int, kept_count: int, tensors: dict[str, Tensor], metadata: dict[str, Any]
    ) -> None:
        self.directory.mkdir(exist_ok=True)
        save_tensors(self._get_path(prefix, step), tensors, metadata)
        for old_step in self._list_steps(prefix, step)[:-kept_count]:
            self._get_path(prefix, old_step).unlink()

    def remove_partial_files(self) -> None:
        files.remove_partial_files(self.directory, f"({_CHECKPOINT_PREFIX}|{_WEIGHTS_PREFIX}){_SUFFIX_PATTERN}")
        files.remove_partial_files(self.directory, re.escape(self.replay_path.name))
        for directory in self.model_paths:
            files.remove_partial_files(directory, "|".join(map(re.escape, MODEL_FILE_NAMES)))

    def has_saved_weights(self) -> bool:
        has_model = self.last_model_path.exists() or self.best_model_path.exists()
        return has_model or bool(self._list_steps(_CHECKPOINT_PREFIX))

    def has_restorable_model(self, has_average: bool) -> bool:
        """Whether a model of a finished run is corrupt or missing, while a checkpoint is left to restore it from."""
        try:
            for path in self.model_paths if has_average else (self.last_model_path, self.best_model_path):
                load_model(path)
        except UserError:
            return bool(self._list_steps(_CHECKPOINT_PREFIX))
        return False

    def save_checkpoint(self, model: TranslationModel, state_dict: dict[str, Tensor], state: TrainState) -> None:
        # The model goes first, because earlier releases resume with its tokenizer and its architecture.
        update_model(model, self.last_model_path, {"step": state.step})
        model_spec = ModelSpec.from_model(model).to_json()
        metadata = {"progress": asdict(state), "averaging_steps": self._averaging_steps, "model": model_spec}
        self._save_and_rotate(_CHECKPOINT_PREFIX, state.step, _KEPT_CHECKPOINT_COUNT, state_dict, metadata)

    def save_replay_data(self, replay: ReplayData) -> None:
        store = replay.store
        tensors = {name: torch.from_numpy(getattr(store, name)) for name in ("tokens", "lengths")} if store else {}
        self.directory.mkdir(exist_ok=True)
        save_tensors(
            self.replay_path,
            tensors | replay.initial_weights,
            {"held_out": replay.held_out, "initial_bleu": replay.initial_bleu},
        )

    def load_replay_data(self) -> ReplayData | None:
        """None if the file is corrupt or missing."""
        with suppress(*CORRUPT_FILE_ERRORS):
            tensors, metadata = load_verified_tensors(self.replay_path)
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # the file is deleted later
            store = None
            if "tokens" in tensors:
                store = TokenStore.from_lengths(tensors.pop("tokens").numpy(), tensors.pop("lengths").numpy())
            held_out = [(source, target) for source, target in metadata["held_out"]]
            return ReplayData(store, held_out, metadata["initial_bleu"], tensors)
        return None

    def load_any_model(self) -> TranslationModel | None:
        for directory in self.model_paths:
            with suppress(*CORRUPT_FILE_ERRORS):
                return load_model(directory)
        return None

    @cached_property
    def _resume_path(self) -> Path | None:
        steps = self._list_steps(_CHECKPOINT_PREFIX)
        for step in reversed(steps):
            path = self._get_path(_CHECKPOINT_PREFIX, step)
            with suppress(*CORRUPT_FILE_ERRORS):
                if _load_checkpoint(path).state.step == step:
                    return path
            logger.warning(f"{path} is corrupt. Looking for an earlier checkpoint.")
        if steps:
            raise UserError(
                f"Every checkpoint in {self.run_path} is corrupt. Start a new run from its model with "
                f"train.init_from={self.run_path} output=DIRECTORY."
            )
        if self.has_saved_weights():
            logger.warning(f"{self.directory} contains no checkpoint, so training starts again at step 0.")
        return None

    def is_latest_checkpoint_intact(self) -> bool:
        steps = self._list_steps(_CHECKPOINT_PREFIX)
        return bool(steps) and self._resume_path == self._get_path(_CHECKPOINT_PREFIX, steps[-1])

    def load_resume_checkpoint(self) -> Checkpoint | None:
        """The latest intact checkpoint at the start of this process, or None if the run had no checkpoint."""
        return _load_checkpoint(self._resume_path) if self._resume_path else None

    def _load_step_weights(self, model: TranslationModel, step: int) -> dict[str, Tensor] | None:
        """The weights of `step` from any intact file that contains them."""
        paths = [self._get_path(prefix, step) for prefix in (_WEIGHTS_PREFIX, _CHECKPOINT_PREFIX)]
        for path in [*paths, self.last_model_path / WEIGHTS_FILE]:
            with suppress(*CORRUPT_FILE_ERRORS):
                tensors, metadata = load_with_fingerprint(path, model.tokenizer)
                if metadata.get("step", step) == step:
                    check_state_dict(weights := select_weights(tensors), get_weights(model.network))
                    return weights
        return None

    def _load_best_weights(self, model: TranslationModel) -> tuple[dict[str, Tensor], int, ValidationScore] | None:
        """The weights, step and score in best/, or None if its weights file is corrupt or missing."""
        with suppress(*CORRUPT_FILE_ERRORS):
            weights, metadata = load_with_fingerprint(self.best_model_path / WEIGHTS_FILE, model.tokenizer)
            check_state_dict(weights, get_weights(model.network))
            return weights, int(metadata["step"]), ValidationScore(float(metadata["bleu"]), float(metadata["loss"]))
        return None

    def load_best_result(self, model: TranslationModel) -> tuple[int, ValidationScore] | None:
        """The step and score in best/, which after a crash can be newer than the resumed TrainState."""
        best = self._load_best_weights(model)
        return best[1:] if best else None

    def _save_best(self, model: TranslationModel, step: int, score: ValidationScore) -> None:
        update_model(model, self.best_model_path, {"step": step, "bleu": score.bleu, "loss": score.loss})

    def save_if_best(self, model: TranslationModel, state: TrainState, score: ValidationScore) -> None:
        """`score` is the model's at `state.step`, and is not yet recorded in `state`."""
        best = self.load_best_result(model)
        if best is None and state.get_best_score() > score:
            logger.warning(
                f"{self.best_model_path} was corrupt or missing, and is replaced by a worse model: step {state.step} "
                f"has BLEU {score.bleu:.2f} and loss {score.loss:.3f}, and the lost model had BLEU "
                f"{state.best_bleu:.2f} and loss {state.best_loss:.3f}."
            )
        if best is None or score > best[1]:
            self._save_best(model, state.step, score)

    def restore_files(self, model: TranslationModel, state: TrainState) -> None:
        """Rewrites the corrupt or missing files that can be restored. `model` and `state` are the resumed ones."""
        if self._resume_path is None:
            return
        listed_steps = self._list_steps(_WEIGHTS_PREFIX, state.step)
        self._averaging_steps = load_metadata(self._resume_path).get("averaging_steps", listed_steps)
        for step in self._averaging_steps:  # now, because the checkpoint that has a copy will be rotated out
            path = self._get_path(_WEIGHTS_PREFIX, step)
            try:
                load_verified_tensors(path)
            except CORRUPT_FILE_ERRORS:
                if weights := self._load_step_weights(model, step):
                    save_tensors(path, weights, _describe_model(model))
                    logger.warning(f"{path} was corrupt or missing, and has been restored.")
        self._restore_best_model(model, state)
        if not _is_model_intact(model, self.last_model_path):
            update_model(model, self.last_model_path, {"step": state.step})
            logger.warning(f"{self.last_model_path} was corrupt or incomplete, and has been restored.")

    def _restore_best_model(self, model: TranslationModel, state: TrainState) -> None:
        path, best = self.best_model_path, self._load_best_weights(model)
        if (best and _is_model_intact(model, path)) or (state.validated_step < 0 and not path.exists()):
            return
        step = state.best_step or 0
        if best is None and (weights := self._load_step_weights(model, step)):
            best = weights, step, state.get_best_score()
        if best is None:
            logger.warning(
                f"{path} is corrupt or missing, and the run has no other copy of its weights. The next validation "
                "replaces it, possibly by a worse model."
            )
            return
        network, step, score = create_uninitialized_network(model.network.arguments), *best[1:]
        set_weights(network, best[0])
        del best  # Windows cannot replace a file that is memory-mapped
        self._save_best(replace(model, network=network), step, score)
        logger.warning(f"{path} was corrupt or incomplete, and has been restored with the weights of step {step}.")

    def save_for_averaging(self, model: TranslationModel, step: int, average_count: int) -> None:
        self._averaging_steps = sorted({*self._averaging_steps, step})[-average_count:]
        # One more than the average needs, in case the run falls back to its previous checkpoint.
        self._save_and_rotate(
            _WEIGHTS_PREFIX, step, average_count + 1, get_weights(model.network), _describe_model(model)
        )

    def average_weights(self, model: TranslationModel, step: int) -> None:
        """Checkpoint averaging (section 6.1): sets the model's weights to the mean of the last saves, and saves it."""
        # Each file is loaded twice, so that only one is in memory at a time.
        steps = [saved_step for saved_step in self._averaging_steps if self._load_step_weights(model, saved_step)]
        for lost_step in sorted({*self._averaging_steps} - {*steps}):
            path = self._get_path(_WEIGHTS_PREFIX, lost_step)
            logger.warning(f"{path} is corrupt or missing, and is excluded from the average.")
        mean: dict[str, Tensor] = {}
        for saved_step in steps:
            for name, weight in (self._load_step_weights(model, saved_step) or {}).items():
                mean[name] = weight / len(steps) + mean.get(name, 0)
        set_weights(model.network, mean)
        update_model(model, self.average_model_path, {"step": step})
