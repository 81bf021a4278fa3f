import itertools
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers import get_demo_tokenizer
from tests.text.span_examples import FRAGMENTS, SPANS
from transformer.text.segmentation import Segment, Segmenter
from transformer.text.sentence_starts import learn_sentence_starts
from transformer.text.spans import find_spans


def get_segment_texts(line, language):
    parts = Segmenter(get_demo_tokenizer(), language, "de", max_tokens=100_000).split_line(line, find_spans(line))
    return [part.text for part in parts if isinstance(part, Segment)]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, *SPANS]) | st.text(max_size=3), max_size=30).map("".join),
    st.sampled_from(["en", "de", "ja", "ru"]),
    st.sampled_from([1, 8, 100]),
)
@example("「猫です。」 <b>犬</b>です。\u3000" * 1000, "ja", 100)
@example("a dog sees {user}, " * 1000, "en", 100)
def test_parts_cover_line_in_order_and_lose_only_spaces_between_segments(line, language, max_tokens):
    segmenter = Segmenter(get_demo_tokenizer(), language, "de", max_tokens)
    segmenter.sentence_separator = separator = "<separator>"  # distinguishes a replaced gap from copied text
    parts = segmenter.split_line(line, find_spans(line))
    spans = {(span.start, span.end, span.role) for span in find_spans(line)}
    protected_offsets = {offset for start, end, _ in spans for offset in range(start + 1, end)}
    cursor = 0
    for index, part in enumerate(parts):
        assert isinstance(part, Segment) == (index % 2 == 1)
        if part is separator and 0 < index < len(parts) - 1:
            cursor = re.compile("[ \u3000]*").match(line, cursor).end()
            continue
        text = part.text if isinstance(part, Segment) else line[part.start : part.stop]
        end = cursor + len(text)
        assert line[cursor:end] == text
        assert not {cursor, end} & protected_offsets
        if isinstance(part, Segment):
            assert text
            segment_spans = {(cursor + span.start, cursor + span.end, span.role) for span in part.spans}
            assert segment_spans == {span for span in spans if cursor <= span[0] < end}
        cursor = end
    assert cursor == len(line)


@pytest.mark.parametrize(
    ("language", "separator", "template"),
    [
        ("en", " ", "Dr. Li sees Mr. Wu and {} dogs."),
        ("de", " ", "Sie sagt ‹Ja. Nein. Ja. Nein.› zu {} Hunden."),
        ("ja", "", "猫が{}匹います。"),
        ("ja", "", "彼は《猫だ。犬だ。鳥だ》を{}回読んだ。"),
    ],
)
def test_sentences_of_long_line_are_independent_of_splitter_windows(language, separator, template):
    sentences = [template.format(index) for index in range(4000)]
    assert get_segment_texts(separator.join(sentences), language) == sentences


@pytest.mark.parametrize("padding_length", range(4))
def test_splitter_window_that_starts_inside_abbreviation_adds_no_boundary(padding_length):
    sentences = ["A" + "a" * padding_length + " sees" + " Dr." * 6000 + " Li.", "A dog runs."]
    assert get_segment_texts(" ".join(sentences), "en") == sentences


def test_sentence_start_limit_counts_only_bigrams():
    words = ["".join(letters) for letters in itertools.product("abcdefghijklm", repeat=3)]
    bigrams = [f"A{word} {verb}" for word in words[:1100] for verb in ("is", "was")]
    sentences = [f"{bigram} here." for bigram in bigrams] * 3 + [f"{bigram} here." for bigram in bigrams[-2000:]]
    assert learn_sentence_starts(sentences) == bigrams[-2000:]
