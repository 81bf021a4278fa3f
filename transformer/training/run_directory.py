"""The run directory's lock, and its record of which run it holds. docs/formats.md describes its files."""

import json
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import filelock
import pydantic

from transformer import files
from transformer.config import BUDGET_KEYS, Config, ConfigValues, validate_section
from transformer.data.token_store import PreparedData
from transformer.errors import UserError
from transformer.evaluation.test_sets import TEST_SET_FILE
from transformer.storage import FORMAT_VERSION, check_format_version, find_checkpoint_run
from transformer.training.checkpoints import CheckpointManager
from transformer.training.metrics_logger import CURVE_FILE, METRICS_FILE, TENSORBOARD_DIRECTORY

logger = logging.getLogger(__name__)

_RECORD_FILE, _LOCK_FILE = "run.json", ".lock"
# Keys that may change when a run resumes, because they affect only how it is executed or logged. Corpora are compared
# by content, and train.head_start has no effect after initialization.
_MUTABLE_KEY_PREFIXES = (
    *("output", "decode.", "data.train", "data.valid", "data.test"),
    *(f"train.{key}" for key in ("micro_batch_tokens", "save_every", "log_every", "device", "precision")),
    *(f"train.{key}" for key in ("compile", "enforce_eager", "threads", "head_start")),
)
# Changing these keys extends the run, or alters its schedule. run.json records each change.
_SCHEDULE_KEYS = (*BUDGET_KEYS, "train.learning_rate", "train.patience")
_MIN_EXTENSION_MINUTES = 0.1
_USE_ANOTHER_DIRECTORY = "Nothing was changed. Give this run its own directory with output=DIRECTORY."


class _Change(pydantic.BaseModel):
    step: int
    key: str
    old: float | None
    new: float | None


class _RecordSchema(pydantic.BaseModel):
    """The content of run.json, which distinguishes it from another tool's file of that name."""

    format_version: pydantic.StrictInt
    config: Config
    chosen: dict[Literal["model", "train"], dict[str, Any]] = {}
    changes: list[_Change] = []
    data_fingerprint: str
    finished: pydantic.StrictBool


def _get_immutable_values(config: Config) -> dict[str, Any]:
    """By dotted key, the values that identify a run."""
    values: dict[str, Any] = {}
    for name, section in config.model_dump(mode="json").items():
        values |= {f"{name}.{key}": x for key, x in section.items()} if isinstance(section, dict) else {name: section}
    corpus_weights = {"the weights in data.train": [corpus.weight for corpus in config.data.train]}
    return {key: value for key, value in values.items() if not key.startswith(_MUTABLE_KEY_PREFIXES)} | corpus_weights


def read_parent_record(model_path: str) -> tuple[Config, str] | None:
    """The config and the data fingerprint of the run that is `model_path` or contains it. None if there is none."""
    path = find_checkpoint_run(model_path) or Path(model_path).expanduser()
    for directory in (path, path.resolve().parent) if path.is_dir() else ():
        with suppress(OSError, ValueError):
            record = _RecordSchema.model_validate(json.loads((directory / _RECORD_FILE).read_bytes()))
            return record.config, record.data_fingerprint
    return None


class RunDirectory:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = CheckpointManager(self.path)
        self._record_path = self.path / _RECORD_FILE
        self._record: dict[str, Any] = {}  # the content of run.json; empty for a new run
        self._changes: list[dict[str, Any]] = []  # to the schedule, by this command
        self._initial_model_record: dict[str, str] = {}
        self._entry_names = [  # everything that training writes directly under `path`, except the lock file
            *(_RECORD_FILE, TEST_SET_FILE, METRICS_FILE, CURVE_FILE, TENSORBOARD_DIRECTORY),
            *(path.name for path in (self.checkpoints.directory, *self.checkpoints.model_paths)),
        ]

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Creates and locks the directory, and loads its record. Refuses a directory that holds other files."""
        is_new, lock_path = not self.path.exists(), self.path / _LOCK_FILE
        self.path.mkdir(parents=True, exist_ok=True)
        # Before locking, which creates or truncates the lock file. Ours is always empty.
        if not self._read_record():
            paths = [path for path in self.path.iterdir() if not path.name.startswith(".") and path.suffix != ".log"]
            self._reject_foreign_paths([lock_path] if lock_path.exists() and lock_path.stat().st_size else paths)
        lock = filelock.FileLock(lock_path)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}. {_USE_ANOTHER_DIRECTORY}") from None
        try:
            # If no weights were saved, run.json is ignored, so that a corrected config can overwrite it.
            if self.checkpoints.has_saved_weights():
                self._record = self._read_record()
            yield
        finally:
            lock.release()
            if is_new and not self._record_path.exists():
                with suppress(OSError):  # rmdir fails if the user has saved a file there
                    lock_path.unlink(missing_ok=True)
                    self.path.rmdir()

    def _reject_foreign_paths(self, paths: list[Path]) -> None:
        if paths:
            raise UserError(f"{self.path} holds {min(paths).name} but is not a run directory. {_USE_ANOTHER_DIRECTORY}")

    def _read_record(self) -> dict[str, Any]:
        """The content of run.json, or an empty dict if it does not exist."""
        if not self._record_path.exists():
            return {}
        try:
            record = json.loads(self._record_path.read_bytes())
            if isinstance(record["format_version"], int):
                check_format_version(record, self._record_path)
            _RecordSchema.model_validate(record)
        except (ValueError, TypeError, KeyError):
            has_weights = self.checkpoints.has_saved_weights()
            hint = f" To continue from its model, also add train.init_from={self.path}." if has_weights else ""
            raise UserError(
                f"{self._record_path} is corrupt, or another tool wrote it. {_USE_ANOTHER_DIRECTORY}{hint}"
            ) from None
        return record

    def _update_record(self, **changes: Any) -> None:
        self._record |= changes
        files.write_text(self._record_path, json.dumps(self._record, indent=2) + "\n")

    def is_finished(self) -> bool:
        """False for a finished run that this command extends."""
        return self._record.get("finished", False) and not self._changes

    @cached_property
    def has_remaining_steps(self) -> bool:
        """False if a finished run is started only to restore its models. It is first read before `mark_started`."""
        return not (self.is_finished() and self.checkpoints.is_latest_checkpoint_intact())

    def set_initial_model(self, path: str, fingerprint: str) -> None:
        """Refuses a model that differs from the one that the run began with. `mark_started` saves the fingerprint."""
        if self._record.get("initial_model_fingerprint", fingerprint) != fingerprint:
            raise UserError(
                f"train.init_from={path} has changed since the run began, and its replay data must be rebuilt from the "
                f"original. Nothing was changed. Restore that model, or start another run with train.init_from="
                f"{self.path} output=DIRECTORY."
            )
        self._initial_model_record = {"initial_model_fingerprint": fingerprint}

    def get_last_change_step(self) -> int | None:
        return self._record["changes"][-1]["step"] if self._record.get("changes") else None

    def get_selected_values(self) -> ConfigValues | None:
        """The hyperparameters that were selected when the run began, or None for a new run."""
        return self._record.get("chosen", {}) if self._record else None

    def check_config(self, config: Config) -> None:
        """Refuses a `config`, as the user gave it, that differs from the saved run's in more than its schedule."""
        if not self._record:
            return
        saved = _get_immutable_values(validate_section(Config, self._record["config"], str(self._record_path)))
        given = _get_immutable_values(config.apply_defaults(self.get_selected_values() or {}))
        changed_keys = [key for key in saved if given[key] != saved[key]]
        fixed_keys = [key for key in changed_keys if key not in _SCHEDULE_KEYS]
        if changes := [f"{key} was {saved[key]}, now {given[key]}" for key in fixed_keys]:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(changes)}. {_USE_ANOTHER_DIRECTORY} "
                f"To initialize it from the saved model, also add train.init_from={self.path}."
            )
        if changed_keys:
            step = self._check_remaining_budget(config, changed_keys)
            self._changes = [{"step": step, "key": key, "old": saved[key], "new": given[key]} for key in changed_keys]

    def _check_remaining_budget(self, config: Config, changed_keys: list[str]) -> int:
        """Returns the step from which a changed schedule applies."""
        checkpoint, train = self.checkpoints.load_resume_checkpoint(), config.train
        if checkpoint is None:
            raise UserError(
                f"{self.path} has no checkpoint, so {changed_keys[0]} cannot change. {_USE_ANOTHER_DIRECTORY} "
                f"To initialize it from the saved model, also add train.init_from={self.path}."
            )
        step, minutes = checkpoint.state.step, checkpoint.state.seconds / 60
        # A finished run may leave a few seconds unused, but too few to train in.
        min_steps, min_minutes = (step + 1, minutes + _MIN_EXTENSION_MINUTES) if self.is_finished() else (step, minutes)
        is_exhausted = (train.max_steps or math.inf) < min_steps or (train.max_minutes or math.inf) < min_minutes
        if is_exhausted or (self.is_finished() and changed_keys == ["train.learning_rate"]):
            raise UserError(
                f"The run in {self.path} has already taken {step:,} steps in {minutes:.1f} minutes. Nothing was "
                f"changed. To extend it, raise {' or '.join(BUDGET_KEYS)}, which count from the start of the run."
            )
        return step

    def check_data(self, fingerprint: str) -> None:
        if self._record.get("data_fingerprint", fingerprint) != fingerprint:
            raise UserError(
                f"{self.path} holds a run on different data: the corpora or train.teacher have changed since it began. "
                "Nothing was changed. Restore them, or start another run with output=DIRECTORY."
            )

    def remove_partial_files(self) -> None:
        """Removes the temporary files of writes that were killed."""
        files.remove_partial_files(self.path, "|".join(map(re.escape, self._entry_names)))
        self.checkpoints.remove_partial_files()

    def mark_started(self, config: Config, selected_values: ConfigValues, data: PreparedData) -> None:
        if not self._read_record():  # the user may have saved files here during data preparation
            self._reject_foreign_paths([path for name in self._entry_names if (path := self.path / name).exists()])
        for change in self._changes:
            logger.info("From step {step}, {key} changes from {old} to {new}.".format(**change))
            self._record.setdefault("changes", []).append(change)
        self._update_record(
            chosen=selected_values,
            format_version=FORMAT_VERSION,
            config=config.model_dump(mode="json"),
            data_fingerprint=data.fingerprint,
            finished=False,
            **self._initial_model_record,
        )
        has_directions = len(config.data.directions) > 1
        lines = (
            json.dumps({"source": source, "target": target} | (direction._asdict() if has_directions else {})) + "\n"
            for direction, pairs in data.test.items()
            for source, target in pairs
        )
        files.write_text(self.path / TEST_SET_FILE, "".join(lines))

    def mark_finished(self) -> None:
        self._changes = []
        self._update_record(finished=True)
        self.checkpoints.replay_path.unlink(missing_ok=True)  # it can hold text of the initial model's corpus
