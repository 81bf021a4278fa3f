import gzip
import tracemalloc

import pytest

from tests.data.corpus_files import (
    PAIRS,
    format_iwslt_xml,
    format_tmx,
    format_wmt_document,
    format_wmt_xml,
    write_and_read_corpus,
)
from tests.helpers import read_pairs
from transformer import UserError
from transformer.data.readers.markup import read_segments


@pytest.mark.parametrize(
    ("segment", "expected"),
    [
        ('Open the door<ph type="lb"/>Close it', "Open the door Close it"),
        ("Open the door<ph>&lt;br/></ph>Close it", "Open the door Close it"),
        (r"Open the door<ut>{\line }</ut>Close it", "Open the door Close it"),
        ('Open the door.<ph x="1"/>Close it<ph x="2"/>.', "Open the door. Close it."),
        ('東京<ph x="1"/>です', "東京です"),
        ("You have <ph>{0}</ph> messages.", "You have {0} messages."),
        ("<ph>%1$s</ph> likes <ph>{{name}}</ph>", "%1$s likes {{name}}"),
        ("Tom <ph>&amp;amp;</ph> Ann", "Tom & Ann"),
        (r"<ph>&lt;b></ph>B<ph>&lt;/b></ph>old <ph>{\i </ph>type<ph>}</ph>", "Bold type"),
        ('See <ph>&lt;img alt="<sub>a cat</sub>"></ph> here', "See here"),
    ],
)
def test_tmx_inline_codes_keep_breaks_and_placeholders(tmp_path, segment, expected):
    assert write_and_read_corpus(tmp_path, "c.tmx", format_tmx([{"en": segment, "de": "Ja."}])) == [(expected, "Ja.")]


@pytest.mark.parametrize(
    ("target_lang", "compatible_label", "other_label"),
    [("zh-CN", "zh-Hans", "zh-TW"), ("zh-CN", "zh", "zh-Hant"), ("pt-BR", "pt", "pt-PT")],
)
def test_tmx_unit_of_another_variant_has_an_empty_side(tmp_path, target_lang, compatible_label, other_label):
    units = [{"en": "One", other_label: "a"}, {"en": "Two", target_lang: "b"}, {"en": "Three", compatible_label: "c"}]
    pairs = write_and_read_corpus(tmp_path, "c.tmx", format_tmx(units), target_lang=target_lang)
    assert pairs == [("One", ""), ("Two", "b"), ("Three", "c")]


def test_only_variant_of_a_corpus_is_used_if_it_has_the_same_script(tmp_path):
    content = format_tmx([{"en-GB": "Colour", "zh-TW": "顏色"}])
    pairs = write_and_read_corpus(tmp_path, "c.tmx", content, source_lang="en-US", target_lang="zh")
    assert pairs == [("Colour", "顏色")]
    with pytest.raises(UserError, match=r"'zh-CN'.*'zh-TW'"):
        write_and_read_corpus(tmp_path, "c.tmx", content, target_lang="zh-CN")


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16"])
def test_tmx_references_to_control_characters_are_accepted(tmp_path, encoding):
    units = [{"en": "a&#x1E;b&#31;c&#xE9;" * 4000, "de": "&#x1B;[32mgrün&#27;[0m"}] * 3  # spans several chunks
    content = format_tmx(units, encoding).encode(encoding)
    assert write_and_read_corpus(tmp_path, "c.tmx", content) == [("a b cé" * 4000, "grün")] * 3


def test_tmx_without_seg_elements_error_names_the_cause(tmp_path):
    content = format_tmx([{"en": "Yes.", "de": "Ja."}, {"en": "No.", "de": "Nein."}])
    one_incomplete = content.replace("<seg>Ja.</seg>", "Ja.")
    assert write_and_read_corpus(tmp_path, "c.tmx", one_incomplete) == [("Yes.", ""), ("No.", "Nein.")]
    with pytest.raises(UserError, match="no <seg> element"):
        write_and_read_corpus(tmp_path, "c.tmx", one_incomplete.replace("<seg>Nein.</seg>", "Nein."))


@pytest.mark.parametrize("opening", [b"", b"<ph a='"])
def test_200_mb_tmx_segment_is_rejected_with_bounded_memory(tmp_path, opening):
    head = gzip.compress(b'<tmx><body><tu><tuv xml:lang="en"><seg>' + opening)
    content = head + gzip.compress(b"word " * 200_000) * 200
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="exceeds 1,000,000 bytes"):
            write_and_read_corpus(tmp_path, "c.tmx.gz", content)
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("doctype", "expected_message"),
    [
        ('[<!ENTITY y "ha"><!ENTITY x "&y;&y;">]', "declares the entity 'x'"),
        (f'[<!ENTITY x "{"a" * 101}">]', "declares the entity 'x'"),
        ('[<!ENTITY % p SYSTEM "other.dtd">%p;]', "declares the entity 'p'"),
        ('SYSTEM "tmx14.dtd"', "undefined entity &x;"),
    ],
)
def test_xml_entities_are_neither_fetched_nor_expanded_without_bound(tmp_path, doctype, expected_message):
    (tmp_path / "tmx14.dtd").write_text('<!ENTITY x "fetched">')
    content = format_tmx([{"en": "&x;", "de": "b"}]).replace("<tmx", "<!DOCTYPE tmx {}><tmx")
    assert write_and_read_corpus(tmp_path, "c.tmx", content.format('[<!ENTITY x "Acme">]')) == [("Acme", "b")]
    with pytest.raises(UserError, match=expected_message):
        write_and_read_corpus(tmp_path, "c.tmx", content.format(doctype))


def test_iwslt_xml_is_found_by_prefix_and_yields_its_segments(tmp_path):
    sources = format_iwslt_xml(["Q&A &amp; caf&#233;", "<![CDATA[a <b> &amp;]]><!-- <seg>x</seg> -->"], "srcset")
    (tmp_path / "tst2010.de-en.en.xml").write_text(sources.replace("</doc>", '<seg id="3"/></doc>'))
    (tmp_path / "tst2010.de-en.de.xml").write_text(format_iwslt_xml(["a", "b", "c"]))
    assert read_pairs(tmp_path / "tst2010.de-en") == [("Q&A & café", "a"), ("a <b> &amp;", "b"), ("", "c")]


def test_read_segments_parses_only_sgml(tmp_path):
    (tmp_path / "input.xml").write_text(content := format_iwslt_xml(["Hello."]))
    assert list(read_segments(tmp_path / "input.xml")) == content.splitlines()


def test_wmt_xml_aligns_by_segment_id_and_selects_translator_and_direction(tmp_path):
    sources, targets = zip(*PAIRS, strict=True)
    content = format_wmt_xml(
        format_wmt_document(["No reference.", *sources], {"B": [None, "b1", "b2", "b3"], "A": [None, *targets]}),
        format_wmt_document(["A probe."], {"A": ["Eine Sonde."]}, attributes=' testsuite="probes"'),
    )
    assert write_and_read_corpus(tmp_path, "c.xml", content) == PAIRS
    assert write_and_read_corpus(tmp_path, "c.xml", content, columns=["src", "B"])[0] == (sources[0], "b1")
    assert write_and_read_corpus(tmp_path, "c.xml", content, source_lang="de", target_lang="en")[0] == PAIRS[0][::-1]
    with pytest.raises(UserError, match=r"'fr'.*'src: en', 'A: de'"):
        write_and_read_corpus(tmp_path, "c.xml", content, target_lang="fr")


def test_test_sets_that_are_read_whole_have_a_size_limit(tmp_path, monkeypatch):
    for module in ("markup", "wmt_xml"):
        monkeypatch.setattr(f"transformer.data.readers.{module}.MAX_FILE_CHARACTERS", 1000)
    segments = ["A sentence of some length."] * 50
    with pytest.raises(UserError, match="exceeds 1,000 characters"):
        write_and_read_corpus(tmp_path, "c.xml", format_wmt_xml(format_wmt_document(segments, {"A": segments})))
    (tmp_path / "c.sgm").write_text(format_iwslt_xml(segments))
    with pytest.raises(UserError, match="exceeds 1,000 characters"):
        list(read_segments(tmp_path / "c.sgm"))
