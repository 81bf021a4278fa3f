"""From lines or text units to their translations: segmentation, the memory, and the restoration of spans."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

from transformer.decoding.backend import Backend, SearchOptions
from transformer.errors import UserError
from transformer.storage import TranslationModel
from transformer.text import postprocessing
from transformer.text.glossary import Glossary
from transformer.text.inline_markup import PlainSentence, separate_markup
from transformer.text.languages import has_final_punctuation
from transformer.text.memory import TranslationMemory, locate_spans
from transformer.text.parsing import parse_line, parse_unit
from transformer.text.segmentation import Segment, Segmenter, find_partners
from transformer.text.spans import FIRST_MARKER, Span, SpanRole
from transformer.text.tag_placement import place_tags
from transformer.text.truecasing import convert_to_all_caps, is_all_caps, truecase_text
from transformer.text.units import TextUnit, UnitTranslation, merge_text
from transformer.text.word_alignment import WordAlignment
from transformer.translation import results
from transformer.translation.alignment import Aligner, Link, extract_links, index_links
from transformer.translation.repair import Sentence, SentenceTranslator
from transformer.translation.results import Translation

_NEXT_SENTENCE = re.compile(r" +[A-ZÀ-Þ]")
_MAX_ALIGNED_MEMORY_CHARACTERS = 2000

type Parts = list[str | range]  # text, and ranges of the source line to copy


@dataclass(frozen=True)
class _Line:
    text: str
    spans: tuple[Span, ...]
    document_spans: tuple[Span, ...] | None = None  # for a text unit, the spans that its translation must refer to
    language_tag: str = ""

    @cached_property
    def has_markup(self) -> bool:
        return any(span.role is not SpanRole.WORD or self.text[span.start] in "<&" for span in self.spans)


@dataclass(frozen=True)
class _Output:
    """One translation of one part of a line."""

    parts: Parts
    details: Translation = field(default=Translation(""))  # its text is not used
    links: list[Link] = field(default_factory=list)  # from offsets in the line to offsets in the joined `parts`


@dataclass
class _SegmentState:
    line: _Line
    segment: Segment
    plain: PlainSentence
    is_all_caps: bool
    translations: list[Translation]  # of `plain.text`, best first
    outputs: list[_Output]  # the list that the line's result refers to


def _join_parts(parts: Parts, line: str) -> str:
    return "".join(part if isinstance(part, str) else line[part.start : part.stop] for part in parts)


class Pipeline:
    rank_count = 1  # the processes that share each call

    def __init__(
        self, model: TranslationModel, backend: Backend, glossary: Glossary | None, memory: TranslationMemory | None
    ) -> None:
        self.tokenizer, self.memory, info = model.tokenizer, memory, model.info
        self.segmenter = Segmenter(model.tokenizer, info.source_lang, info.target_lang, info.max_source_length)
        self.aligner = Aligner(model, backend)
        self.sentence_translator = SentenceTranslator(model, backend, self.aligner, glossary)
        self.matches_final_punctuation = info.decode.checks and has_final_punctuation(info.source_lang)
        trained_tags = {self.tokenizer.find_language_tag(target_lang) for _, target_lang in info.directions}
        self.accepted_tags = trained_tags or {*self.tokenizer.language_tags}  # at the start of a line
        if glossary or memory:  # each holds one target language
            self.fix_target_language(info.language_tag)

    def fix_target_language(self, language_tag: str | None) -> None:
        """Refuses lines that start with another tag."""
        self.accepted_tags = {language_tag} if language_tag else self.accepted_tags

    def translate_lines(
        self, texts: list[str], options: SearchOptions, count: int, align: bool = False
    ) -> list[list[Translation]]:
        """From 1 to `count` translations of each line, best first. `align` requires count=1."""
        lines = []
        for text in texts:
            language_tag, text = self.segmenter.split_language_tag(text)
            if language_tag and language_tag not in self.accepted_tags:
                tag_list = " ".join(sorted(filter(None, self.accepted_tags)))
                raise UserError(f"A line starts with {language_tag}, but only {tag_list} is available here.")
            unit = TextUnit(text) if self._look_up_target(text) else parse_line(text)
            lines.append(_Line(unit.text, unit.spans, None, language_tag))
        n_best_lists = []
        for text, line, output_lists in zip(texts, lines, self._translate(lines, options, count, align), strict=True):
            part_lists = [
                [replace(output.details, text=_join_parts(output.parts, line.text)) for output in outputs]
                for outputs in output_lists
                if outputs[0].parts != [range(0)]
            ]
            n_best_lists.append(results.combine_n_best(part_lists, count))
            if align:
                skipped_word_count = len(text.split()) - len(line.text.split())  # a language tag
                links = _collect_links([outputs[0] for outputs in output_lists], line.text)
                indices = index_links(links, line.text, n_best_lists[-1][0].text)
                alignment = tuple((source + skipped_word_count, target) for source, target in indices)
                n_best_lists[-1] = [replace(n_best_lists[-1][0], alignment=alignment)]
        return n_best_lists

    def translate_units(self, units: list[TextUnit], options: SearchOptions) -> list[UnitTranslation]:
        lines = [_Line(unit.text, parse_unit(unit).spans, unit.spans) for unit in units]
        return [
            _make_unit_translation(unit, [outputs[0] for outputs in output_lists])
            for unit, output_lists in zip(units, self._translate(lines, options, 1, False), strict=True)
        ]

    def _translate(
        self, lines: list[_Line], options: SearchOptions, count: int, align: bool
    ) -> list[list[list[_Output]]]:
        """For each line, for each of its parts, up to `count` outputs."""
        states: list[_SegmentState] = []
        output_lists = [list(self._prepare_line(line, states)) for line in lines]
        pending = [state for state in states if not state.translations]
        sentences = list(map(_make_sentence, pending))
        for state, n_best in zip(
            pending, self.sentence_translator.translate_sentences(sentences, options, count), strict=True
        ):
            state.translations = [replace(x, text=self._postprocess_text(x.text, state)) for x in n_best]
        triples = [
            (state.line.language_tag, state.plain.text, translation.text)
            for state in states
            for translation in state.translations
            if align or state.plain.tags
        ]
        alignments = iter(self.aligner.align_sentences(triples))
        for state in states:
            for translation in state.translations:
                alignment = next(alignments) if align or state.plain.tags else None
                state.outputs.append(_restore_spans(state, translation, alignment, align))
            state.outputs += [] if state.outputs else [_copy_segment(state.segment, results.EMPTY_OUTPUT_WARNING)]
        return output_lists

    def _prepare_line(self, line: _Line, states: list[_SegmentState]) -> Iterator[list[_Output]]:
        """Yields the outputs of each part. For a segment that is appended to `states`, they are still to be added."""
        closing_offsets = {start for start, partner in find_partners(line.spans).items() if partner.start < start}
        parts = self._split_memory_match(line, closing_offsets) or self.segmenter.split_line(line.text, line.spans)
        for part in parts:
            if not isinstance(part, Segment):
                yield [_Output([part])]
            elif memory_parts := self._look_up_segment(line, part):
                yield [_Output(memory_parts)]
            elif memory_match := self._look_up_plain_text(line, part, closing_offsets):
                states.append(_SegmentState(line, part, memory_match[0], False, [Translation(memory_match[1])], []))
                yield states[-1].outputs
            else:
                has_all_caps = is_all_caps(part.masked_text)
                preprocess = self._truecase_text if has_all_caps else self._preprocess_text
                plain = separate_markup(line.text, part, closing_offsets, preprocess)
                states.append(_SegmentState(line, part, plain, has_all_caps, [], []))
                yield states[-1].outputs

    def _preprocess_text(self, text: str, starts_sentence: bool) -> str:
        return postprocessing.replace_unknown_punctuation(text, self.tokenizer)

    def _truecase_text(self, text: str, starts_sentence: bool) -> str:
        return truecase_text(self._preprocess_text(text, starts_sentence), starts_sentence, self.tokenizer)

    def _postprocess_text(self, text: str, state: _SegmentState) -> str:
        # A sentence that another follows without punctuation needs its period.
        if self.matches_final_punctuation and not _NEXT_SENTENCE.match(state.line.text, state.segment.end):
            text = postprocessing.match_final_punctuation(state.plain.text, text)
        return convert_to_all_caps(text) if state.is_all_caps else text

    def _look_up_target(self, source: str) -> str | None:
        return self.memory.look_up_target(source) if self.memory else None

    def _split_memory_match(self, line: _Line, closing_offsets: set[int]) -> list[str | range | Segment] | None:
        """The line as one segment, if the memory has all of it."""
        if not self.memory:
            return None
        start, end = len(line.text) - len(line.text.lstrip()), len(line.text.rstrip())
        if line.spans:
            start, end = min(start, line.spans[0].start), max(end, line.spans[-1].end)
        segment = Segment.from_range(line.text, line.spans, start, end)
        is_match = self._look_up_segment(line, segment) or self._look_up_plain_text(line, segment, closing_offsets)
        return [range(start), segment, range(end, len(line.text))] if is_match else None

    def _look_up_segment(self, line: _Line, segment: Segment) -> Parts | None:
        """A match of the segment with its markup."""
        if not (target := self._look_up_target(segment.text)):
            return None
        spans = [span for span in line.document_spans or () if segment.start <= span.start < segment.end]
        return locate_spans(target, line.text, spans)

    def _look_up_plain_text(
        self, line: _Line, segment: Segment, closing_offsets: set[int]
    ) -> tuple[PlainSentence, str] | None:
        """A match of the segment without its tags, which are then placed by alignment."""
        if not self.memory or len(segment.text) > _MAX_ALIGNED_MEMORY_CHARACTERS:
            return None
        if {span.role for span in segment.spans} - {SpanRole.WORD} != {SpanRole.MARKUP}:
            return None
        plain = separate_markup(line.text, segment, closing_offsets, lambda text, _: text)
        source = _join_parts(list(postprocessing.restore_markers(plain.text, line.text, plain.protected)), line.text)
        spans = [Span(line_range.start, line_range.stop, SpanRole.WORD) for line_range in plain.protected]
        if not (target := self._look_up_target(source)) or not (parts := locate_spans(target, line.text, spans)):
            return None
        markers = (x if isinstance(x, str) else chr(FIRST_MARKER + plain.protected.index(x)) for x in parts)
        return plain, "".join(markers)


def _make_sentence(state: _SegmentState) -> Sentence:
    line, segment, pattern = state.line, state.segment, ""
    if line.spans:
        span_texts = [segment.text[span.start : span.end] for span in segment.spans]
        has_markup = line.document_spans is None and line.has_markup
        pattern = postprocessing.make_forbidden_pattern(state.plain.text, span_texts, has_markup)
    return Sentence(state.plain.text, line.language_tag, state.is_all_caps, pattern)


def _copy_segment(segment: Segment, warning: str) -> _Output:
    return _Output([range(segment.start, segment.end)], Translation("", warnings=(warning,)))


def _restore_spans(
    state: _SegmentState, translation: Translation, alignment: WordAlignment | None, needs_links: bool
) -> _Output:
    line, plain, segment = state.line.text, state.plain, state.segment
    parts: Parts | None = place_tags(plain.tags, alignment) if alignment and plain.tags else [translation.text]
    if parts is None:
        return _copy_segment(segment, results.TOO_SHORT_WARNING)
    if plain.protected:
        parts = [
            piece
            for part in parts
            for piece in (
                postprocessing.restore_markers(part, line, plain.protected) if isinstance(part, str) else [part]
            )
        ]
    links = extract_links(alignment, segment.text, _join_parts(parts, line)) if alignment and needs_links else []
    return _Output(parts, translation, [(segment.start + source, target) for source, target in links])


def _collect_links(outputs: list[_Output], line: str) -> list[Link]:
    """Text that is copied is linked to itself."""
    links, target_offset = [], 0
    for output in outputs:
        links += [(source, target_offset + target) for source, target in output.links]
        for part in output.parts:
            if isinstance(part, range):
                starts = (match.start() for match in re.finditer(r"\S+", line[part.start : part.stop]))
                links += [(part.start + start, target_offset + start) for start in starts if len(output.parts) == 1]
            target_offset += len(part)
    return links


def _make_unit_translation(unit: TextUnit, outputs: list[_Output]) -> UnitTranslation:
    pieces: list[str | int] = []
    for part in (part for output in outputs for part in output.parts):
        if isinstance(part, str):
            pieces.append(part)
            continue
        cursor = part.start
        for index in range(*(bisect_left(unit.spans, x, key=attrgetter("start")) for x in (part.start, part.stop))):
            pieces += [unit.text[cursor : unit.spans[index].start], index]
            cursor = unit.spans[index].end
        pieces.append(unit.text[cursor : part.stop])
    warnings = dict.fromkeys(warning for output in outputs for warning in output.details.warnings)
    return UnitTranslation(tuple(merge_text(pieces)), tuple(warnings))
