import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from icu4py.messageformat import MessageFormat

from tests.documents.mock_translators import HostileTranslator, MockTranslator, extract_texts, translate_string, words
from transformer.documents.document import DocumentWarning
from transformer.documents.messages import INVALID_ICU_WARNING
from transformer.translation.documents import translate_document


def make_values(strings):
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | strings,
        lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=4), children, max_size=3),
        max_leaves=8,
    )


def map_strings(value, transform):
    """Objects become lists of pairs, so that comparisons include the order of keys."""
    if isinstance(value, dict):
        return [(key, map_strings(item, transform)) for key, item in value.items()]
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def translate_message(message, translator):
    return json.loads(translate_string(json.dumps(message), ".json", translator))


icu_messages = st.recursive(
    words | st.sampled_from(["{name}", "{n, number}", "it's", "it''s", "'{'", "<b>a</b>", "#"]),
    lambda children: st.builds(
        str.format,
        st.sampled_from(["{} {}", "{{n, plural, one {{{}}} other {{{}}}}}", "{{g, select, a {{{}}} other {{{}}}}}"]),
        children,
        children,
    ),
    max_leaves=5,
)


@given(make_values(st.text()), st.sampled_from([None, 2, "\t"]), st.booleans())
def test_identity_translation_changes_nothing(value, indent, ensure_ascii):
    source = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)
    assert translate_string(source, ".json", MockTranslator()) == source


@given(make_values(st.text('abÄ \n"\\/\ud800')))
def test_only_string_values_are_translated(value):
    output = json.loads(translate_string(json.dumps(value), ".json"))
    assert map_strings(output, str) == map_strings(value, str.swapcase)


@given(make_values(words), st.data())
def test_model_output_cannot_end_a_string(value, data):
    output = json.loads(translate_string(json.dumps(value), ".json", HostileTranslator(data)))
    assert map_strings(output, type) == map_strings(value, type)


@given(icu_messages, st.data())
def test_icu_message_stays_valid_and_shows_the_same_arguments(message, data):
    output = translate_message(message, HostileTranslator(data))
    for count, gender in [(1, "a"), (777, "b")]:
        arguments = {"name": "NAME", "n": count, "g": gender}
        formatted = (MessageFormat(text, "en").format(arguments) for text in (message, output))
        expected, actual = (sorted(re.findall(r"NAME|777|</?b>|\{", text)) for text in formatted)
        assert actual == expected


def test_each_icu_branch_is_translated():
    message = "You have {n, plural, offset:1 =0 {no post} one {{counter} post} other {# posts}} today"
    expected = "yOU HAVE {n, plural, offset:1 =0 {NO POST} one {{counter} POST} other {# POSTS}} TODAY"
    assert translate_message(message, MockTranslator(str.swapcase)) == expected
    assert extract_texts(json.dumps(message), ".json")[:3] == ["no post", "{counter} post", "# posts"]


def test_elision_before_an_argument_does_not_quote_it():
    output = translate_message("the {name}", MockTranslator(lambda _: "l'"))
    assert MessageFormat(output, "fr").format({"name": "ami"}) == "l’ami"


@pytest.mark.parametrize(
    "code",
    ["{{- name}}", "@{name}", "%1$s", "%-5.2lld", "%#@files@", "$t(a.b)", "@:a.b", "&amp;", '<a href="{url}">', "\n"],
)
def test_placeholder_is_not_translated(code):
    assert translate_message(f"a {code} b", MockTranslator(str.upper)) == f"A {code} B"


def test_numbers_duplicate_keys_and_layout_are_kept():
    source = '{ "a" :"b",\n"a": [1.10, 1e400, ' + "9" * 5000 + "]}"
    assert translate_string(source, ".json") == source.replace('"b"', '"B"')


def test_invalid_icu_message_is_copied_and_reported_with_its_line(tmp_path):
    (tmp_path / "en.json").write_text('["a",\n"{n, plural, one {a} other {b}"]')
    warnings = translate_document(MockTranslator(str.upper), tmp_path / "en.json", tmp_path / "de.json")
    assert warnings == [DocumentWarning("line 2", INVALID_ICU_WARNING)]
    assert (tmp_path / "de.json").read_text() == '["A",\n"{n, plural, one {a} other {b}"]'
