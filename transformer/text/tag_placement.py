"""Places the tags of a sentence in its translation, by word alignment.

The tags form a tree. From the root down, dynamic programming gives the children of each element disjoint ranges of
their parent's target words. So the result is always properly nested, and no element that had text is left empty.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from transformer.text.inline_markup import Tag
from transformer.text.word_alignment import WordAlignment

_MIN_ALIGNED_WEIGHT = 0.45  # a target word improves an element's range if this much of its weight is inside the element
_PUNCTUATION_PENALTY = 0.4  # for including a punctuation mark that the source element lacks
_COMPOUND_PENALTY = 0.6  # for a tag at the hyphen of a compound


@dataclass
class _Node:
    """An element, or an unpaired tag, which is then `opening`. An element lacks a tag that is outside the sentence."""

    opening: Tag | None
    closing: Tag | None = None
    children: list["_Node"] = field(default_factory=list)
    min_length: int = 0  # in target words
    target_range: tuple[int, int] = (0, 0)

    @property
    def is_unpaired(self) -> bool:
        return self.opening is not None and self.opening.pair is None

    def get_source_range(self, source_length: int) -> tuple[int, int]:
        start = self.opening.offset if self.opening else 0
        return start, start if self.is_unpaired else self.closing.offset if self.closing else source_length


def _build_tree(tags: list[Tag]) -> list[_Node]:
    """Returns all nodes, each before its children. The first is the root."""
    stack = [_Node(None)]
    for tag in tags:
        if tag.pair is None or not tag.is_closing:
            stack[-1].children.append(node := _Node(tag))
            stack += [] if node.is_unpaired else [node]
        elif len(stack) > 1:
            stack.pop().closing = tag
        else:
            stack[0].children = [_Node(None, tag, stack[0].children)]
    nodes = stack[:1]
    for node in nodes:
        nodes += node.children
    for node in reversed(nodes):
        node.min_length = max(not node.is_unpaired, sum(child.min_length for child in node.children))
    return nodes


def _compute_gains(alignment: WordAlignment, start: int, end: int) -> np.ndarray:
    """The gain from including each target word in the element around source[start:end]: (target words,)."""
    gains = alignment.weights[:, alignment.select_source_words(start, end)].sum(axis=1) - _MIN_ALIGNED_WEIGHT
    text, (word_starts, word_ends) = alignment.source[start:end].strip(), alignment.target_words.T
    characters = (alignment.target[offset] for offset in word_starts.tolist())
    gains -= _PUNCTUATION_PENALTY * np.array([x in '.,;:!?"„“”()' and x not in text for x in characters])
    # If the model copied the element's text, the element encloses exactly the copy that is aligned best.
    copies = [
        slice(first, int(np.searchsorted(word_ends, offset + len(text))) + 1)
        for first, offset in enumerate(word_starts.tolist())
        if alignment.target.startswith(text, offset) and offset + len(text) in word_ends
    ]
    if copies:
        best_copy = max(copies, key=lambda copy: gains[copy].sum())
        if gains[best_copy].mean() >= gains.max() - _MIN_ALIGNED_WEIGHT or len(text) > 3:  # "in" may be a coincidence
            gains = np.minimum(gains, 0) - 1
            gains[best_copy] = 2
    return gains


def _score_node(node: _Node, parent: _Node, alignment: WordAlignment) -> tuple[np.ndarray, np.ndarray]:
    """The score of starting and of ending at each word boundary in the parent's target range."""
    (first, last), source_length = parent.target_range, len(alignment.source)
    (start, end), (parent_start, parent_end) = (x.get_source_range(source_length) for x in (node, parent))
    if node.opening and node.is_unpaired:
        end_scores = alignment.score_boundaries(start, not node.opening.has_space_before)[first : last + 1]
        start_scores = np.zeros_like(end_scores)
        is_first, is_last = start <= parent_start, parent_start < start >= parent_end
    else:
        end_scores = np.append(0, _compute_gains(alignment, start, end)[first:last].cumsum())
        penalties = _COMPOUND_PENALTY * alignment.is_at_hyphen[first : last + 1]
        start_scores, end_scores = -end_scores - penalties, end_scores - penalties
        is_first, is_last = node.opening is None, node.closing is None
    penalty = 10 * (last - first + 1) * np.arange(last - first + 1)  # exceeds any gain
    return start_scores - is_first * penalty, end_scores - is_last * penalty[::-1]


def _place_children(parent: _Node, alignment: WordAlignment) -> None:
    """Sets their target ranges. Elements may change order, unless an unpaired tag, such as `{% if %}`, forbids it."""
    scored = [(node, *_score_node(node, parent, alignment)) for node in parent.children]
    if len(scored) > 1 and not any(node.is_unpaired for node in parent.children):
        keys = {
            id(node): (node.opening is not None, node.closing is None, (np.maximum.accumulate(x)[:-1] + y[1:]).argmax())
            for node, x, y in scored
        }
        scored.sort(key=lambda item: keys[id(item[0])])

    # best[i] is the best total score of the previous nodes, if they end at or before boundary i.
    best, tables = np.zeros(len(scored[0][1])), []
    for node, start_scores, end_scores in scored:
        start_totals, end_totals = best + start_scores, np.full(len(best), -np.inf)
        best_starts = start_totals if node.is_unpaired else np.maximum.accumulate(start_totals)
        end_totals[node.min_length :] = best_starts[: len(best) - node.min_length] + end_scores[node.min_length :]
        best = np.maximum.accumulate(end_totals)
        tables.append((node, start_totals, end_totals))
    start, first = len(best) - 1, parent.target_range[0]
    for node, start_totals, end_totals in reversed(tables):
        end = int(end_totals[: start + 1].argmax())
        start = end if node.is_unpaired else int(start_totals[: end - node.min_length + 1].argmax())
        node.target_range = first + start, first + end
    parent.children = [node for node, _, _ in scored]


def _group_by_boundary(root: _Node) -> dict[int, list[Tag]]:
    """The tags at each target word boundary, in document order."""
    tags_by_boundary = defaultdict(list)
    stack = [(root, False)]
    while stack:
        node, is_end = stack.pop()
        if tag := node.closing if is_end else node.opening:
            tags_by_boundary[node.target_range[is_end]].append(tag)
        if not is_end:
            stack += [(node, True), *((child, False) for child in reversed(node.children))]
    return tags_by_boundary


def _join_tags(tags: list[Tag], space: str, is_inner: bool) -> Iterator[str | range]:
    """The tags at one word boundary, with `space`, the translation's whitespace there, outside the elements."""
    if tags[0].joined_count == len(tags) and all(tag.offset == tags[0].offset for tag in tags):
        space = ""
    left_count = max(
        (index + 1 for index, tag in enumerate(tags) if tag.pair is not None and tag.is_closing), default=0
    )
    while left_count < len(tags) and tags[left_count].pair is None and not tags[left_count].has_space_before:
        left_count += 1
    yield from (tag.line_range for tag in tags[:left_count])
    yield space or " " * (is_inner and any(tag.pair is None for tag in tags[left_count : left_count + 1]))
    for tag in tags[left_count:]:
        yield tag.line_range
        yield " " * (tag.pair is None and tag.has_space_after and bool(space))


def place_tags(tags: list[Tag], alignment: WordAlignment) -> list[str | range] | None:
    """The translation as text and line ranges. None if it has fewer characters than there are elements to fill."""
    nodes = _build_tree(tags)
    if nodes[0].min_length > len(alignment.target_words):
        alignment = alignment.split_target_words()
    words, text = alignment.target_words.tolist(), alignment.target
    if nodes[0].min_length > len(words):
        return None
    nodes[0].target_range = 0, len(words)
    for node in nodes:
        if node.children:
            _place_children(node, alignment)
    parts: list[str | range] = []
    cursor = 0
    for boundary, boundary_tags in sorted(_group_by_boundary(nodes[0]).items()):
        gap_start = words[boundary - 1][1] if boundary else 0
        gap_end = words[boundary][0] if boundary < len(words) else len(text)
        parts += [text[cursor:gap_start], *_join_tags(boundary_tags, text[gap_start:gap_end], boundary > 0)]
        cursor = gap_end
    return [*parts, text[cursor:]]
