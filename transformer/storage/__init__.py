"""Saved models and tensor files. See docs/formats.md."""

from transformer.storage.checkpoint_files import find_checkpoint_run, select_weights
from transformer.storage.models import (
    CONFIG_FILE,
    FORMAT_VERSION,
    MODEL_FILE_NAMES,
    SHORTLIST_FILE,
    WEIGHTS_FILE,
    WORDS_FILE,
    ModelInfo,
    TranslationModel,
    check_format_version,
    find_model_directory,
    load_model,
    load_model_config,
    save_model,
    update_model,
)
from transformer.storage.networks import (
    check_exportable,
    check_state_dict,
    create_network,
    create_uninitialized_network,
    get_weights,
    set_weights,
)
from transformer.storage.tensors import (
    CORRUPT_FILE_ERRORS,
    load_metadata,
    load_tensors,
    load_verified_tensors,
    load_with_fingerprint,
    save_tensors,
)
from transformer.storage.version import get_package_version

__all__ = [
    "CONFIG_FILE",
    "CORRUPT_FILE_ERRORS",
    "FORMAT_VERSION",
    "MODEL_FILE_NAMES",
    "SHORTLIST_FILE",
    "WEIGHTS_FILE",
    "WORDS_FILE",
    "ModelInfo",
    "TranslationModel",
    "check_exportable",
    "check_format_version",
    "check_state_dict",
    "create_network",
    "create_uninitialized_network",
    "find_checkpoint_run",
    "find_model_directory",
    "get_package_version",
    "get_weights",
    "load_metadata",
    "load_model",
    "load_model_config",
    "load_tensors",
    "load_verified_tensors",
    "load_with_fingerprint",
    "save_model",
    "save_tensors",
    "select_weights",
    "set_weights",
    "update_model",
]
