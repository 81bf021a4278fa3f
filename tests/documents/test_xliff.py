from collections import Counter
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.documents.mock_translators import HostileTranslator, MockTranslator, extract_texts, translate_string, words
from transformer import UserError

CODES = {
    1: ['<g id="1">{}</g>', '<x id="2"/>{}', '<bpt id="3">&lt;b&gt;</bpt>{}<ept id="3">&lt;/b&gt;</ept>'],
    2: ['<pc id="1">{}</pc>', '<ph id="2"/>{}', '<sc id="3"/>{}<ec startRef="3"/>'],
}


def format_xliff(version, units, target_lang="de"):
    if version == 1:
        language = f' target-language="{target_lang}"' if target_lang else ""
        return (
            '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">'
            f'<file original="a" source-language="en"{language}><body>{units}</body></file></xliff>'
        )
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"'
        + (f' trgLang="{target_lang}"' if target_lang else "")
        + f'><file id="f">{units}</file></xliff>'
    )


def format_unit(version, source, target="", attributes=""):
    if version == 1:
        return f'<trans-unit id="u" {attributes}><source>{source}</source>{target}<note>Note</note></trans-unit>'
    return f'<unit id="u"><segment {attributes}><source>{source}</source>{target}</segment></unit>'


@st.composite
def generate_documents(draw):
    version = draw(st.sampled_from([1, 2]))
    contents = st.recursive(
        words | st.sampled_from([" &amp; a", "a &lt; b"]),
        lambda children: st.builds(str.format, st.sampled_from([*CODES[version], "a {} b"]), children),
    )
    sources = draw(st.lists(st.lists(contents, min_size=1, max_size=3).map(" ".join), min_size=1, max_size=3))
    return format_xliff(version, "".join(format_unit(version, source) for source in sources))


def describe_content(element, transform=str):
    text = element.text or ""
    return [
        text if element.tag.endswith(("bpt", "ept")) else transform(text),
        *(
            (child.tag, child.attrib, describe_content(child, transform), transform(child.tail or ""))
            for child in element
        ),
    ]


def find_pairs(output):
    """The standard library's parser is independent of lxml, which the adapter uses."""
    root = ElementTree.fromstring(output)
    return list(zip(root.findall(".//{*}source"), root.findall(".//{*}target"), strict=True))


@pytest.mark.parametrize("translate_text", [str, str.swapcase])
@settings(max_examples=30)
@given(generate_documents())
def test_target_has_the_codes_of_its_source_and_nothing_else_changes(translate_text, source):
    output = translate_string(source, ".xliff", MockTranslator(translate_text))
    for source_element, target_element in find_pairs(output):
        assert describe_content(target_element) == describe_content(source_element, translate_text)
    remainder = ElementTree.canonicalize(
        output,
        exclude_tags={f"{{urn:oasis:names:tc:xliff:document:{version}}}target" for version in ("1.2", "2.0")},
        exclude_attrs={"state", "subState"},
    )
    assert remainder == ElementTree.canonicalize(source)


@settings(max_examples=30)
@given(generate_documents(), st.data())
def test_model_output_cannot_change_the_codes(source, data):
    for pair in find_pairs(translate_string(source, ".xlf", HostileTranslator(data))):
        expected, actual = (Counter((code.tag, *code.items()) for code in side.iterfind(".//*")) for side in pair)
        assert actual == expected


@pytest.mark.parametrize(
    ("version", "target", "attributes", "is_translated"),
    [
        (1, "<target/>", "", True),
        (1, '<target state="needs-translation">old</target>', "", True),
        (1, "<target>human</target>", "", False),
        (1, "<target>a</target>", "", False),
        (1, '<target state="needs-review-translation">draft</target>', "", False),
        (1, '<target state="final"/>', "", False),
        (1, "", 'translate="no"', False),
        (1, "", 'approved="yes"', False),
        (2, "<target>a</target>", 'state="initial"', True),
        (2, "<target>human</target>", "", False),
        (2, "<target>human</target>", 'state="final"', False),
    ],
)
def test_only_unfinished_units_are_translated(version, target, attributes, is_translated):
    source = format_xliff(version, format_unit(version, "a", target, attributes))
    output = translate_string(source, ".xliff")
    if is_translated:
        assert find_pairs(output)[0][1].text == "A"
        assert ('state="needs-review-translation"' if version == 1 else 'state="translated"') in output
    else:
        assert ElementTree.canonicalize(output) == ElementTree.canonicalize(source)


@pytest.mark.parametrize("version", [1, 2])
def test_translate_attribute_is_inherited(version):
    units = f'<group id="g" translate="no">{format_unit(version, "a")}</group>{format_unit(version, "b")}'
    assert extract_texts(format_xliff(version, units), ".xliff") == ["b"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("declared_lang", ["", "en-US"])
def test_export_with_copied_targets_is_translated_and_relabelled(version, declared_lang):
    output = translate_string(
        format_xliff(version, format_unit(version, "a", "<target>a</target>"), declared_lang), ".xlf"
    )
    assert find_pairs(output)[0][1].text == "A"
    assert ('target-language="de"' if version == 1 else 'trgLang="de"') in output


@pytest.mark.parametrize(
    ("version", "source", "expected"),
    [
        (1, 'a <mrk mtype="protected">b</mrk>', "A b"),
        (2, 'a <mrk id="1" translate="no">b</mrk>', "A b"),
        (2, 'a <sm id="1" translate="no"/>b<em startRef="1"/> c', "A b C"),
        (1, "<![CDATA[a <b>%@</b>]]><!-- c --> d", "A <b>%@</b> D"),
        (1, 'a &lt;a href="<x id="1"/>"&gt;b&lt;/a&gt;', 'A <a href="">B</a>'),
        (1, '{VAR_PLURAL, plural, =1 {a} other {<x id="1"/> b}}', "{VAR_PLURAL, plural, =1 {A} other { B}}"),
        (1, "a\n    b", "A B"),
    ],
)
def test_target_text(version, source, expected):
    [(_, target)] = find_pairs(translate_string(format_xliff(version, format_unit(version, source)), ".xliff"))
    assert "".join(target.itertext()) == expected


def test_angular_tags_are_a_pair():
    translator = MockTranslator()
    source = format_xliff(1, format_unit(1, 'a <x id="START_TAG_B_1"/>b<x id="CLOSE_TAG_B"/>'))
    translate_string(source, ".xlf", translator)
    assert [span.pair for span in translator.units[0].spans] == [0, 0]


def test_target_follows_the_segmented_source():
    segments = '<seg-source><mrk mtype="seg" mid="1">a.</mrk> <mrk mtype="seg" mid="2">b.</mrk></seg-source>'
    unit = ElementTree.fromstring(translate_string(format_xliff(1, format_unit(1, "a. b.", segments)), ".xlf"))[0][0][0]
    assert [child.tag.rpartition("}")[2] for child in unit] == ["source", "seg-source", "target", "note"]
    assert [(mark.get("mid"), mark.text) for mark in unit[2]] == [("1", "A."), ("2", "B.")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (format_xliff(1, format_unit(1, "a", "<target>b</target>"), "fr"), "has translations into fr"),
        (format_xliff(2, format_unit(2, "a", "<target>b</target>", 'state="final"'), "fr"), "translations into fr"),
        (format_xliff(2, "").replace('"en"', '"es"'), "srcLang is es, but the model translates from en"),
        (format_xliff(1, '<trans-unit id="u"/>'), "<trans-unit> has no <source>"),
        ("<tmx/>", "expected <xliff>, found <tmx>"),
    ],
)
def test_unsuitable_file_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        translate_string(source, ".xliff")


def test_entities_are_neither_fetched_nor_expanded(tmp_path):
    (tmp_path / "secret").write_text("secret")
    nested = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
    for declarations in [f'<!ENTITY e9 SYSTEM "{(tmp_path / "secret").as_uri()}">', f'<!ENTITY e0 "a">{nested}']:
        with pytest.raises(UserError, match="entit"):
            translate_string(f"<!DOCTYPE xliff [{declarations}]>" + format_xliff(1, format_unit(1, "&e9;")), ".xliff")
    (tmp_path / "a.dtd").write_text('<!ENTITY e "secret">')
    source = f'<!DOCTYPE xliff SYSTEM "{(tmp_path / "a.dtd").as_uri()}">' + format_xliff(1, format_unit(1, "a &e;"))
    assert ">A &e;</target>" in translate_string(source, ".xliff")
