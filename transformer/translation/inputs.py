"""Validates the iterables that callers pass, and reads them in chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from transformer.data.lines import MAX_LINE_BYTES
from transformer.errors import UserError

# Items are read ahead in chunks, so that sentences of similar length can share a batch. These bound a chunk's memory.
_MAX_CHUNK_ITEMS = 4096
_MAX_CHUNK_CHARACTERS = 1_000_000


def _check_container(items: object) -> None:
    """Refuses objects that are iterable, but not over the texts that they hold."""
    if isinstance(items, str):
        raise TypeError("expected a list of texts, not one string: pass [text]")
    if isinstance(items, Mapping) or hasattr(items, "columns"):
        raise TypeError(
            f"expected a list of texts, got a {type(items).__name__}: pass one of its columns, or its values"
        )


def _check_string(text: object, index: int) -> str:
    if not isinstance(text, str):
        raise TypeError(f"the text at index {index} is of type {type(text).__name__}, not str")
    return text


def check_texts(texts: Iterable[str]) -> list[str]:
    _check_container(texts)
    return [_check_string(text, index) for index, text in enumerate(texts)]


def check_line(line: object, index: int) -> int:
    """Returns the length in characters."""
    length = len(_check_string(line, index))
    if length > MAX_LINE_BYTES:
        raise UserError(f"Line {index + 1} is over {MAX_LINE_BYTES:,} characters long. Split it into shorter lines.")
    return length


def check_pair(pair: Any, index: int) -> int:
    """Returns the length of the longer side."""
    if isinstance(pair, str | Mapping) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise TypeError(f"the item at index {index}, of type {type(pair).__name__}, is not a (source, target) pair")
    return max(check_line(side, index) for side in pair)


def read_chunks[T](items: Iterable[T], check_item: Callable[[T, int], int], rank_count: int = 1) -> Iterator[list[T]]:
    """A chunk has a full share for each rank. It ends early if `items` has an `is_paused` method that returns True.

    If `items` or `check_item` raises, the items before the failing one are yielded first.
    """
    _check_container(items)
    is_paused = getattr(items, "is_paused", lambda: False)
    max_items, max_characters = rank_count * _MAX_CHUNK_ITEMS, rank_count * _MAX_CHUNK_CHARACTERS
    chunk: list[T] = []
    character_count = 0
    try:
        for index, item in enumerate(items):
            character_count += check_item(item, index)
            chunk.append(item)
            if len(chunk) == max_items or character_count >= max_characters or is_paused():
                yield chunk
                chunk, character_count = [], 0
    except Exception:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk
