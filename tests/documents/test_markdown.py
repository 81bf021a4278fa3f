from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from tests.documents.mock_translators import (
    HostileTranslator,
    MockTranslator,
    extract_texts,
    hostile_texts,
    translate_string,
    words,
)

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(front_matter_plugin).use(footnote_plugin)
HTML_EMPHASIS = {"em": "em", "strong": "strong", "del": "s"}

inline_templates = [
    *("{}", "{},", "*{}*", "_{}_", "**{} _x_**", "~~{}~~", "`{}`", "\\*{}\\*", "{} &amp; &lt;", "<kbd>K</kbd> {}"),
    *("[{}](https://a.org/x_y 'Title')", "[{}][ref]", "![{}](a.png)", "<u>{}</u>", "<https://a.org> {}", "[ref] {}"),
]
lines = st.lists(st.builds(str.format, st.sampled_from(inline_templates), words), min_size=1, max_size=4).map(" ".join)
block_templates = [
    *("{}\n{}", "{}  \n{}", "## {} ##\n\n{}\n---", "> {}\n> {}", "> - {}\\\n>   {}", "1. {}\n2. {}"),
    *("| {} | b |\n|---|:-:|\n| {} | `a\\|b` |", "```py\n{}\n{}\n```", "<!-- c -->\n\n    {}\n    {}"),
]
blocks = st.builds(str.format, st.sampled_from(block_templates), lines, lines)
documents = st.lists(blocks, min_size=1, max_size=3).map(
    lambda parts: "---\ntitle: Front\n---\n\n" + "\n\n".join(parts) + "\n\n[ref]: https://a.org/ref\n"
)


def flatten_tokens(tokens):
    for token in tokens:
        yield token
        yield from flatten_tokens(token.children or [])


def describe_markup(source):
    """List everything but text. Emphasis written as HTML counts as emphasis."""
    descriptions = []
    for token in flatten_tokens(PARSER.parse(source)):
        if token.type == "html_inline" and (tag := HTML_EMPHASIS.get(token.content.strip("</>"))):
            descriptions.append((f"{tag}_{'close' if '/' in token.content else 'open'}", "", "{}"))
        elif token.type not in ("text", "text_special", "softbreak"):
            content = "" if token.type in ("inline", "image") else token.content
            descriptions.append((token.type, content, str(token.attrs)))
    return descriptions


def get_text(source):
    tokens = flatten_tokens(PARSER.parse(source))
    return "".join(
        " " if token.type == "softbreak" else token.content
        for token in tokens
        if token.type in ("text", "text_special", "softbreak")
    )


@settings(max_examples=30)
@given(documents)
def test_identity_translation_changes_nothing(source):
    assert translate_string(source, ".md", MockTranslator()) == source


@settings(max_examples=30)
@given(documents)
def test_only_text_is_translated(source):
    output = translate_string(source, ".md")
    assert describe_markup(output) == describe_markup(source)
    kept_texts = get_text(source).swapcase().replace("HTTPS://A.ORG", "https://a.org")
    assert get_text(output) == kept_texts.replace("k", "K")  # only <kbd> contains this letter


@settings(max_examples=30)
@given(documents, st.data())
def test_model_output_cannot_change_the_elements(source, data):
    output = translate_string(source, ".md", HostileTranslator(data))
    assert Counter(describe_markup(output)) == Counter(describe_markup(source))


@given(hostile_texts.filter(str.isprintable), st.sampled_from(["a", "# a", "- a", "| a |\n|---|", "![a](b)"]))
def test_model_output_is_read_back_as_text(text, source):
    assert get_text(translate_string(source, ".md", MockTranslator(lambda _: text))).strip() == text.strip()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("> A wrapped\n> *sentence*.", ["A wrapped *sentence*."]),
        ("+++\na = 'b'\n+++\nc\n\n---\nd\n\n---\n", ["c", "d"]),
        ("> [!NOTE]\n> a\n\n- [x] b[^1]\n\n[^1]: c", ["a", "b[^1]", "c"]),
        ("---\n\ntitle: a\n---\nTerm\n: A wrapped\n  definition", ["Term", "A wrapped definition"]),
        ("# Title {#id}\n\n$$\nx\n$$\n", ["Title"]),
        (":::note\nA wrapped\nnote.\n:::", ["A wrapped note."]),
        ('<details>\n<summary>a\nb</summary>\n\nc <img alt="d">\n\n</details>', ["a b", "d", 'c <img alt="d">']),
        ('<div translate="no">\n\na\n\n</div>\n\nb', ["b"]),
        ("A Vec<T> and <code>\n\nb", ["A Vec<T> and <code>", "b"]),
    ],
)
def test_extracted_text(source, expected):
    assert extract_texts(source, ".md") == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("[Ab] [Ab][] ![Ab]\n\n[Ab]: x", "[aB][Ab] [aB][Ab] ![aB][Ab]\n\n[Ab]: x"),
        ('a <span translate="no">b *c*</span> d', 'A <span translate="no">b *c*</span> D'),
        ("> <p>a\n> b</p>\n> <p>c</p>", "> <p>A B</p>\n> <p>C</p>"),
        ('<a href="x">\nb</a> c', '<a href="x">\nB</a> C'),
    ],
)
def test_output(source, expected):
    assert translate_string(source, ".md") == expected


def test_urls_and_template_fields_are_not_escaped():
    source = "See https://a.org/~b/_c?d=*, {{ page._id }} and snake_case."
    output = translate_string(source, ".md", MockTranslator(lambda text: text.replace("See", "Siehe")))
    assert output == source.replace("See", "Siehe")


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["a", 0, " b ", 1, "c"], "a _b_ c"),
        (["a", 0, "b", 1, "c"], "a*b*c"),
        (["これは", 0, "「赤」", 1, "です"], "これは「*赤*」です"),
        (["a", 0, "-", 1, "c"], "a *-* c"),
        (["a ", 0, 1], "a <em></em>"),
    ],
)
def test_emphasis_takes_effect_wherever_the_translation_puts_it(parts, expected):
    translator = MockTranslator()
    translator.translate_parts = lambda unit: parts
    assert translate_string("x _y_ z", ".md", translator) == expected
