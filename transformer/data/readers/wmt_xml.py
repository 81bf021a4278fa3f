"""Read WMT's single-file test sets, in which each <doc> has a <src>, and any number of <ref> and <hyp> elements."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from transformer.data.readers.columns import ColumnSelector
from transformer.data.readers.markup import MAX_FILE_CHARACTERS
from transformer.data.readers.reader import CorpusReader, Pair
from transformer.data.readers.xml_stream import finalize_segment, read_elements
from transformer.errors import UserError

_MAX_VERSIONS = 100  # of references or systems


@dataclass(frozen=True)
class _Version:
    """The text of a document in one language."""

    tag: str  # "src", "ref" or "hyp"
    language: str
    name: str  # the translator or the system; "src" for the source
    segments: dict[str, str]  # by id


def _parse_version(element: Element, path: Path) -> _Version:
    segments: dict[str, str] = {}
    for number, segment in enumerate(element.iter("seg"), 1):
        segment_id = segment.get("id", str(number))
        if segment_id in segments:
            raise UserError(f"{path}: a <{element.tag}> element has two segments with id={segment_id!r}.")
        segments[segment_id] = finalize_segment("".join(segment.itertext()).strip(), path)
    name = element.get("translator") or element.get("system") or element.tag
    return _Version(element.tag, element.get("lang", ""), name, segments)


def _read_documents(
    path: Path, encoding: str | None, skip_counts: Counter[str]
) -> list[tuple[list[str], list[_Version]]]:
    """Return the segment ids and the versions of each document.

    Like sacreBLEU, this omits test suites and, if the file has references, the segments that have none.
    """
    documents, character_count = [], 0
    for document in read_elements(path, "doc", encoding):
        versions = [_parse_version(child, path) for child in document if child.tag in ("src", "ref", "hyp")]
        if len(versions) > _MAX_VERSIONS:
            raise UserError(f"{path}: a <doc> element has more than {_MAX_VERSIONS} <src>, <ref> and <hyp> elements.")
        character_count += sum(len(text) + 1 for version in versions for text in version.segments.values())
        if character_count > MAX_FILE_CHARACTERS:
            raise UserError(f"{path} exceeds {MAX_FILE_CHARACTERS:,} characters. Convert it to one sentence per line.")
        versions.sort(key=lambda version: (version.tag != "src", version.name))
        segment_ids = list(versions[0].segments) if versions else []
        if "testsuite" in document.attrib:
            skip_counts["in a WMT test suite"] += len(segment_ids)
        else:
            documents.append((segment_ids, versions))
    if any(version.tag == "ref" for _, versions in documents for version in versions):
        for segment_ids, versions in documents:
            references = [version.segments for version in versions if version.tag == "ref"]
            translated_ids = [key for key in segment_ids if any(reference.get(key) for reference in references)]
            if untranslated_count := len(segment_ids) - len(translated_ids):
                skip_counts["with no reference"] += untranslated_count
            segment_ids[:] = translated_ids
    return documents


def _read_side(
    documents: list[tuple[list[str], list[_Version]]], selector: ColumnSelector, side: int, tags: tuple[str, ...]
) -> list[list[str]]:
    """Return one list of segments per matching version. `selector.columns` selects versions by name."""
    rows: list[list[str]] = []
    for segment_ids, versions in documents:
        versions = [version for version in versions if version.tag in tags]
        labels = tuple(version.name if selector.columns else version.language for version in versions)
        selected = [versions[index].segments for index in selector.match_labels(labels)[side]]
        rows += ([text for segments in selected if (text := segments.get(key))] for key in segment_ids)
    # Where a translator omitted a segment, another reference is repeated, which changes neither BLEU nor chrF.
    return [
        [row[min(index, len(row) - 1)] if row else "" for row in rows]
        for index in range(max(map(len, rows), default=0))
    ]


def open_wmt_xml(
    path: Path, selector: ColumnSelector, encoding: str | None, sides: tuple[int, ...] = (0, 1)
) -> CorpusReader:
    """The pairs have the first reference as their target. `sides` are required: 0 is the source, 1 the target."""
    skip_counts: Counter[str] = Counter()
    documents = _read_documents(path, encoding, skip_counts)
    texts = [_read_side(documents, selector, side, ("src", "ref")) for side in (0, 1)]
    if not all(texts[side] for side in sides):
        labels = (f"{version.name}: {version.language}" for _, versions in documents for version in versions)
        raise selector.make_column_error(path, dict.fromkeys(labels))
    segment_count = sum(len(segment_ids) for segment_ids, _ in documents)

    def read_pairs() -> Iterator[Pair]:
        sources, targets = (versions[0] if versions else [""] * segment_count for versions in texts)
        return zip(sources, targets, strict=True)

    return CorpusReader(read_pairs, [path], skip_counts=skip_counts, read_references=lambda: texts[1])


def read_wmt_hypothesis(path: Path, language: str) -> list[str]:
    """Return the segments of the only system in `path`, as wmt-wrap writes it."""
    documents = _read_documents(path, None, Counter())
    systems = {version.name for _, versions in documents for version in versions if version.tag == "hyp"}
    if len(systems) != 1:
        raise UserError(
            f"{path} has <hyp> elements of {len(systems)} systems, but a hypothesis file must have exactly one. "
            f"Extract the {language} output of each system to its own file."
        )
    system = systems.pop()
    hypotheses = _read_side(documents, ColumnSelector("", language, (system, system)), 1, ("hyp",))
    return hypotheses[0] if hypotheses else []
