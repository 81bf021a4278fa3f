import pytest

from tests.text.span_examples import SPANS
from transformer.text.spans import find_spans


@pytest.mark.parametrize("span_text", SPANS)
def test_find_spans_matches_entire_span_without_surrounding_punctuation(span_text):
    text = f"(See {span_text}), or {span_text}."
    assert [text[span.start : span.end] for span in find_spans(text)] == [span_text, span_text]


@pytest.mark.parametrize(
    "text",
    [
        "50% of 5%ige",
        "1 < 2 and 3 > 2",
        "It costs $5.",
        "e.g. a.m. U.S.",
        "km/h and/or",
        "{A cat sleeps.}",
        "a man &apos;s &quot; hat &quot;",
    ],
)
def test_find_spans_ignores_plain_text(text):
    assert find_spans(text) == []


@pytest.mark.parametrize("brackets", ["()", "<>"])
@pytest.mark.parametrize(
    "content",
    [
        "https://a.org/p,https://b.org/q",
        "https://example.com/{{ id }}",
        "example.com/{count, number}.html",
        "&lt;https://example.com&gt;",
        "%FILE%",
        "%DIRECTORY%/%FILE%.txt",
    ],
)
def test_find_spans_includes_enclosing_brackets(content, brackets):
    span_text = brackets[0] + content + brackets[1]
    text = f"See {span_text} now."
    assert [text[span.start : span.end] for span in find_spans(text)] == [span_text]


def test_find_spans_excludes_opening_bracket_if_text_follows_urls():
    urls = "https://www.a0.com/p,https://www.a1.com/p"
    text = f"See ({urls} and others)."
    assert [text[span.start : span.end] for span in find_spans(text)] == [urls]
