"""The interface that each corpus format implements, and the fingerprint of a corpus."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from transformer.config import LanguagePair
from transformer.data.lines import get_format_suffix

type Pair = tuple[str, str]  # a missing side is ""
type HeldOutSet = dict[LanguagePair, list[Pair]]  # the validation or test pairs of each direction

_HASH_BLOCK_BYTES = 1 << 20


def update_digest(digest: xxhash.xxh3_128, path: Path) -> None:
    with path.open("rb") as file:
        while block := file.read(_HASH_BLOCK_BYTES):
            digest.update(block)


@dataclass(frozen=True)
class CorpusReader:
    read_pairs: Callable[[], Iterable[Pair]]
    files: list[Path]
    # Departures from the default interpretation of `files`, such as an encoding or a reversed column order. They are
    # part of the fingerprint, so that neither a cache entry nor a run is reused with another interpretation.
    overrides: tuple[str, ...] = ()
    # Reason -> number of rows that are not pairs, and that the last complete `read_pairs` omitted.
    skip_counts: Counter[str] = field(default_factory=Counter)
    # For a test set with several references: returns one list of segments per translator.
    read_references: Callable[[], list[list[str]]] | None = None

    def compute_fingerprint(self) -> str:
        """Return a content hash of `files`, or of the pairs if there are no files. Saved runs store this value."""
        digest = xxhash.xxh3_128()
        for path in self.files:
            update_digest(digest, path)
            digest.update(f"\0{path.stat().st_size}{get_format_suffix(path)}".encode())
        if not self.files:
            for pair in self.read_pairs():
                digest.update(repr(pair).encode())
        digest.update("\0".join(self.overrides).encode())
        return digest.hexdigest()
