"""The cache directory: entries are built once, under a lock, and verified against checksums before each use."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash
from filelock import FileLock

from transformer import files
from transformer.data.readers.reader import update_digest
from transformer.errors import UserError

logger = logging.getLogger(__name__)

_CHECKSUM_FILE = "checksums.json"


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "transformer")
    return Path(os.environ.get("TRANSFORMER_CACHE") or default).expanduser()


@contextmanager
def open_cache_directory() -> Iterator[Path]:
    """Creates the directory. An OSError inside the block is reported as a failure to write there."""
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)  # private: token ids decode to the user's text
        yield directory
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache directory {directory}: {error.strerror or error}. "
            "Set the environment variable TRANSFORMER_CACHE to a writable directory with free space."
        ) from None


def ensure_cache_entry(key: str, build_entry: Callable[[Path], None]) -> Path:
    """Return the directory of entry `key`. If it is missing or corrupt, `build_entry` first fills an empty one."""
    # One process per host builds the entry. The others block on the lock, with no timeout.
    with open_cache_directory() as cache_directory, FileLock(cache_directory / f"{key}.lock"):
        directory = cache_directory / key
        if directory.exists() and not _is_intact(directory):
            logger.warning(f"The cache entry {directory} is corrupt, and is being rebuilt.")
            files.remove_path(directory)
        if not directory.exists():
            files.remove_partial_files(cache_directory, re.escape(key))
            with files.write_atomically(directory) as temporary_directory:
                temporary_directory.mkdir()
                build_entry(temporary_directory)
                checksums = _compute_checksums(temporary_directory)
                (temporary_directory / _CHECKSUM_FILE).write_text(json.dumps(checksums))
    return directory


def _compute_checksums(directory: Path) -> dict[str, str]:
    checksums = {}
    for path in directory.iterdir():
        if path.name != _CHECKSUM_FILE and not path.name.startswith("."):  # file managers and NFS add hidden files
            update_digest(digest := xxhash.xxh3_128(), path)
            checksums[path.name] = digest.hexdigest()
    return checksums


def _is_intact(directory: Path) -> bool:
    try:
        return json.loads((directory / _CHECKSUM_FILE).read_bytes()) == _compute_checksums(directory)
    except (OSError, ValueError):
        return False
