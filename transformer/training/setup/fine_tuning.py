"""Selects the general pairs that a fine-tuning run replays, and measures what the model forgets."""

import logging
import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from transformer.config import Config
from transformer.data.readers.reader import Pair
from transformer.data.replay import ReplayData, sample_corpus
from transformer.data.token_store import PreparedData, TokenStore
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.errors import UserError
from transformer.evaluation.test_sets import load_test_set
from transformer.storage import (
    TranslationModel,
    get_weights,
    load_model,
)
from transformer.training.run_directory import RunDirectory, read_parent_record
from transformer.training.validation import compute_greedy_bleu
from transformer.translation.directions import has_direction, select_direction

logger = logging.getLogger(__name__)

_MAX_REPLAYED_TOKENS = 5_000_000


def create_replay_data(config: Config, data: PreparedData, parent: TranslationModel, device: str) -> ReplayData:
    """From the corpora of the run that trained `parent` if they are available, and otherwise for interpolation."""
    train, direction = config.train, config.data.directions[0]
    assert train.init_from
    parent_config, fingerprint = read_parent_record(train.init_from) or (None, "")
    if fingerprint == data.fingerprint or not has_same_languages(parent, config):
        return ReplayData(None, [])  # the run continues the same training, or learns another task
    token_count = min(train.replay * train.batch_tokens * (train.max_steps or math.inf), _MAX_REPLAYED_TOKENS)
    store: TokenStore | None = None
    held_out: list[Pair] = []
    if parent_config and not (parent_config.train.init_from or parent_config.train.teacher):
        logger.info(f"Replaying the training corpus of {train.init_from}, so that the model does not forget it.")
        try:
            store, held_out_set = sample_corpus(
                parent_config.data, fingerprint, data.tokenizer, int(token_count) + 1, config.seed
            )
            held_out = held_out_set.get(direction) or held_out_set[parent_config.data.directions[0]]
        except (UserError, OSError) as error:
            logger.warning(f"That corpus is unavailable. {error}")
    initial_weights = {}
    if store is None:
        logger.info(f"The best model is interpolated with {train.init_from}, so that it keeps its general quality.")
        initial_weights = get_weights(parent.network)
        with suppress(UserError):
            sources, [targets] = load_test_set(Path(train.init_from), direction)
            held_out = list(zip(sources.lines, targets.lines, strict=True))
    if store:
        fitting_indices = np.flatnonzero(store.lengths.max(axis=1) <= config.data.max_length)
        store = store.select_pairs(fitting_indices) or None
    initial_bleu = _compute_general_bleu(parent, held_out, config, device) if held_out else 0.0
    return ReplayData(store, held_out, initial_bleu, initial_weights)


def _compute_general_bleu(model: TranslationModel, pairs: list[Pair], config: Config, device: str) -> float:
    model = select_direction(model, config.data.directions[0])
    backend = create_backend(model, BackendOptions(device=device))
    return compute_greedy_bleu(model, backend, pairs, config.decode.tokenize)[0]


def report_forgetting(replay: ReplayData, config: Config, run: RunDirectory, device: str) -> None:
    if replay.held_out:
        bleu = _compute_general_bleu(load_model(run.path), replay.held_out, config, device)
        logger.info(
            f"General BLEU, on {len(replay.held_out):,} held-out pairs of {config.train.init_from}: "
            f"{replay.initial_bleu:.2f} before training, {bleu:.2f} for the best model."
        )
    else:
        logger.info(
            "The change in quality on general text was not measured. To measure it, run `transformer evaluate MODEL "
            f"--corpus TEST_SET` for {config.train.init_from} and for {run.path}."
        )


def has_same_languages(model: TranslationModel, config: Config) -> bool:
    return all(has_direction(model, direction) for direction in config.data.directions)
