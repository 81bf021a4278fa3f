"""Translates plain sentences, checks each translation against its source, and repairs those that fail.

In order of preference, a failing translation is replaced by another hypothesis of the same search, by decoding again
with the violated constraints masked, or by inserting what is still missing at the aligned position.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from transformer.decoding.backend import Backend, Hypothesis, SearchOptions
from transformer.storage import TranslationModel
from transformer.text import repetition
from transformer.text.constraints import Constraint, ConstraintFinder, ConstraintKind, localize_copied_numbers
from transformer.text.glossary import Glossary
from transformer.text.languages import get_base_code
from transformer.text.names import NameDetector, correct_name
from transformer.text.normalization import normalize_text
from transformer.text.placeholders import MaskedSentence, mask_sentence
from transformer.text.scripts import UNSPACED
from transformer.text.spans import MARKER_PATTERN
from transformer.text.word_alignment import WordAlignment
from transformer.translation import results
from transformer.translation.alignment import Aligner
from transformer.translation.results import Translation

_MAX_ATTEMPTS = 3
_INVALID_CHARACTER = re.compile(rf"\ufffd|{MARKER_PATTERN}")  # byte tokens can decode to any character, or to none
_NO_SPACE_BEFORE, _NO_SPACE_AFTER = (
    re.compile(rf"$|[\s.,;:!?)\]。、{UNSPACED}]"),
    re.compile(rf"$|[(\[„。、{UNSPACED}]"),
)


@dataclass(frozen=True)
class Sentence:
    text: str  # normalized, with a marker for each protected span
    language_tag: str = ""
    is_all_caps: bool = False
    forbidden_pattern: str = ""  # matches text that the model must not generate, because it would corrupt the markup


@dataclass(frozen=True)
class _Candidate:
    text: str
    hypothesis: Hypothesis
    missing: list[Constraint]
    extra_number_count: int
    was_edited: bool  # a loop or a duplicate placeholder was removed, or a name was corrected
    has_repetition: bool

    @property
    def faults(self) -> tuple[int, ...]:
        """Most serious first."""
        return (
            len(self.missing),
            self.extra_number_count,
            self.hypothesis.hit_limit,
            self.has_repetition,
            self.was_edited,
        )


@dataclass
class _Request:
    sentence: Sentence
    constraints: list[Constraint]
    masked: set[Constraint]
    letter_shift: int = 0
    candidates: list[_Candidate] = field(default_factory=list)  # of the best attempt, best first

    def prepare_retry(self, masked: MaskedSentence, missing: list[Constraint]) -> bool:
        """Returns whether to decode again. A name is not worth it: a weak model omits one in every tenth sentence."""
        targets = {constraint.target for constraint in missing if constraint.kind is not ConstraintKind.NAME}
        if to_mask := {constraint for constraint in masked.unmasked if constraint.target in targets}:
            self.masked |= to_mask
            return True
        self.letter_shift += 1  # the model may copy another letter
        return any(constraint.kind in (ConstraintKind.PROTECTED, ConstraintKind.TERM) for constraint in missing)


def _insert_missing(alignment: WordAlignment, missing: list[Constraint]) -> str:
    text, insertions = alignment.target, []
    for constraint in sorted(missing, key=lambda constraint: constraint.start):
        scores = alignment.score_boundaries(constraint.start, attaches_left=True)
        if constraint.end < len(alignment.source) and text[-1] in ".!?。" and len(scores) > 2:
            scores = scores[:-1]  # not after the final punctuation
        boundary = int(scores.argmax()) if constraint.start else 0
        insertions.append((int(alignment.target_words[boundary - 1, 1]) if boundary else 0, constraint.target))
    for offset, item in reversed(sorted(insertions, key=lambda insertion: insertion[0])):  # noqa: C413 (for ties)
        before = "" if _NO_SPACE_AFTER.match(text[max(0, offset - 1) : offset]) else " "
        after = "" if _NO_SPACE_BEFORE.match(text, offset) else " "
        text = text[:offset] + before + item + after + text[offset:]
    return text


class SentenceTranslator:
    def __init__(self, model: TranslationModel, backend: Backend, aligner: Aligner, glossary: Glossary | None) -> None:
        self.tokenizer, self.backend, self.aligner, info = model.tokenizer, backend, aligner, model.info
        self.language_tag = info.language_tag
        names = None if model.translated_words is None else NameDetector(model.translated_words.tolist())
        self.finder = ConstraintFinder(
            model.tokenizer, info.source_lang, info.target_lang, glossary, names, info.decode.checks
        )
        self.checks_repetition = (
            info.decode.checks and get_base_code(info.target_lang) not in repetition.REDUPLICATING_LANGUAGES
        )

    def translate_sentences(
        self, sentences: list[Sentence], options: SearchOptions, count: int
    ) -> list[list[Translation]]:
        """Up to `count` translations of each sentence, best first. None if the model's output was empty."""
        requests = {sentence: self._create_request(sentence) for sentence in dict.fromkeys(sentences)}
        pending = list(requests.values())
        for _ in range(_MAX_ATTEMPTS):
            pending = self._run_attempt(pending, options, count)
        translations = dict(zip(requests, self._finish_requests(list(requests.values())), strict=True))
        return [translations[sentence] for sentence in sentences]

    def _create_request(self, sentence: Sentence) -> _Request:
        constraints = self.finder.find_constraints(sentence.text, sentence.is_all_caps)
        return _Request(sentence, constraints, {x for x in constraints if x.kind is ConstraintKind.PROTECTED})

    def _run_attempt(self, requests: list[_Request], options: SearchOptions, count: int) -> list[_Request]:
        """Returns the requests that need another attempt."""
        searched, sources = [], []
        for request in requests:
            sentence = request.sentence
            masked = mask_sentence(sentence.text, request.constraints, request.masked, request.letter_shift)
            if masked.has_words:
                searched.append((request, masked))
                text = self.tokenizer.add_language_tag(sentence.language_tag + masked.text, self.language_tag)
                sources.append(self.tokenizer.encode(text))
            else:
                text = masked.restore_placeholders(masked.text)[0]
                request.candidates = [_Candidate(text, Hypothesis([], 0.0, False), [], 0, False, False)]
        failed = []
        outputs = self.backend.search_batch(sources, options) if sources else []
        for (request, masked), hypotheses in zip(searched, outputs, strict=True):
            candidates = self._select_candidates(request.sentence, masked, hypotheses, count)
            # In a tie the later attempt is better, because the earlier one can have a corrupt copy of what is missing.
            if candidates and not (request.candidates and request.candidates[0].faults < candidates[0].faults):
                request.candidates = candidates
            if candidates and request.prepare_retry(masked, candidates[0].missing):
                failed.append(request)
        return failed

    def _select_candidates(
        self, sentence: Sentence, masked: MaskedSentence, hypotheses: list[Hypothesis], count: int
    ) -> list[_Candidate]:
        """Up to `count` distinct candidates that have the fewest faults, in the order of their scores."""
        candidates: dict[str, _Candidate] = {}
        faultless_count = 0
        for candidate in self._check_hypotheses(sentence, masked, hypotheses):
            if candidate.text not in candidates:
                candidates[candidate.text] = candidate
                faultless_count += not any(candidate.faults)
            if faultless_count == count:
                break
        min_faults = min((candidate.faults for candidate in candidates.values()), default=None)
        return [candidate for candidate in candidates.values() if candidate.faults == min_faults][:count]

    def _check_hypotheses(
        self, sentence: Sentence, masked: MaskedSentence, hypotheses: list[Hypothesis]
    ) -> Iterator[_Candidate]:
        """Skips blank hypotheses."""
        for hypothesis in hypotheses:
            text = _INVALID_CHARACTER.sub("", self.tokenizer.decode(hypothesis.tokens))
            if sentence.forbidden_pattern:
                text = re.sub(sentence.forbidden_pattern, "", text)
            text = original_text = normalize_text(text)
            has_repetition = (
                self.checks_repetition
                and repetition.has_repetition(text)
                and not repetition.has_repetition(sentence.text.lower())
            )
            if has_repetition:
                text = repetition.remove_loops(text)
                has_repetition = repetition.has_repetition(text)
            violations, extra_number_count = self.finder.find_violations(masked.unmasked, sentence.text, text)
            for name in [constraint for constraint in violations if constraint.kind is ConstraintKind.NAME]:
                if corrected_text := correct_name(name.target, sentence.text, text):
                    text = corrected_text
                    violations.remove(name)
            was_edited = text != original_text
            text = localize_copied_numbers(masked.unmasked, sentence.text, text)
            restored_text, missing, duplicate_count = masked.restore_placeholders(text)
            if restored_text:
                was_edited |= duplicate_count > 0
                yield _Candidate(
                    restored_text, hypothesis, missing + violations, extra_number_count, was_edited, has_repetition
                )

    def _finish_requests(self, requests: list[_Request]) -> Iterator[list[Translation]]:
        triples = [
            (request.sentence.language_tag, request.sentence.text, candidate.text)
            for request in requests
            for candidate in request.candidates
            if candidate.missing
        ]
        alignments = iter(self.aligner.align_sentences(triples))

        def finish_candidate(candidate: _Candidate) -> Translation:
            text = _insert_missing(next(alignments), candidate.missing) if candidate.missing else candidate.text
            warnings = [results.INSERTION_WARNING.format(constraint.kind.value) for constraint in candidate.missing]
            warnings += [results.EXTRA_NUMBER_WARNING] * bool(candidate.extra_number_count)
            warnings += [results.LENGTH_LIMIT_WARNING] * candidate.hypothesis.hit_limit
            warnings += [results.REPETITION_WARNING] * candidate.has_repetition
            hypothesis = candidate.hypothesis
            return Translation(text, hypothesis.score, hypothesis.hit_limit, tuple(dict.fromkeys(warnings)))

        return (list(map(finish_candidate, request.candidates)) for request in requests)
