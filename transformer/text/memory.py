"""A translation memory: exact matches of lines and of sentences."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from transformer.text.normalization import normalize_text
from transformer.text.spans import Span


class TranslationMemory:
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Pairs with an empty side are ignored. The last pair for a source is used, as the most recent one."""
        self._targets = {key: target for source, target in pairs if (key := normalize_text(source)) and target.strip()}

    def __len__(self) -> int:
        return len(self._targets)

    def look_up_target(self, source: str) -> str | None:
        """Ignores differences in whitespace and in Unicode normalization. The result is one line."""
        target = self._targets.get(normalize_text(source))
        return target and " ".join(part.strip() for part in target.strip().replace("\r", "\n").split("\n") if part)


def locate_spans(target: str, line: str, spans: Sequence[Span]) -> list[str | range] | None:
    """Splits `target` into text and the ranges of `spans` in `line`.

    None unless it has the text of each span as often as `spans` does, and their pairs are properly nested.
    """
    if not spans:
        return [target]
    spans_by_text: dict[str, deque[Span]] = defaultdict(deque)
    for span in spans:
        spans_by_text[line[span.start : span.end]].append(span)
    pattern = "|".join(map(re.escape, sorted(spans_by_text, key=len, reverse=True)))
    parts: list[str | range] = []
    found_spans = []
    for index, text in enumerate(re.split(f"({pattern})", target)):
        if index % 2 == 0:
            parts.append(text)
        elif spans_by_text[text]:
            found_spans.append(span := spans_by_text[text].popleft())
            parts.append(range(span.start, span.end))
        else:
            return None
    is_valid = len(found_spans) == len(spans) and _cancel_pairs(found_spans) == _cancel_pairs(spans)
    return parts if is_valid else None


def _cancel_pairs(spans: Sequence[Span]) -> list[Span]:
    """The paired spans that remain after properly nested pairs are removed."""
    stack: list[Span] = []
    for span in spans:
        if stack and stack[-1].pair == span.pair and stack[-1].start < span.start:
            stack.pop()
        elif span.pair is not None:
            stack.append(span)
    return stack
