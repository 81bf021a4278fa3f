"""Atomic writes: the destination is either replaced completely or left unchanged."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformer.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or directory, and rename it to `path` if the block succeeds."""
    path = path.resolve()  # replace a symlink's target, not the symlink
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        # Without an fsync before the rename, a power failure can leave `path` without its data.
        for file_path in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
            with file_path.open("r+b") as file:
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.filename is None or temporary_path.name in str(error.filename):
            error.filename, error.filename2 = str(path), None  # report the destination, not the temporary path
        raise
    finally:
        remove_path(temporary_path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but create the temporary directory. `path` must be absent or an empty directory."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} already exists and was not modified. Specify a new directory.")
    with write_atomically(path) as temporary_path:
        temporary_path.mkdir(parents=True)
        yield temporary_path


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def find_matching_paths(directory: Path, name_pattern: str) -> list[Path]:
    """Return the sorted entries of `directory` whose entire name matches the regular expression `name_pattern`."""
    return sorted(path for path in directory.glob("*") if re.fullmatch(name_pattern, path.name))


def remove_partial_files(directory: Path, name_pattern: str) -> None:
    """Remove what a killed `write_atomically` left in `directory`, for destination names that match `name_pattern`."""
    for path in find_matching_paths(directory, rf"\.({name_pattern})\.[0-9]+{re.escape(PARTIAL_SUFFIX)}"):
        remove_path(path)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
