"""Replaces ranges of a sentence with placeholders for the model, and restores them in its translation."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle

from transformer.text.constraints import Constraint, ConstraintKind
from transformer.text.scripts import is_word_character

PLACEHOLDER_LETTERS = "XYZQKWVJ"  # models copy single uppercase letters most reliably
_PLACEHOLDER = re.compile(rf"(?<![A-Za-zÀ-ɏ0-9])[{PLACEHOLDER_LETTERS}](?![A-Za-zÀ-ɏ0-9])")
_SPACED_PLACEHOLDER = re.compile(rf"( ?)({_PLACEHOLDER.pattern})")  # a duplicate is removed with the space before it


@dataclass(frozen=True)
class MaskedSentence:
    text: str  # the model's input
    placeholders: dict[str, list[Constraint]]  # by letter; with too few letters, each represents several, in order
    unmasked: list[Constraint]  # the translation must satisfy these itself

    @property
    def has_words(self) -> bool:
        """Whether anything is left for the model to translate."""
        return any(map(str.isalpha, _PLACEHOLDER.sub("", self.text) if self.placeholders else self.text))

    def restore_placeholders(self, translation: str) -> tuple[str, list[Constraint], int]:
        """Returns the restored text, the constraints whose placeholder is missing, and the number of duplicates."""
        remaining = {letter: iter(constraints) for letter, constraints in self.placeholders.items()}
        duplicate_count = 0

        def restore_placeholder(match: re.Match[str]) -> str:
            nonlocal duplicate_count
            space, letter = match.groups()
            if letter not in remaining:
                return match[0]
            constraint = next(remaining[letter], None)
            duplicate_count += constraint is None
            return space + constraint.target if constraint else ""

        text = _SPACED_PLACEHOLDER.sub(restore_placeholder, translation)
        missing = [constraint for constraints in remaining.values() for constraint in constraints]
        return text, missing, duplicate_count


def _merge_adjacent(sentence: str, constraints: list[Constraint]) -> list[Constraint]:
    """One placeholder suffices for adjacent characters, and for the words of a name or of a foreign phrase."""
    merged: list[Constraint] = []
    for constraint in constraints:
        if merged:
            previous = merged[-1]
            gap = sentence[previous.end : constraint.start]
            is_phrase = gap in " -" and (previous.target[-1] + constraint.target[0]).isalpha()
            if not gap or (is_phrase and ConstraintKind.TERM not in (previous.kind, constraint.kind)):
                merged[-1] = previous._replace(end=constraint.end, target=previous.target + gap + constraint.target)
                continue
        merged.append(constraint)
    return merged


def mask_sentence(
    sentence: str, constraints: Sequence[Constraint], masked: Collection[Constraint], letter_shift: int = 0
) -> MaskedSentence:
    """Masks the constraints in `masked`. A term that is not masked is replaced by its translation, to be copied."""
    if not constraints:
        return MaskedSentence(sentence, {}, [])
    unmasked = [constraint for constraint in constraints if constraint not in masked]
    to_mask = [constraint for constraint in constraints if constraint in masked]
    inline_terms = [constraint for constraint in unmasked if constraint.kind is ConstraintKind.TERM]
    used_letters = _PLACEHOLDER.findall(" ".join([sentence, *(term.target for term in inline_terms)]))
    letters = [letter for letter in PLACEHOLDER_LETTERS if letter not in used_letters] or ["X"]
    letter_shift %= len(letters)
    next_letters = cycle(letters[letter_shift:] + letters[:letter_shift])

    placeholders: dict[str, list[Constraint]] = defaultdict(list)
    pieces, cursor = [], 0
    for constraint in sorted(_merge_adjacent(sentence, to_mask) + inline_terms, key=lambda x: x.start):
        text = constraint.target
        if constraint not in inline_terms:
            placeholders[text := next(next_letters)].append(constraint)
        before, after = sentence[max(0, constraint.start - 1) : constraint.start], sentence[constraint.end :]
        pieces += [sentence[cursor : constraint.start], " " * is_word_character(before), text]
        pieces.append(" " * is_word_character(after))
        cursor = constraint.end
    text = "".join(pieces) + sentence[cursor:]
    if "X" in used_letters and "X" in placeholders:  # every letter is in use, so a literal X represents itself
        for match in _PLACEHOLDER.finditer(sentence):
            if match[0] == "X" and not any(x.start <= match.start() < x.end for x in [*to_mask, *inline_terms]):
                placeholders["X"].append(Constraint(*match.span(), "X", ConstraintKind.PROTECTED))
        placeholders["X"].sort(key=lambda constraint: constraint.start)
    return MaskedSentence(text, placeholders, unmasked)
