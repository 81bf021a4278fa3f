"""Reading a state dict from an untrusted file: safetensors, or either format of `torch.save`.

No pickled code is executed, and memory use is proportional to the file size, whatever sizes the file declares.
"""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from transformer.interop.unpickler import StorageSpec, TensorSpec, read_pickle
from transformer.storage import load_tensors

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_SIGNATURE = b"\x80\x02\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # torch's pickled magic number
_GIT_LFS_SIGNATURE = b"version https://git-lfs"
_MAX_PICKLE_BYTES = 2**20  # a tensor takes about 200 bytes, and an OPUS-MT model has about 260 tensors
# The limit on the size of the tensors or zip entries, relative to the file. Tied embeddings are 4 views of one storage.
_MAX_EXPANSION_RATIO = 8
_READ_ERRORS = (
    ValueError,
    RuntimeError,
    EOFError,
    OSError,
    pickle.UnpicklingError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors in `path`, on the CPU. Raise ValueError if the file is corrupt or is not a state dict."""
    with path.open("rb") as file:
        header = file.read(_MAX_PICKLE_BYTES)
    if header.startswith(_GIT_LFS_SIGNATURE):
        raise ValueError(f"{path.name} is a Git LFS pointer. Run `git lfs pull` to download the weights.")
    try:
        if path.suffix == ".safetensors":
            return load_tensors(path)
        if header.startswith(_ZIP_SIGNATURE):
            return _read_zip_format(path)
        if header.startswith(_LEGACY_SIGNATURE):
            return _read_legacy_format(path, io.BytesIO(header))
        raise ValueError("it has no torch.save header")
    except _READ_ERRORS as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"{path.name} is corrupt or unsupported: {reason}.") from None


def _check_expansion(byte_count: int, path: Path) -> None:
    file_size = path.stat().st_size
    if byte_count > _MAX_EXPANSION_RATIO * file_size:
        raise ValueError(f"it declares {byte_count:,} bytes of data, but has {file_size:,} bytes")


def _validate_tensor_specs(unpickled: Any, path: Path) -> dict[str, TensorSpec]:
    if not isinstance(unpickled, dict) or not all(isinstance(value, TensorSpec) for value in unpickled.values()):
        raise ValueError("it contains non-tensor objects")
    _check_expansion(sum(spec.byte_count for spec in unpickled.values()), path)
    return unpickled


def _collect_storage_specs(tensor_specs: dict[str, TensorSpec], path: Path) -> dict[str, StorageSpec]:
    distinct_specs = {spec.storage for spec in tensor_specs.values()}
    specs_by_key = {spec.key: spec for spec in distinct_specs}
    if len(specs_by_key) < len(distinct_specs):
        raise ValueError("tensors that share a storage disagree on its dtype or size")
    _check_expansion(sum(spec.byte_count for spec in distinct_specs), path)
    return specs_by_key


def _read_zip_format(path: Path) -> dict[str, Tensor]:
    """Check the declared sizes, then use torch's loader.

    On its own, `weights_only=True` decompresses entries of any size, and lets the pickle call `bytearray(n)`.
    """
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _check_expansion(sum(entry.file_size for entry in entries), path)
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("it uses a compression method other than deflate")  # zipfile cannot bound their output
        pickle_entries = [entry for entry in entries if entry.filename.lower().endswith("/data.pkl")]
        if len(pickle_entries) != 1:
            raise ValueError(f"it has {len(pickle_entries)} data.pkl entries, expected 1")
        with archive.open(pickle_entries[0]) as stream:
            unpickled = read_pickle(io.BytesIO(stream.read(_MAX_PICKLE_BYTES)))
    _collect_storage_specs(_validate_tensor_specs(unpickled, path), path)
    return {name: tensor.detach() for name, tensor in torch.load(path, "cpu", weights_only=True).items()}


def _read_legacy_format(path: Path, header: io.BytesIO) -> dict[str, Tensor]:
    """Read the format of torch 1.5 and earlier, which torch 2.16 rejects under `weights_only=True`.

    It has five pickles: a magic number, a version, platform information, the state dict, and the storage keys. Each
    storage follows in the order of the keys, as a 64-bit element count and the elements, all little-endian.
    """
    *_, unpickled, storage_keys = (read_pickle(header) for _ in range(5))
    tensor_specs = _validate_tensor_specs(unpickled, path)
    storage_specs = _collect_storage_specs(tensor_specs, path)
    is_key_list = isinstance(storage_keys, list) and all(isinstance(key, str) for key in storage_keys)
    if not is_key_list or sorted(storage_keys) != sorted(storage_specs):
        raise ValueError("its storage keys do not match its tensors")

    storages = {}
    with path.open("rb") as file:
        file.seek(header.tell())
        for key in storage_keys:
            spec = storage_specs[key]
            element_count = int.from_bytes(file.read(8), "little")
            storage = storages[key] = torch.empty(spec.element_count, dtype=spec.dtype)
            if file.readinto(storage.view(torch.uint8).numpy().data) != spec.byte_count:
                raise ValueError("it is truncated")
            if element_count != spec.element_count:
                raise ValueError(f"a storage has {element_count} elements, expected {spec.element_count}")
    return {
        name: storages[spec.storage.key].as_strided(spec.shape, spec.strides, spec.offset)
        for name, spec in tensor_specs.items()
    }
