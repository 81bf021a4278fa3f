"""The result of translating a sentence or a line."""

import heapq
import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

logger = logging.getLogger(__name__)

LENGTH_LIMIT_WARNING = "the model generated no end token within the length limit, so the translation is truncated"
EMPTY_OUTPUT_WARNING = "the model's output for a sentence was empty, so the sentence is copied untranslated"
TOO_SHORT_WARNING = "the model's output for a sentence was too short for its tags, so it is copied untranslated"
INSERTION_WARNING = "the model omitted a {}, which was inserted by word alignment: check its position"
EXTRA_NUMBER_WARNING = "the translation has a number that its source lacks"
REPETITION_WARNING = "the translation repeats a word that its source does not"
_MAX_LOGGED_LOCATIONS = 10
_JSON_KEYS = ("text", "score", "warnings", "alignment")


@dataclass(frozen=True)
class Translation:
    text: str
    score: float = 0.0  # log-probability divided by the length penalty; for a line, the sum over its sentences
    hit_limit: bool = False  # the length limit ended it, not the model
    warnings: tuple[str, ...] = ()  # distinct messages
    alignment: tuple[tuple[int, int], ...] = ()  # on request: indices into source.split() and text.split()

    def to_json(self) -> str:
        """The line that `translate --json` prints."""
        return json.dumps({key: getattr(self, key) for key in _JSON_KEYS}, ensure_ascii=False)


def _concatenate_translations(parts: list[Translation]) -> Translation:
    return Translation(
        text="".join(part.text for part in parts),
        score=sum(part.score for part in parts),
        hit_limit=any(part.hit_limit for part in parts),
        warnings=tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )


def combine_n_best(part_lists: list[list[Translation]], n_best_count: int) -> list[Translation]:
    """The n-best list of a line, up to `n_best_count` long, from the n-best list of each of its parts."""
    # A combination is its score difference from the best, and its rank in each part where that rank is not 0.
    combinations: list[tuple[float, dict[int, int]]] = [(0.0, {})]
    for index, n_best in enumerate(part_lists):
        if len(n_best) > 1:
            alternatives = [
                (score_difference + n_best[0].score - n_best[rank].score, ranks | {index: rank})
                for score_difference, ranks in combinations
                for rank in range(1, len(n_best))
            ]
            combinations = heapq.nsmallest(
                n_best_count, combinations + alternatives, key=lambda combination: combination[0]
            )
    lines_by_text: dict[str, Translation] = {}
    for _, ranks in combinations:
        line = _concatenate_translations([n_best[ranks.get(index, 0)] for index, n_best in enumerate(part_lists)])
        lines_by_text.setdefault(line.text, line)
    return list(lines_by_text.values())


def log_warnings(prefix: str, warnings: Iterable[tuple[str, str]]) -> None:
    """`warnings` are (location, message) pairs. Logs each message once, with its first locations."""
    locations_by_message = defaultdict(list)
    for location, message in dict.fromkeys(warnings):
        locations_by_message[message].append(location)
    for message, locations in locations_by_message.items():
        omitted_count = len(locations) - _MAX_LOGGED_LOCATIONS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        logger.warning(f"{prefix} {', '.join(locations[:_MAX_LOGGED_LOCATIONS])}{suffix}: {message}.")
