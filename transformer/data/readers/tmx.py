"""Read TMX translation memories."""

import html
import logging
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element

from transformer.data.readers.columns import MAX_COLUMNS, ColumnSelector
from transformer.data.readers.reader import CorpusReader, Pair
from transformer.data.readers.xml_stream import finalize_segment, read_elements
from transformer.errors import UserError

logger = logging.getLogger(__name__)

_NATIVE_CODE_TAGS = {"bpt", "ept", "it", "ph", "ut"}  # inline elements that contain the original file's codes
_BREAK_TYPES = {"lb", "pb", "cb", "br", "tab", "x-lb", "x-br", "x-tab"}
_BREAK_CODE = re.compile(r"\s+|\s*(?:</?(?:br|hr|p|li|tab)\b|\{?\\(?:line|par|tab|[nrt])\b).*", re.I | re.DOTALL)
_FORMATTING_CODE = re.compile(r"\s*(?:<|\{?\\|\{?\}\s*$)")  # markup or RTF, as opposed to a placeholder such as {0}
_MISSING = Element("seg")  # the empty segment of a language that a unit lacks
_EMPTY_CODE = "\0"  # marks the position of an empty <ph>; the XML parser never yields this character
# Scripts from U+0E00 (Thai) to U+17FF (Khmer), and from U+2E80 (CJK), do not separate words with spaces.
_WORD_CHARACTER = r"[^\W\u0e00-\u17ff\u2e80-\uffff]"
_EMPTY_CODE_BETWEEN_WORDS = re.compile(rf"(?:(?<={_WORD_CHARACTER})|(?<=[.,;:!?]))\0++(?={_WORD_CHARACTER})")


def open_tmx(
    path: Path, selector: ColumnSelector, encoding: str | None, sides: tuple[int, ...] = (0, 1)
) -> CorpusReader:
    """The reader yields one pair per translation unit (<tu>). `sides` are required: 0 is the source, 1 the target."""
    selector = _check_languages(path, selector, encoding, sides)

    warn_once = cache(logger.warning)  # the pairs are read several times

    def read_pairs() -> Iterator[Pair]:
        incomplete_count = 0
        for variants, labels in _read_units(path, encoding):
            segments = [
                variants[indices[0]].find("seg") if indices else _MISSING for indices in selector.match_labels(labels)
            ]
            incomplete_count += None in segments
            source, target = ("" if segment is None else _extract_segment(segment, path) for segment in segments)
            yield source, target
        if incomplete_count:
            warn_once(f"{path}: translation units with a <tuv> that has no <seg> element: {incomplete_count:,}.")

    return CorpusReader(read_pairs, [path])


def _read_units(path: Path, encoding: str | None) -> Iterator[tuple[list[Element], tuple[str, ...]]]:
    """Yield the <tuv> elements of each unit, and their languages."""
    for unit in read_elements(path, "tu", encoding):
        variants = unit.findall("tuv")
        yield variants, tuple([variant.get("xml:lang") or variant.get("lang") or "" for variant in variants])


def _check_languages(
    path: Path, selector: ColumnSelector, encoding: str | None, sides: tuple[int, ...]
) -> ColumnSelector:
    """Read up to the first unit that has a segment for all `sides`. Return the selector that matches it."""
    label_sets: dict[tuple[str, ...], None] = {}  # an ordered set
    lacks_segments = False
    for variants, labels in _read_units(path, encoding):
        matches = selector.match_labels(labels)
        if all(matches[side] for side in sides):
            if all(variants[matches[side][0]].find("seg") is not None for side in sides):
                return selector
            lacks_segments = True
        if len(label_sets) < MAX_COLUMNS:
            label_sets[labels] = None
    if lacks_segments:
        raise UserError(f"{path} has <tuv> elements with no <seg> element. Enclose the text of each <tuv> in <seg>.")
    all_labels = dict.fromkeys(label for labels in label_sets for label in labels)
    if not all_labels:
        raise UserError(f"{path} has no translation units: expected <tu> elements that contain <tuv> and <seg>.")
    selector = selector.adopt_regional_variants(all_labels, path)
    if not any(all(selector.match_labels(labels)[side] for side in sides) for labels in label_sets):
        raise selector.make_column_error(path, all_labels)
    return selector


def _extract_segment(segment: Element, path: Path) -> str:
    text = _extract_text(segment) if len(segment) else segment.text or ""
    if _EMPTY_CODE in text:
        text = _EMPTY_CODE_BETWEEN_WORDS.sub(" ", text).replace(_EMPTY_CODE, "")
    return finalize_segment(text, path)


def _extract_text(element: Element) -> str:
    if element.tag not in _NATIVE_CODE_TAGS:
        return (element.text or "") + "".join(_extract_text(child) + (child.tail or "") for child in element)
    if element.tag not in ("ph", "ut"):
        return ""
    code = element.text or ""
    if element.get("type", "").lower() in _BREAK_TYPES or _BREAK_CODE.fullmatch(code):
        return " "
    if element.tag == "ut" or len(element) or _FORMATTING_CODE.match(code):
        return ""
    return html.unescape(code) if re.fullmatch(r"&#?\w{1,20};", code) else code or _EMPTY_CODE
