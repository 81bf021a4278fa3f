"""Finds the parts of a sentence that its translation must contain, and checks that it does."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from transformer.text import numbers
from transformer.text.glossary import Glossary, count_term
from transformer.text.names import CAPITALIZED_WORD, NameDetector
from transformer.text.scripts import WORD_OR_SYMBOL
from transformer.text.spans import MARKER_PATTERN
from transformer.text.tokenizer import Tokenizer

_CURRENCY = f"[{''.join(numbers.CURRENCY_CODES)}]"
# Identifiers (A320, iPhone), versions, dates and codes; then numbers, with any currency or English ordinal suffix.
_IDENTIFIER_OR_NUMBER = re.compile(
    r"(?P<identifier>(?<![A-Za-z0-9])(?:[A-Z][A-Za-z]*+\d[A-Za-z0-9]*+(?:\.\d++)*+|[A-Z]?[a-z]++[A-Z][A-Za-z0-9]*+"
    r"|v?(?![1-9]\d{0,2}(?:\.\d{3})++(?![.-]?\d))\d++(?:[.-]\d++){2,}+)(?![A-Za-zÀ-ɏ]))"
    rf"|(?P<before>{_CURRENCY})?(?P<number>{numbers.NUMBER})(?:(?P<after> ?{_CURRENCY})(?! ?\d)|(?:st|nd|rd|th)\b)?"
)
_IDENTIFIER_PREFILTER = re.compile(r"\d|[a-z][A-Z]")
_DIGIT = re.compile(r"\d")
_OPENING_PUNCTUATION = " \"'“„‘«([-"
# A model that has never seen one of these loses nothing but style without it.
_SENTENCE_PUNCTUATION = frozenset(" .,;:!?'\"()-‘’‚“”„«»–—…¿¡。、，：；！？「」『』（）・\u200b\u200c\u200d")


class ConstraintKind(Enum):
    PROTECTED = "protected span"  # the marker of a span, or characters that the model cannot represent
    TERM = "term"
    IDENTIFIER = "code or name"
    NUMBER = "number"
    NAME = "name"


class Constraint(NamedTuple):
    start: int
    end: int
    target: str  # the text that the translation gets if the source range is masked
    kind: ConstraintKind


class ConstraintFinder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        source_lang: str,
        target_lang: str,
        glossary: Glossary | None,
        names: NameDetector | None,
        checks: bool,
    ) -> None:
        """Without `checks`, only protected spans and glossary terms are constraints."""
        self.tokenizer, self.glossary, self.checks = tokenizer, glossary, checks
        self.source_lang, self.target_lang = source_lang, target_lang
        self._known_characters = set(_SENTENCE_PUNCTUATION)
        self._is_name = names and lru_cache(maxsize=2**16)(names.is_name)

    def _find_unknown_characters(self, text: str) -> set[str]:
        characters = set(text) - self._known_characters
        unknown = {character for character in characters if self.tokenizer.has_unknown_characters(character)}
        self._known_characters |= characters - unknown
        return unknown

    def _find_terms(self, sentence: str, is_all_caps: bool) -> Iterator[Constraint]:
        for start, end, target, is_untranslated in (
            self.glossary.find_terms(sentence, is_all_caps) if self.glossary else ()
        ):
            if is_untranslated:
                target = sentence[start:end]
            elif target.islower() and sentence[start].isupper() and not sentence[:start].strip(_OPENING_PUNCTUATION):
                target = target[0].upper() + target[1:]
            kind = ConstraintKind.IDENTIFIER if is_untranslated else ConstraintKind.TERM
            is_unknown = self._find_unknown_characters(target)
            yield Constraint(start, end, target, ConstraintKind.PROTECTED if is_unknown else kind)

    def _find_candidates(self, sentence: str, is_all_caps: bool) -> Iterator[Constraint]:
        """In order of precedence."""
        yield from self._find_terms(sentence, is_all_caps)
        if not self.checks:
            yield from (
                Constraint(*x.span(), x[0], ConstraintKind.PROTECTED) for x in re.finditer(MARKER_PATTERN, sentence)
            )
            return
        unknown = self._find_unknown_characters(sentence)
        for match in _IDENTIFIER_OR_NUMBER.finditer(sentence) if _IDENTIFIER_PREFILTER.search(sentence) else ():
            target, kind = match[0], ConstraintKind.IDENTIFIER
            if not match["identifier"]:
                number = numbers.localize_number(match["number"], self.source_lang, self.target_lang)
                target, kind = (match["before"] or "") + number + (match["after"] or ""), ConstraintKind.NUMBER
            yield Constraint(*match.span(), target, kind if unknown.isdisjoint(target) else ConstraintKind.PROTECTED)
        if unknown:
            yield from _find_unknown_words(sentence, unknown)
        if self._is_name and not is_all_caps:
            for match in CAPITALIZED_WORD.finditer(
                sentence, len(sentence) - len(sentence.lstrip(_OPENING_PUNCTUATION)) + 1
            ):
                if self._is_name(match[0]):
                    yield Constraint(*match.span(), match[0], ConstraintKind.NAME)
        if unknown:  # those in a word that overlaps another constraint
            for offset in (offset for offset, character in enumerate(sentence) if character in unknown):
                yield Constraint(offset, offset + 1, sentence[offset], ConstraintKind.PROTECTED)

    def find_constraints(self, sentence: str, is_all_caps: bool) -> list[Constraint]:
        """Sorted, and not overlapping. With `is_all_caps`, `sentence` was truecased, so its case is unreliable."""
        constraints, is_taken = [], bytearray(len(sentence))
        for constraint in self._find_candidates(sentence, is_all_caps):
            if is_taken.find(1, constraint.start, constraint.end) < 0:
                is_taken[constraint.start : constraint.end] = b"\1" * (constraint.end - constraint.start)
                constraints.append(constraint)
        return sorted(constraints, key=lambda constraint: constraint.start)

    def find_violations(
        self, constraints: Sequence[Constraint], source: str, translation: str
    ) -> tuple[list[Constraint], int]:
        """Returns the constraints that `translation` violates, and how many of its numbers are not in `source`."""
        violations: list[Constraint] = []
        required_counts: dict[str, int] = defaultdict(int)
        has_numbers = self.checks and _DIGIT.search(source)
        unmatched = list(numbers.find_number_values(translation, source)) if has_numbers else []
        for constraint in constraints:
            if constraint.kind is ConstraintKind.NUMBER:
                is_satisfied = self._match_number(constraint, source, translation, unmatched)
            else:
                required_counts[constraint.target] += 1
                if (
                    constraint.kind is ConstraintKind.NAME
                    and translation.count(constraint.target) >= required_counts[constraint.target]
                ):
                    continue  # inflected, or in a compound
                language = None if constraint.kind is ConstraintKind.IDENTIFIER else self.target_lang
                is_satisfied = (
                    count_term(constraint.target, translation, language) >= required_counts[constraint.target]
                )
            if not is_satisfied:
                violations.append(constraint)
        source_values = set[str]().union(*numbers.find_number_values(source, translation)) if unmatched else set()
        return violations, sum(source_values.isdisjoint(values) for values in unmatched)

    def _match_number(self, constraint: Constraint, source: str, translation: str, unmatched: list[set[str]]) -> bool:
        """Removes the matching number from `unmatched`."""
        values = next(numbers.find_number_values(source[constraint.start :], source + translation))
        match = next((other for other in unmatched if not values.isdisjoint(other)), None)
        if match is None:
            return False
        unmatched.remove(match)
        symbols = re.findall(_CURRENCY, constraint.target)
        return all(numbers.compile_currency_pattern(x, self.target_lang).search(translation) for x in symbols)


def localize_copied_numbers(constraints: Sequence[Constraint], source: str, translation: str) -> str:
    """Converts the thousands separators that the model copied: a German reader takes "1,500" for one and a half."""
    for start, end, target, kind in constraints:
        if kind is ConstraintKind.NUMBER and target not in source[start:end]:
            original, localized = (re.findall(r"\d(?:.*\d)?", text)[0] for text in (source[start:end], target))
            if localized not in source:
                translation = re.sub(rf"(?<![\d.,]){re.escape(original)}(?![.,]?\d)", localized, translation)
    return translation


def _find_unknown_words(sentence: str, unknown: set[str]) -> Iterator[Constraint]:
    """Each word that has a character in `unknown`. In a script without spaces, only those characters."""
    for match in WORD_OR_SYMBOL.finditer(sentence):
        if not unknown.isdisjoint(match[0]):
            yield Constraint(*match.span(), match[0], ConstraintKind.PROTECTED)
