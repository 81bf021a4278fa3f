"""Tensor files: safetensors with checksums and JSON metadata."""

import errno
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from transformer import files
from transformer.errors import UserError
from transformer.text.tokenizer import Tokenizer
from transformer.version import get_package_version

# The exceptions that parsing a corrupt or missing file can raise. Other OSErrors say nothing about the file's content.
CORRUPT_FILE_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(FileNotFoundError, safetensors.SafetensorError, UserError),
)
_METADATA_KEY = "notes"  # the safetensors header entry that stores our metadata as JSON; part of the file format


def _compute_data_checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _compute_header_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> str:
    layout = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in sorted(tensors)]
    return xxhash.xxh3_64_hexdigest(json.dumps([layout, metadata]).encode())


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any] | None = None) -> None:
    """Save `tensors` and `metadata`, with the package version, and checksums for `load_verified_tensors`."""
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {**(metadata or {}), "version": get_package_version(), "checksum": _compute_data_checksum(cpu_tensors)}
    metadata.pop("header_checksum", None)
    metadata["header_checksum"] = _compute_header_checksum(cpu_tensors, metadata)
    with files.write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            safetensors.torch.save_file(cpu_tensors, temporary_path, {_METADATA_KEY: json.dumps(metadata)})
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, f"cannot be written ({error})") from None
        temporary_path.chmod(default_mode)  # safetensors creates files that only their owner can read


def load_verified_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata. Raise ValueError for a checksum mismatch or a non-finite value.

    Files from earlier releases lack one or both checksums.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:  # opened once, because a running training may replace it
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
            metadata = dict(json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")))
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise ValueError(f"{path.name} cannot be parsed: {error}") from None
    if metadata.pop("header_checksum", None) not in (None, _compute_header_checksum(tensors, metadata)):
        raise ValueError(f"the header of {path.name} does not match its checksum")
    if "checksum" in metadata and metadata["checksum"] != _compute_data_checksum(tensors):
        raise ValueError(f"the data in {path.name} does not match its checksum")
    for name, tensor in tensors.items():
        # A finite sum implies finite elements, and is much faster to compute than an element-wise test.
        if not tensor.sum().isfinite() and not tensor.isfinite().all():
            raise ValueError(f"{name} in {path.name} has non-finite values")
    return tensors, metadata


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Load any safetensors file, such as another tool's, without verifying it."""
    return safetensors.torch.load_file(path)


def load_metadata(path: Path) -> dict[str, Any]:
    """Read only the header, without verifying it."""
    with safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))


def save_with_fingerprint(
    path: Path, tensors: Mapping[str, Tensor], tokenizer: Tokenizer, metadata: Mapping[str, Any]
) -> None:
    """Save `tensors` with the tokenizer's fingerprint in the metadata.

    Token ids are valid only for one tokenizer, and different tokenizers often have the same vocabulary size.
    """
    save_tensors(path, tensors, {**metadata, "tokenizer": tokenizer.compute_fingerprint()})


def load_with_fingerprint(path: Path, tokenizer: Tokenizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Like `load_verified_tensors`, and check the saved tokenizer fingerprint if the file has one."""
    tensors, metadata = load_verified_tensors(path)
    if metadata.get("tokenizer") not in (None, tokenizer.compute_fingerprint()):
        raise ValueError(f"{path.name} and the tokenizer belong to different models, or a tokenizer file was modified")
    return tensors, metadata
