import io
import re

import polib
import pytest
from babel.messages.pofile import read_po
from hypothesis import given
from hypothesis import strategies as st

from tests.documents.mock_translators import HostileTranslator, MockTranslator, extract_texts, translate_string, words
from transformer import UserError
from transformer.documents.inline import ARGUMENT_ORDER_WARNING
from transformer.translation.documents import translate_document

HEADER = r"""msgid ""
msgstr ""
"Language: de\n"
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=2; plural=n != 1;\n"

"""
TEMPLATE_HEADER = r"""# Title
#, fuzzy
msgid ""
msgstr ""
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

"""
messages = st.lists(words | st.sampled_from([" ", "\n", '"', "\\", "\t"]), min_size=1, max_size=20).map("".join)
entries = st.fixed_dictionaries(
    {"msgid": messages, "msgstr": st.just("") | words},
    optional={
        "msgctxt": words,
        "tcomment": words,
        "previous_msgid": words,
        "flags": st.sampled_from([["fuzzy"], ["no-wrap"]]),
        "occurrences": st.just([("a.py", "1")]),
        "obsolete": st.booleans(),
    },
)


def format_catalog(entry_fields):
    return HEADER + "\n".join(str(polib.POEntry(**fields)) for fields in entry_fields)


def read_catalog(source):
    """Babel's parser is independent of the one that the adapter uses."""
    return read_po(io.BytesIO(source.replace("#~|", "#|").encode()), abort_invalid=True)


@pytest.mark.parametrize("translate_text", [str, str.swapcase])
@given(st.lists(entries, max_size=5, unique_by=lambda fields: fields["msgid"]))
def test_empty_entries_are_filled_and_others_are_untouched(translate_text, entry_fields):
    source = format_catalog(entry_fields)
    output = translate_string(source, ".po", MockTranslator(translate_text))
    for before, after in list(zip(read_catalog(source), read_catalog(output), strict=True))[1:]:
        for name in ("id", "context", "locations", "user_comments"):
            assert getattr(after, name) == getattr(before, name)
        assert after.string == (before.string or translate_text(before.id))
        assert after.flags == before.flags | (set() if before.string else {"fuzzy"})
    for fields in entry_fields:
        if fields["msgstr"] or fields.get("obsolete"):
            assert str(polib.POEntry(**fields)) in output
    assert output.startswith(HEADER)


@given(st.lists(st.sampled_from(["a ", "%s ", "%d ", "% d ", "%% ", '<a href="%s">b</a> ']), min_size=1), st.data())
def test_format_string_still_accepts_its_arguments(parts, data):
    msgid = "".join(parts)
    source = format_catalog([{"msgid": msgid, "flags": ["python-format"]}])
    [entry] = polib.pofile(translate_string(source, ".po", HostileTranslator(data)))
    arguments = tuple(
        700 + i if kind == "d" else f"ARG{i};" for i, kind in enumerate(re.findall("%(?<!%%) ?([sd])", msgid))
    )
    assert re.findall(r"ARG\d+;|7\d\d", entry.msgstr % arguments) == list(map(str, arguments))


def test_reordered_unnumbered_placeholders_are_reported(tmp_path):
    translator = MockTranslator()
    translator.translate_parts = lambda unit: [1, " von ", 0]
    (tmp_path / "a.po").write_text(HEADER + 'msgid "%s has %d"\nmsgstr ""\n\nmsgid "%1$s has %2$d"\nmsgstr ""\n')
    [warning] = translate_document(translator, tmp_path / "a.po", tmp_path / "b.po")
    assert (warning.location, warning.message) == ("line 8", ARGUMENT_ORDER_WARNING)
    assert [entry.msgstr for entry in polib.pofile(str(tmp_path / "b.po"))] == ["%s von %d", "%2$d von %1$s"]


@pytest.mark.parametrize(
    ("target_lang", "singular", "expected"),
    [
        ("de", "one file", ["ONE FILE", "%d FILES"]),
        ("ja", "one file", ["%d FILES"]),
        ("ru", "%d file", ["%d FILE", "%d FILES", "%d FILES"]),
        ("ru", "one file", ["%d FILES", "%d FILES", "%d FILES"]),
        ("ar", "one file", ["%d FILES", "ONE FILE", *["%d FILES"] * 4]),
    ],
)
def test_template_gets_the_plural_forms_of_the_target_language(target_lang, singular, expected):
    source = TEMPLATE_HEADER + f'msgid "{singular}"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    catalog = read_catalog(translate_string(source, ".pot", MockTranslator(str.upper, target_lang)))
    assert list(catalog[singular].string) == expected
    assert (str(catalog.locale), catalog.num_plurals, catalog.charset) == (target_lang, len(expected), "utf-8")
    assert catalog[singular].fuzzy and not catalog.fuzzy


def test_file_without_header_gets_one():
    catalog = read_catalog(translate_string('msgid "a"\nmsgstr ""', ".po"))
    assert (str(catalog.locale), catalog["a"].string, catalog["a"].fuzzy) == ("de", "A", True)


def test_partly_translated_plural_is_untouched():
    source = HEADER + 'msgid "a"\nmsgid_plural "b"\nmsgstr[0] "c"\nmsgstr[1] ""\n'
    assert translate_string(source, ".po") == source


def test_syntax_that_only_gettext_accepts():
    source = HEADER + '#comment\n#,c-format\nmsgid"caf\\303\\251 \\\\a\u2028b"\nmsgstr""\n'
    assert extract_texts(source, ".po") == ["café \\a b"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (HEADER + 'msgid "a"\n', "line 7: the entry has no msgstr"),
        (HEADER + 'msgid "a"\n\n#: b.c:1\nmsgid "b"\nmsgstr ""', "line 7: the entry has no msgstr"),
        (HEADER + 'msgstr "a"\n', "line 7: the keywords of an entry are out of order"),
        (HEADER.replace(": de", ": fr") + 'msgid "a"\nmsgstr "b"\n', "has translations into fr"),
        (HEADER.replace("n != 1", "exit()") + 'msgid "a"\nmsgid_plural "b"\nmsgstr[0] ""', "Plural-Forms is missing"),
    ],
)
def test_invalid_catalog_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        translate_string(source, ".po")
