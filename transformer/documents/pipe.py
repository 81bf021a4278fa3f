"""Reads lines from a pipe or a terminal, and reports when the writer has paused."""

import os
from collections.abc import Iterator
from queue import Empty, Queue
from threading import Thread
from typing import IO, cast

from transformer.data.lines import MAX_LINE_BYTES, decode_lines

_BLOCK_BYTES, _MAX_QUEUED_BLOCKS = 2**16, 64
_PAUSE_SECONDS = 0.005


class PipeLines:
    """A thread reads ahead, because Windows cannot poll a pipe."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.name, self._buffer, self._is_at_end = name, bytearray(), False
        self._blocks: Queue[bytes | OSError] = Queue(_MAX_QUEUED_BLOCKS)
        Thread(target=self._read_blocks, args=(descriptor,), daemon=True).start()

    def _read_blocks(self, descriptor: int) -> None:
        try:
            while block := os.read(descriptor, _BLOCK_BYTES):
                self._blocks.put(block)
            self._blocks.put(b"")
        except OSError as error:
            self._blocks.put(error)

    def _buffer_line(self, timeout: float | None) -> None:
        """Waits for a whole line, an overlong one or the end of input. Raises Empty after `timeout` without input."""
        searched_count = 0
        while not self._is_at_end and self._buffer.find(b"\n", searched_count) < 0:
            if (searched_count := len(self._buffer)) > MAX_LINE_BYTES:
                return
            block = self._blocks.get(timeout=timeout)
            if isinstance(block, OSError):
                raise block
            self._buffer += block
            self._is_at_end = not block

    def is_paused(self) -> bool:
        """Whether reading the next line would block."""
        try:
            self._buffer_line(_PAUSE_SECONDS)
        except Empty:
            return True
        return False

    def readline(self, max_bytes: int) -> bytes:
        self._buffer_line(timeout=None)
        line = bytes(self._buffer[: self._buffer.find(b"\n", 0, max_bytes) + 1 or max_bytes])
        del self._buffer[: len(line)]
        return line

    def __iter__(self) -> Iterator[str]:
        return decode_lines(cast(IO[bytes], self), self.name)
