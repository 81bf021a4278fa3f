"""Read lines from text files, which may be compressed. LF is the only line terminator."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from transformer.errors import UserError

MAX_LINE_BYTES = 1_000_000
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix, ignoring a compression suffix: '.tsv' for 'corpus.TSV.gz'."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


class EncodingError(UserError):
    """A file's bytes are invalid in the expected encoding."""


class _Utf8Transcoder(io.RawIOBase):
    """Presents a text stream as UTF-8 bytes, so that readers handle a single encoding."""

    def __init__(self, text_stream: IO[str]) -> None:
        self._text_stream = text_stream
        self._pending = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pending or self._text_stream.read(len(buffer)).encode()
        byte_count = min(len(buffer), len(data))
        buffer[:byte_count], self._pending = data[:byte_count], data[byte_count:]
        return byte_count


@contextmanager
def open_binary(path: Path, encoding: str | None = None) -> Iterator[IO[bytes]]:
    """Open `path` and decompress it. If `encoding` is given, the content is transcoded from it to UTF-8."""
    with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as stream:
        try:
            if encoding:
                with io.TextIOWrapper(stream, encoding, newline="") as text_stream:
                    yield io.BufferedReader(_Utf8Transcoder(text_stream))
            else:
                yield stream
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"{path} is truncated or corrupt ({error}). Copy or download it again.") from None
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise EncodingError(f"{path} is not {encoding or 'UTF-8'} ({reason}). Save the file as UTF-8.") from None


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Yield the lines of `stream` without line endings. `name` identifies the stream in error messages."""
    for line_number, raw_line in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + 1), b""), 1):
        if len(raw_line) > MAX_LINE_BYTES:
            raise UserError(
                f"{name}, line {line_number}, exceeds {MAX_LINE_BYTES:,} bytes. Split it with LF line endings."
            )
        try:
            line = raw_line.decode("utf-8-sig" if line_number == 1 else "utf-8")
        except UnicodeDecodeError as error:
            location = f"line {line_number}, byte {error.start + 1}"
            raise EncodingError(f"{name}, {location}, is not UTF-8. Save the file as UTF-8.") from None
        if line_number == 1 and "\0" in line:  # UTF-16 without a byte-order mark is often valid UTF-8
            raise EncodingError(f"{name}, line 1, contains NUL bytes and may be UTF-16. Save the file as UTF-8.")
        if line:  # empty only if the stream contains nothing but a byte-order mark
            yield line.removesuffix("\n").rstrip("\r")


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with open_binary(path, encoding) as stream:
        yield from decode_lines(stream, str(path))


def read_record_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Like `read_lines`, but reject CR-only line endings, which would merge all records into one line."""
    lines = read_lines(path, encoding)
    first_lines = list(islice(lines, 2))
    if len(first_lines) == 1 and "\r" in first_lines[0]:
        raise UserError(f"{path} appears to use CR-only line endings. Save it with LF or CRLF line endings.")
    yield from chain(first_lines, lines)
