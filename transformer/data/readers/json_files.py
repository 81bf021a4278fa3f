"""Stream the records of JSON Lines files and JSON arrays."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformer.data.lines import MAX_LINE_BYTES, open_binary, read_record_lines
from transformer.errors import UserError

_DECODER = json.JSONDecoder(strict=False)  # accepts unescaped control characters in strings
_PUNCTUATION = re.compile(r"\s*+([\[\],]?)\s*+")
_FORMAT_HINT = "Use one JSON object per line, or one JSON array of objects."


def _describe_json_error(error: ValueError | RecursionError) -> str:
    return getattr(error, "msg", "a value is too large or too deeply nested").removesuffix(" at")


def read_json_lines(path: Path, encoding: str | None) -> Iterator[Any]:
    for line_number, line in enumerate(read_record_lines(path, encoding), 1):
        if line.strip():
            try:
                yield _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {line_number}, is not valid JSON: {_describe_json_error(error)}. {_FORMAT_HINT}"
                ) from None


class _JsonScanner:
    """Reads values and array punctuation from a buffer that extends at least MAX_LINE_BYTES past `offset`."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self.stream, self.buffer, self.offset = stream, "", 0
        self.first_line_number = 1  # of `buffer`
        self.is_at_eof = False

    def _fill_buffer(self) -> None:
        if not self.is_at_eof and len(self.buffer) - self.offset < MAX_LINE_BYTES:
            chunk = self.stream.read(2 * MAX_LINE_BYTES)
            self.first_line_number += self.buffer.count("\n", 0, self.offset)
            self.buffer, self.offset = self.buffer[self.offset :] + chunk, 0
            self.is_at_eof = len(chunk) < 2 * MAX_LINE_BYTES

    def read_punctuation(self, expected: str) -> str:
        """Consume one of the characters in `expected`, with the whitespace around it."""
        self._fill_buffer()
        match = _PUNCTUATION.match(self.buffer, self.offset)
        if not (match and match[1] and match[1] in expected):
            raise json.JSONDecodeError(f"Expecting {' or '.join(map(repr, expected))}", self.buffer, self.offset)
        self.offset = match.end()
        return match[1]

    def read_value(self) -> Any:
        self._fill_buffer()
        try:
            value, end = _DECODER.raw_decode(self.buffer, self.offset)
        except json.JSONDecodeError as error:
            end = len(self.buffer) if error.msg.startswith("Unterminated") else error.pos
            if end - self.offset < MAX_LINE_BYTES:
                raise
        if end - self.offset >= MAX_LINE_BYTES:
            raise json.JSONDecodeError(f"a record exceeds {MAX_LINE_BYTES:,} characters", self.buffer, self.offset)
        self.offset = end
        return value


def read_json_array(path: Path, encoding: str | None) -> Iterator[Any]:
    with open_binary(path, encoding) as stream, io.TextIOWrapper(stream, "utf-8-sig") as text_stream:
        scanner = _JsonScanner(text_stream)
        try:
            punctuation = scanner.read_punctuation("[")
            if scanner.buffer.startswith("]", scanner.offset):
                punctuation = scanner.read_punctuation("]")
            while punctuation != "]":
                if scanner.buffer.startswith("]", scanner.offset):
                    raise json.JSONDecodeError("a trailing comma precedes ']'", scanner.buffer, scanner.offset)
                yield scanner.read_value()
                punctuation = scanner.read_punctuation(",]")
            if scanner.offset < len(scanner.buffer):
                raise json.JSONDecodeError("data follows the array", scanner.buffer, scanner.offset)
        except UnicodeError:
            raise  # reported by open_binary
        except (ValueError, RecursionError) as error:
            line_number = scanner.first_line_number + scanner.buffer.count(
                "\n", 0, getattr(error, "pos", scanner.offset)
            )
            raise UserError(
                f"{path}, line {line_number}, cannot be read as JSON: {_describe_json_error(error)}. {_FORMAT_HINT}"
            ) from None
