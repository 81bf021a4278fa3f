"""Reads the weights in a run's checkpoint files, which `training/checkpoints.py` writes."""

import os
import re
from base64 import b64decode
from pathlib import Path
from typing import Any

from torch import Tensor

from transformer.errors import UserError
from transformer.model import Transformer
from transformer.storage.networks import find_architecture_difference, set_weights
from transformer.storage.tensors import CORRUPT_FILE_ERRORS, load_with_fingerprint
from transformer.text.tokenizer import Tokenizer

_DIRECTORY_NAME = "checkpoints"
_FILE_NAME_PATTERN = re.compile(r"(step|weights)-[0-9]+\.safetensors")


def select_weights(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights in a checkpoint's state dict, by parameter name. A file of only weights is returned unchanged."""
    return {name.removeprefix("weights/"): x for name, x in tensors.items() if name.startswith("weights/")} or tensors


def find_checkpoint_run(path: str | os.PathLike[str]) -> Path | None:
    """The run directory of a checkpoint file. None if `path` does not name a tensor file.

    Raises UserError for a tensor file that is missing, or that is not a checkpoint in a run.
    """
    file_path = Path(path).expanduser()
    if file_path.suffix != ".safetensors" or file_path.is_dir():
        return None
    if not file_path.exists():
        kept_names = sorted(x.name for x in file_path.parent.glob("*") if _FILE_NAME_PATTERN.fullmatch(x.name))
        hint = f" The checkpoints in {file_path.parent} are {', '.join(kept_names)}." if kept_names else ""
        raise UserError(f"{file_path} does not exist.{hint}")
    for location in (file_path.absolute(), file_path.resolve()):  # the file or its directory may be a symbolic link
        if location.parent.name == _DIRECTORY_NAME and _FILE_NAME_PATTERN.fullmatch(location.name):
            return location.parent.parent
    raise UserError(
        f"{file_path} is not a checkpoint inside a run directory. A checkpoint is loaded with its run's tokenizer and "
        f"config, so pass it as RUN/{_DIRECTORY_NAME}/step-N.safetensors or weights-N.safetensors, or pass a model "
        "directory."
    )


def _check_model_metadata(metadata: dict[str, Any], network: Transformer, tokenizer: Tokenizer) -> None:
    """Raises ValueError if the file records another model. Files from earlier releases record none."""
    saved_model = metadata.get("model", metadata)
    encoded_files = saved_model.get("tokenizer_files")
    if encoded_files and {name: b64decode(text) for name, text in encoded_files.items()} != tokenizer.files:
        raise ValueError("it has a different tokenizer")
    if difference := find_architecture_difference(network.arguments, saved_model.get("architecture")):
        raise ValueError(f"the run has {difference}")


def set_checkpoint_weights(network: Transformer, tokenizer: Tokenizer, path: Path) -> None:
    """`network` and `tokenizer` are those of the run that contains the checkpoint file at `path`."""
    try:
        tensors, metadata = load_with_fingerprint(path, tokenizer)
        _check_model_metadata(metadata, network, tokenizer)
        set_weights(network, select_weights(tensors))
    except CORRUPT_FILE_ERRORS as error:
        raise UserError(f"The checkpoint {path} is corrupt, or belongs to another run ({error}).") from None
