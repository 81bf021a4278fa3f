"""Select the source and target among labelled columns: table headers, record fields and XML language attributes."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Self

from transformer.data.readers.content import ContentKind, abbreviate_text, classify_column, describe_columns, get_column
from transformer.errors import UserError
from transformer.text.languages import (
    find_language_indices,
    identify_language,
    is_other_variant,
    matches_language,
    normalize_language_tag,
)

logger = logging.getLogger(__name__)

MAX_COLUMNS = 1000
_GENERIC_HEADER = re.compile(r"(?:(source|src)|target|tgt|trg)(?:[ -]?(?:text|sentence|segment))?")
_ROW_ID_LABELS = ("id", "no")  # also the codes of Indonesian and Norwegian


@dataclass(frozen=True)
class ColumnSelector:
    """Identifies the source and target columns by language, or by the names or numbers in `columns`."""

    source_lang: str  # "" if unknown, as when hypotheses are scored: any language other than the target matches
    target_lang: str
    columns: tuple[str, str] | None = None

    @lru_cache(maxsize=256)  # noqa: B019 - called for every record and TMX unit
    def match_labels(self, labels: tuple[str, ...]) -> tuple[list[int], list[int]]:
        """Return the indices of the labels that match the source, and of those that match the target."""
        names = [normalize_language_tag(label) for label in labels]
        if self.columns:
            source_name, target_name = map(normalize_language_tag, self.columns)
            source_indices = [i for i, name in enumerate(names) if name == source_name]
            target_indices = [i for i, name in enumerate(names) if name == target_name]
            return source_indices, target_indices
        target_indices = find_language_indices(names, self.target_lang, self.source_lang)
        if self.source_lang:
            source_indices = find_language_indices(names, self.source_lang, self.target_lang)
        else:
            source_indices = [i for i, name in enumerate(names) if i not in target_indices and identify_language(name)]
            del source_indices[1:]
        if not (source_indices or target_indices):
            for i, name in enumerate(names):
                if match := _GENERIC_HEADER.fullmatch(name):
                    (source_indices if match[1] else target_indices).append(i)
        return source_indices, target_indices

    def mask_metadata_labels(self, labels: Sequence[str], rows: Sequence[Sequence[str]]) -> tuple[str, ...]:
        """Replace the labels of columns that hold no text with "", if both sides still match without them.

        This resolves the header `id, english, indonesian` for the language `id`. `rows` is a sample of the data.
        """
        if self.columns:
            return tuple(labels)
        text_labels = tuple(
            label if classify_column(get_column(rows, index)) == ContentKind.TEXT else ""
            for index, label in enumerate(labels)
        )
        unambiguous_labels = tuple("" if label.strip().lower() in _ROW_ID_LABELS else label for label in text_labels)
        candidates = (unambiguous_labels, text_labels)
        return next((masked for masked in candidates if all(self.match_labels(masked))), tuple(labels))

    def list_overrides(self, labels: Sequence[str], masked_labels: Sequence[str]) -> tuple[str, ...]:
        """Return `CorpusReader.overrides` for the labels that equal a language code and were masked nevertheless."""
        codes = {normalize_language_tag(language) for language in (self.source_lang, self.target_lang)}
        return tuple(
            f"ignored column {label}"
            for label, masked_label in zip(labels, masked_labels, strict=True)
            if label != masked_label and normalize_language_tag(label) in codes
        )

    def adopt_regional_variants(self, labels: Iterable[str], origin: object) -> Self:
        """Return a selector that uses en-GB for en-US, if en-GB is the only English among all `labels` of a corpus."""
        labels = tuple(dict.fromkeys(map(normalize_language_tag, labels)))
        languages = [self.source_lang, self.target_lang]
        for side, indices in enumerate(self.match_labels(labels)):
            language, other_language = languages[side], normalize_language_tag(languages[1 - side])
            variants = [label for label in labels if label != other_language and matches_language(label, language)]
            if indices or self.columns or len(variants) != 1:
                continue
            if not is_other_variant(variants[0], language, ignore_region=True):
                logger.warning(f"{origin} has no text labelled {language}, so {variants[0]} is used.")
                languages[side] = variants[0]
        return replace(self, source_lang=languages[0], target_lang=languages[1])

    def make_column_error(
        self, origin: object, labels: Iterable[str] = (), rows: Sequence[Sequence[str]] = ()
    ) -> UserError:
        """Build the error for missing or ambiguous columns. It shows the sample `rows`, or else the `labels`."""
        expected = " and ".join(repr(name) for name in self.columns or (self.source_lang, self.target_lang) if name)
        actual = describe_columns(rows) or " " + ", ".join(repr(abbreviate_text(label)) for label in islice(labels, 12))
        return UserError(
            f"{origin}: cannot identify the columns for {expected}. Found:{actual.rstrip() or ' no labels'}\n"
            "Check the source and target languages, or select the columns by name or number: "
            "{path: FILE, columns: [SOURCE, TARGET]}."
        )
