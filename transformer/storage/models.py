"""Saving and loading model directories: config.json, model.safetensors and the tokenizer."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import xxhash
from pydantic import Field, PositiveInt
from torch import Tensor

from transformer import files
from transformer.config import DecodeConfig, Section, validate_section
from transformer.data.shortlist import Shortlist
from transformer.errors import UserError
from transformer.model import Transformer
from transformer.storage.checkpoint_files import find_checkpoint_run, set_checkpoint_weights
from transformer.storage.networks import (
    create_uninitialized_network,
    find_architecture_difference,
    get_architecture,
    get_weights,
    set_weights,
)
from transformer.storage.tensors import CORRUPT_FILE_ERRORS, load_with_fingerprint, save_with_fingerprint
from transformer.text.tokenizer import JointTokenizer, MappedTokenizer, Tokenizer, load_tokenizer

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, SHORTLIST_FILE = "config.json", "model.safetensors", "shortlist.safetensors"
WORDS_FILE = "translated_words.safetensors"
MODEL_FILE_NAMES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    SHORTLIST_FILE,
    WORDS_FILE,
    *JointTokenizer.FILE_NAMES,
    *MappedTokenizer.FILE_NAMES,
)


class ModelInfo(Section):
    source_lang: str
    target_lang: str
    max_source_length: PositiveInt  # in tokens; longer sentences are split into chunks for translation
    decode: DecodeConfig
    # For a model with several target languages: the tag for a source that has none. It is saved only if it is set.
    language_tag: Annotated[str | None, Field(exclude_if=lambda tag: tag is None)] = None
    # For a model that was trained on several directions: each (source_lang, target_lang). Saved only if it is set.
    directions: list[tuple[str, str]] = Field(default_factory=list, exclude_if=lambda directions: not directions)


@dataclass(frozen=True)
class TranslationModel:
    network: Transformer
    tokenizer: Tokenizer
    info: ModelInfo
    shortlist: Shortlist | None = None
    translated_words: Tensor | None = None  # (words,): hashes for text.names.NameDetector; None disables the name check
    extra_networks: tuple[Transformer, ...] = ()  # the other members of an ensemble, for decoding; they are not saved

    @property
    def networks(self) -> tuple[Transformer, ...]:
        return self.network, *self.extra_networks

    def compute_fingerprint(self) -> str:
        """Identifies the weights, the tokenizer and the settings."""
        digest = xxhash.xxh3_128(f"{self.tokenizer.compute_fingerprint()}{self.info.model_dump_json()}".encode())
        for network in self.networks:
            for weight in get_weights(network).values():
                digest.update(weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def save_model(model: TranslationModel, directory: Path, metadata: Mapping[str, Any] | None = None) -> None:
    with files.create_directory_atomically(directory) as temporary_path:
        update_model(model, temporary_path, metadata)


def update_model(model: TranslationModel, directory: Path, metadata: Mapping[str, Any] | None = None) -> None:
    """Overwrite a saved model with the same model at another training step, or create `directory` if it is missing.

    Each file is replaced atomically, and both its old and its new version are compatible with the other files. All of
    the model's files are written, so none remains corrupt.
    """
    if not directory.exists():
        save_model(model, directory, metadata)
        return
    for name, content in model.tokenizer.files.items():
        files.write_bytes(directory / name, content)
    optional_files = {
        SHORTLIST_FILE: asdict(model.shortlist) if model.shortlist else None,
        WORDS_FILE: None if model.translated_words is None else {"hashes": model.translated_words},
    }
    for name, tensors in optional_files.items():
        if tensors:
            save_with_fingerprint(directory / name, tensors, model.tokenizer, {})
        else:
            (directory / name).unlink(missing_ok=True)
    architecture = {"architecture": get_architecture(model.network)}
    metadata = {**(metadata or {}), **architecture}
    save_with_fingerprint(directory / WEIGHTS_FILE, get_weights(model.network), model.tokenizer, metadata)
    config = {"format_version": FORMAT_VERSION, **architecture, **model.info.model_dump()}
    files.write_text(directory / CONFIG_FILE, json.dumps(config, indent=2) + "\n")


def find_model_directory(path: str | os.PathLike[str]) -> Path:
    """Return `path` if it is a model directory.

    For a run, or a checkpoint file in it, return best/, or last/ before the first validation.
    """
    root = find_checkpoint_run(path) or Path(path).expanduser()
    if (root / CONFIG_FILE).is_file():
        return root
    for directory in (root / "best", root / "last"):
        # An incomplete best/ is returned too, so that loading fails instead of falling back to a worse model.
        if any((directory / name).is_file() for name in MODEL_FILE_NAMES):
            return directory
    reason = "contains no saved model" if root.exists() else "does not exist"
    raise UserError(
        f"{root} {reason}. Pass a run directory (the config's `output`), or a directory that contains {CONFIG_FILE}."
    )


def check_format_version(record: Mapping[str, Any], path: Path) -> None:
    """Check that this release can read `record`, the parsed contents of the JSON file at `path`."""
    version = record.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version. Pass a run or model directory, not an exported model.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}; this release reads version {FORMAT_VERSION}. Upgrade transformer."
        )


def load_model_config(directory: Path) -> tuple[dict[str, Any], ModelInfo]:
    """Return the architecture and the other settings in config.json."""
    path = directory / CONFIG_FILE
    config = dict(json.loads(path.read_bytes()))
    check_format_version(config, path)
    del config["format_version"]
    return dict(config.pop("architecture")), validate_section(ModelInfo, config, str(path))


def _load_shortlist(path: Path, tokenizer: Tokenizer) -> Shortlist:
    shortlist, vocab_size = Shortlist(**load_with_fingerprint(path, tokenizer)[0]), len(tokenizer)
    if not all(((ids >= 0) & (ids < vocab_size)).all() for ids in (shortlist.common, shortlist.companions)):
        raise ValueError(f"{path.name} has token ids outside the range of vocab_size={vocab_size}")
    return shortlist


def load_model(path: str | os.PathLike[str]) -> TranslationModel:
    """`path` is a model directory, a run directory, or a checkpoint file, which replaces the weights of its run."""
    model = _load_model_directory(find_model_directory(path))
    if find_checkpoint_run(path):
        set_checkpoint_weights(model.network, model.tokenizer, Path(path).expanduser())
    return model


def _load_model_directory(directory: Path) -> TranslationModel:
    shortlist_path, words_path = directory / SHORTLIST_FILE, directory / WORDS_FILE
    try:
        architecture, info = load_model_config(directory)
        tokenizer = load_tokenizer(directory)
        weights, metadata = load_with_fingerprint(directory / WEIGHTS_FILE, tokenizer)
        if difference := find_architecture_difference(architecture, metadata.get("architecture")):
            raise ValueError(f"{CONFIG_FILE} has {difference}")
        network = create_uninitialized_network(architecture)
        set_weights(network, weights)
        vocab_size = network.embedding.num_embeddings
        if len(tokenizer) != vocab_size:
            raise ValueError(f"the tokenizer has {len(tokenizer)} tokens, but the model's vocab_size is {vocab_size}")
        shortlist = _load_shortlist(shortlist_path, tokenizer) if shortlist_path.exists() else None
        translated_words = load_with_fingerprint(words_path, tokenizer)[0]["hashes"] if words_path.exists() else None
    except UserError:
        raise
    except CORRUPT_FILE_ERRORS as error:
        raise UserError(
            f"The model in {directory} is corrupt ({error}). Copy the entire directory again, or repeat its run's "
            "train command to restore it from a checkpoint."
        ) from None
    return TranslationModel(network, tokenizer, info, shortlist, translated_words)
