"""Merges the searches of concurrent requests into shared batches.

Each request runs the ordinary `Translator` on its own thread, over a `BatchingBackend`. So text, HTML and files get the
command line's results, and share batches sentence by sentence, however long their lines are.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Condition, Event, Thread

import numpy as np

from transformer.decoding.backend import AttentionWeights, Backend, Hypothesis, SearchOptions, TokenPair

# A new request waits for the round in progress, so a round is sized by time. A smaller one would lose much throughput.
_ROUND_SECONDS = 1.0
_MIN_ROUND_SENTENCES, _MAX_ROUND_SENTENCES = 32, 4096
# Clients that were just answered often send again at once. The next round waits for them, for up to this fraction of
# the last round's duration. Otherwise they would split into two groups that alternate, in batches of half the size.
_MAX_LINGER_FRACTION = 0.25
_ALIGNMENT_CHUNK_PAIRS = 256

cancel_event: ContextVar[Event] = ContextVar("cancel_event")  # of the request that the current thread serves


@dataclass
class _Search:
    """One call of `search_batch`."""

    sources: list[list[int]]
    options: SearchOptions
    cancel_event: Event
    waiting_indices: deque[int]
    results: dict[int, list[Hypothesis]] = field(default_factory=dict)
    future: Future[None] = field(default_factory=Future)


class BatchingBackend(Backend):
    """Its methods raise CancelledError once the calling request's `cancel_event` is set."""

    def __init__(self, backend: Backend, record_round: Callable[[int], None]) -> None:
        """`record_round` receives the number of sentences in each round."""
        self.backend, self.record_round = backend, record_round
        self.searches: deque[_Search] = deque()
        self.condition, self.round_size = Condition(), _MIN_ROUND_SENTENCES
        Thread(target=self._run_rounds, name="batcher", daemon=True).start()

    def search_batch(self, sources: list[list[int]], options: SearchOptions) -> list[list[Hypothesis]]:
        if not sources:
            return []
        order = sorted(range(len(sources)), key=lambda index: len(sources[index]))  # similar lengths share a round
        search = _Search(sources, options, cancel_event.get(Event()), deque(order))
        with self.condition:
            self.searches.append(search)
            self.condition.notify()
        search.future.result()
        return [search.results[index] for index in range(len(sources))]

    def _take_round(self) -> list[tuple[_Search, int]]:
        """Takes sentences in turn from each search with the options of the first. Served searches go to the back."""
        with self.condition:
            self.condition.wait_for(lambda: self.searches)
            for search in self.searches:
                if search.cancel_event.is_set():
                    search.future.cancel()
            waiting = [search for search in self.searches if not search.future.done()]
            served, others = deque[_Search](), deque[_Search]()
            for search in waiting:
                (served if search.options == waiting[0].options else others).append(search)
            items: list[tuple[_Search, int]] = []
            while served and len(items) < self.round_size:
                search = served.popleft()
                items.append((search, search.waiting_indices.popleft()))
                if search.waiting_indices:
                    served.append(search)
            self.searches = others + served
            return items

    def _run_round(self) -> None:
        if not (items := self._take_round()):
            return
        start_time = time.perf_counter()
        try:
            results = self.backend.search_batch([search.sources[index] for search, index in items], items[0][0].options)
        except Exception as error:
            for future in {search.future for search, _ in items}:
                future.set_exception(error)
            return
        seconds = time.perf_counter() - start_time
        self.record_round(len(items))
        if len(items) >= _MIN_ROUND_SENTENCES:
            size = int(len(items) * _ROUND_SECONDS / seconds)
            self.round_size = min(max(size, _MIN_ROUND_SENTENCES), _MAX_ROUND_SENTENCES)
        with self.condition:
            expected_count = len(self.searches)
            for (search, index), hypotheses in zip(items, results, strict=True):
                search.results[index] = hypotheses
                if len(search.results) == len(search.sources):
                    search.future.set_result(None)
                    expected_count += 1
            self.condition.wait_for(lambda: self._is_round_full(expected_count), _MAX_LINGER_FRACTION * seconds)

    def _is_round_full(self, expected_search_count: int) -> bool:
        sentence_count = sum(len(search.waiting_indices) for search in self.searches)
        return len(self.searches) >= expected_search_count or sentence_count >= self.round_size

    def _run_rounds(self) -> None:
        while True:
            self._run_round()

    def compute_cross_attention(self, pairs: list[TokenPair]) -> list[np.ndarray]:
        weights = []
        for start in range(0, len(pairs), _ALIGNMENT_CHUNK_PAIRS):
            if cancel_event.get(Event()).is_set():
                raise CancelledError
            weights += self.backend.compute_cross_attention(pairs[start : start + _ALIGNMENT_CHUNK_PAIRS])
        return weights

    def score_pairs(self, pairs: list[TokenPair]) -> list[float]:
        return self.backend.score_pairs(pairs)

    def compute_attention(self, pairs: list[TokenPair]) -> list[AttentionWeights]:
        return self.backend.compute_attention(pairs)
