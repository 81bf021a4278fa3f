"""Finds the tokenizer and the architecture of a resumed run whose checkpoint has neither."""

import logging
from contextlib import suppress
from itertools import product

from transformer.errors import UserError
from transformer.storage import (
    CORRUPT_FILE_ERRORS,
    WEIGHTS_FILE,
    create_uninitialized_network,
    load_metadata,
    load_model_config,
    select_weights,
    set_weights,
)
from transformer.text.tokenizer import Tokenizer, load_tokenizer
from transformer.training.checkpoints import Checkpoint
from transformer.training.run_directory import RunDirectory
from transformer.training.state import ModelSpec

logger = logging.getLogger(__name__)


def _read_tokenizer_fingerprints(run: RunDirectory) -> list[str]:
    fingerprints = []
    for directory in run.checkpoints.model_paths:
        with suppress(*CORRUPT_FILE_ERRORS):
            fingerprints.append(load_metadata(directory / WEIGHTS_FILE)["tokenizer"])
    return fingerprints


def load_spec_from_models(run: RunDirectory, checkpoint: Checkpoint) -> ModelSpec | None:
    """For a checkpoint from an earlier release: combines an intact tokenizer and config.json from the run's models."""
    fingerprints = _read_tokenizer_fingerprints(run)
    for config_directory, tokenizer_directory in product(run.checkpoints.model_paths, repeat=2):
        with suppress(*CORRUPT_FILE_ERRORS):
            architecture, info = load_model_config(config_directory)
            set_weights(create_uninitialized_network(architecture), select_weights(checkpoint.state_dict))
            tokenizer = load_tokenizer(tokenizer_directory)
            is_verified = not fingerprints or tokenizer.compute_fingerprint() in fingerprints
            if is_verified and len(tokenizer) == architecture["vocab_size"]:
                return ModelSpec(tokenizer.files, architecture, info.max_source_length)
    return None


def check_rebuilt_tokenizer(tokenizer: Tokenizer, run: RunDirectory) -> None:
    fingerprints = _read_tokenizer_fingerprints(run)
    if not fingerprints:
        logger.warning("No tokenizer fingerprint is left to verify the tokenizer. Check the next validation's BLEU.")
    elif tokenizer.compute_fingerprint() not in fingerprints:
        raise UserError(
            f"The rebuilt tokenizer differs from the one that {run.path} was trained with. Nothing was changed. "
            f"Restore {run.checkpoints.last_model_path}, or start another run with output=DIRECTORY."
        )
