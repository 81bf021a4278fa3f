"""Opens the input and output of a translation, which are files or standard streams."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from transformer import files
from transformer.data.lines import DECOMPRESSORS
from transformer.errors import UserError

# A path such as /dev/stdout or /dev/fd/3 names an open stream, even if that is redirected to a regular file.
_STREAM_DIRECTORIES = {Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")}


def resolve_stream_path(path: str | os.PathLike[str] | None) -> Path | None:
    """Return None for "-", which denotes stdin or stdout."""
    return None if path is None or Path(path) == Path("-") else Path(path)


def get_stdin() -> IO[bytes]:
    if sys.stdin is None:
        raise UserError("Standard input is closed. Pass TEXT arguments or --input.")
    return sys.stdin.buffer


def check_output_is_not_input(input_path: Path | None, output_path: Path | None) -> None:
    if output_path and output_path.is_file():
        input_stat = input_path.stat() if input_path else os.fstat(0)
        if os.path.samestat(input_stat, output_path.stat()):
            raise UserError(f"{output_path} is also the input and would be overwritten. Use a different --output.")


@contextmanager
def open_output(output_path: Path | None) -> Iterator[IO[bytes]]:
    if output_path is None:
        yield sys.stdout.buffer
    elif output_path.exists() and (not output_path.is_file() or output_path.absolute().parent in _STREAM_DIRECTORIES):
        with output_path.open("ab") as stream:  # a device or a pipe cannot be replaced atomically
            yield stream
    else:
        open_file = DECOMPRESSORS.get(output_path.suffix.lower(), open)
        with files.write_atomically(output_path) as temporary_path, open_file(temporary_path, "wb") as stream:
            yield stream
