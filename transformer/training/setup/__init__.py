"""Prepares a run: its data, its resolved config and its initial model."""

import logging
from dataclasses import replace

import numpy as np
import torch

from transformer.config import Config, ConfigValues
from transformer.data.prepare import CorpusSet, get_required_tags, prepare_data
from transformer.data.replay import ReplayData
from transformer.data.shortlist import extend_shortlist, learn_shortlist
from transformer.data.token_store import PreparedData, TokenStore
from transformer.data.words import WordSplitter, learn_translated_words
from transformer.errors import UserError
from transformer.interop.hub import open_model
from transformer.runtime.distributed import DistributedContext
from transformer.storage import (
    ModelInfo,
    TranslationModel,
    get_weights,
    set_weights,
)
from transformer.text.tokenizer import create_tokenizer
from transformer.training.auto_config import select_hyperparameters
from transformer.training.corpus_init import initialize_from_corpus
from transformer.training.run_directory import RunDirectory
from transformer.training.setup.fine_tuning import create_replay_data, has_same_languages
from transformer.training.setup.network import create_initial_network
from transformer.training.setup.recovery import check_rebuilt_tokenizer, load_spec_from_models
from transformer.training.setup.tokenizer import open_tokenizer, warn_about_unknown_tokens
from transformer.training.state import ModelSpec
from transformer.translation.directions import list_directions

logger = logging.getLogger(__name__)

# Quality drops beyond the source lengths seen in training, so longer sentences are split when translating.
_SOURCE_LENGTH_QUANTILE = 0.9995
_MIN_SOURCE_LENGTH_LIMIT = 32
_MULTIPLE_LANGUAGES = "mul"  # the ISO 639 code
# These are saved with the run, so a run that an earlier release started resumes with the schema's defaults instead.
_NEW_RUN_DEFAULTS = {"copy_augmentation": 0.3}
_NEW_FINE_TUNING_DEFAULTS = {"replay": 0.5}


def set_up_run(
    config: Config, corpora: CorpusSet, run: RunDirectory, context: DistributedContext
) -> tuple[Config, TranslationModel, PreparedData, ReplayData]:
    """Returns the resolved config. Only rank 0's model has the initial weights, which the train step broadcasts."""
    initial_model: TranslationModel | None = None
    is_resumed = is_tokenizer_lost = False

    def load_initial_spec() -> ModelSpec | None:
        nonlocal initial_model, is_resumed, is_tokenizer_lost
        # A resumed run must not depend on the directory that it was fine-tuned from.
        if checkpoint := run.checkpoints.load_resume_checkpoint():
            is_resumed = True
            if spec := checkpoint.model_spec or load_spec_from_models(run, checkpoint):
                return spec
            is_tokenizer_lost = True
            origin = f"train.init_from={config.train.init_from}" if config.train.init_from else "the corpora"
            logger.warning(f"The tokenizer or config.json is corrupt in every model in {run.path}. Using {origin}.")
        initial_model = _load_initial_model(config)
        return ModelSpec.from_model(initial_model) if initial_model else None

    initial_spec = context.run_on_rank_zero(load_initial_spec)
    if initial_spec:
        data = prepare_data(corpora, create_tokenizer(initial_spec.tokenizer_files))
    elif config.data.tokenizer:
        tokenizer_files = context.run_on_rank_zero(lambda: open_tokenizer(config.data).files)
        data = prepare_data(corpora, create_tokenizer(tokenizer_files))
        warn_about_unknown_tokens(data)
    else:
        data = prepare_data(corpora)
    context.run_on_rank_zero(lambda: check_rebuilt_tokenizer(data.tokenizer, run) if is_tokenizer_lost else None)
    fingerprints = context.all_gather_object((data.fingerprint, data.tokenizer.compute_fingerprint()))
    if ranks := [rank for rank, fingerprint in enumerate(fingerprints) if fingerprint != fingerprints[0]]:
        raise UserError(
            f"The corpora or the tokenizer of ranks {ranks} differ from those of rank 0. "
            "Give every host the same files and library versions."
        )
    resolved, selected_values = context.run_on_rank_zero(lambda: _resolve_config(config, data, run, context))

    network = create_initial_network(resolved, data, initial_spec)
    if initial_model:
        set_weights(network, get_weights(initial_model.network))
    elif resolved.train.head_start and context.is_rank_zero and not is_resumed:
        initialize_from_corpus(network, data.train)
    model = TranslationModel(network, data.tokenizer, _create_model_info(resolved, data, initial_spec))
    if context.is_rank_zero:
        model = _add_lexical_data(model, data.train, resolved, initial_model, run)

    def start_run() -> ReplayData:
        replay = run.checkpoints.load_replay_data() if is_resumed else None
        new_replay = None
        if run.has_remaining_steps and resolved.train.replay and resolved.train.init_from and replay is None:
            parent = initial_model or open_model(resolved.train.init_from)
            run.set_initial_model(resolved.train.init_from, parent.compute_fingerprint())
            new_replay = create_replay_data(resolved, data, parent, str(context.device))
        run.mark_started(resolved, selected_values, data)
        if new_replay:
            run.checkpoints.save_replay_data(new_replay)
        return replay or new_replay or ReplayData(None, [])

    return resolved, model, data, context.run_on_rank_zero(start_run)


def _create_model_info(config: Config, data: PreparedData, initial_spec: ModelSpec | None) -> ModelInfo:
    """A model with several target languages has no default one, because text in the wrong one would go unnoticed."""
    tokenizer, has_several_targets = data.tokenizer, bool(get_required_tags(config.data))
    length_quantile = int(np.quantile(data.train.lengths[:, 0], _SOURCE_LENGTH_QUANTILE))
    min_length = initial_spec.max_source_length if initial_spec else _MIN_SOURCE_LENGTH_LIMIT
    directions = list(dict.fromkeys([*config.data.directions, *(initial_spec.directions if initial_spec else ())]))
    # Without `directions`, a model has every target language of its tokenizer, as one fine-tuned from OPUS-MT does.
    has_untrained_tags = bool(tokenizer.language_tags) and not config.train.init_from
    return ModelInfo(
        source_lang=config.data.source_lang,
        target_lang=_MULTIPLE_LANGUAGES if has_several_targets else config.data.target_lang,
        max_source_length=max(length_quantile, min_length),
        decode=config.decode,
        language_tag=None if has_several_targets else tokenizer.find_language_tag(config.data.target_lang),
        directions=directions if len(directions) > 1 or has_untrained_tags else [],
    )


def _add_lexical_data(
    model: TranslationModel, store: TokenStore, config: Config, parent: TranslationModel | None, run: RunDirectory
) -> TranslationModel:
    """Adds the shortlist and the translated words. A fine-tuning corpus alone would cover too few general words."""
    if config.train.init_from and not parent:  # the run is resumed
        saved = run.checkpoints.load_any_model()
        return replace(model, shortlist=saved.shortlist, translated_words=saved.translated_words) if saved else model
    # Whether names are copied depends on the direction.
    words = None if len(model.info.directions) > 1 else learn_translated_words(store, WordSplitter(model.tokenizer))
    if not parent:
        translated_words = None if words is None else torch.from_numpy(words)
        return replace(model, shortlist=learn_shortlist(store, model.tokenizer), translated_words=translated_words)
    if not has_same_languages(parent, config):
        return model
    translated_words = parent.translated_words
    if translated_words is not None and words is not None:
        translated_words = torch.cat([translated_words, torch.from_numpy(words)]).unique()
    shortlist = parent.shortlist and extend_shortlist(parent.shortlist, store)
    return replace(model, shortlist=shortlist, translated_words=translated_words)


def _load_initial_model(config: Config) -> TranslationModel | None:
    path = config.train.init_from
    if path is None:
        return None
    initial_model = open_model(path)
    if not has_same_languages(initial_model, config):
        model_directions, run_directions = (
            ", ".join(map(str, x)) for x in (list_directions(initial_model), config.data.directions)
        )
        logger.warning(f"{path} translates {model_directions}, and this run {run_directions}.")
    return initial_model


def _resolve_config(
    config: Config, data: PreparedData, run: RunDirectory, context: DistributedContext
) -> tuple[Config, ConfigValues]:
    """The complete config, and the hyperparameters that were selected for it when the run first started."""
    selected_values = run.get_selected_values()
    if selected_values is None:
        selected_values = select_hyperparameters(config, data, context)
        defaults = _NEW_FINE_TUNING_DEFAULTS if config.train.init_from else {}
        selected_values["train"] = _NEW_RUN_DEFAULTS | defaults | selected_values.get("train", {})
    return config.apply_defaults(selected_values), selected_values
