import io
import re
import zipfile
from collections import Counter
from functools import cache
from xml.etree import ElementTree

import docx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.documents.mock_translators import HostileTranslator, MockTranslator, extract_texts, translate_bytes, words
from transformer import UserError

NAMESPACE = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml"


def format_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def format_field(instruction, result):
    begin, separate, end = (f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end"))
    return f"{begin}<w:r><w:instrText>{instruction}</w:instrText></w:r>{separate}{result}{end}"


def read_members(package):
    with zipfile.ZipFile(io.BytesIO(package)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_package(body, footnotes=""):
    types = "".join(
        f'<Override PartName="/word/{name}.xml" ContentType="{CONTENT_TYPE}.{kind}+xml"/>'
        for name, kind in [("document", "document.main"), ("footnotes", "footnotes")]
    )
    schemas = "http://schemas.openxmlformats.org"
    return write_members(
        {
            "[Content_Types].xml": f'<Types xmlns="{schemas}/package/2006/content-types">{types}</Types>',
            "_rels/.rels": f'<Relationships xmlns="{schemas}/package/2006/relationships"><Relationship Id="r" '
            f'Type="{schemas}/officeDocument/2006/relationships/officeDocument" Target="word/document.xml"/>'
            "</Relationships>",
            "word/document.xml": f"<w:document {NAMESPACE}><w:body>{body}</w:body></w:document>",
            "word/footnotes.xml": f"<w:footnotes {NAMESPACE}><w:footnote>{footnotes}</w:footnote></w:footnotes>",
        }
    )


@cache
def make_full_package():
    document = docx.Document()
    document.add_heading("Heading")
    document.add_table(1, 1).cell(0, 0).text = "Cell"
    document.sections[0].header.paragraphs[0].text = "Header"
    document.sections[0].footer.paragraphs[0].text = "Footer"
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def describe_characters(package, transform=str):
    """List each character with its formatting and link, as python-docx reads them."""
    return [
        [
            (character, run.bold, run.italic, getattr(item, "fragment", None))
            for item in paragraph.iter_inner_content()
            for run in getattr(item, "runs", [item])
            for character in transform(run.text)
        ]
        for paragraph in docx.Document(io.BytesIO(package)).paragraphs
    ]


def get_body(package):
    return ElementTree.fromstring(read_members(package)["word/document.xml"])


runs = st.builds(format_run, words | st.just(" "), st.sampled_from(["", "", "<w:b/>", "<w:i/>", "<w:b/><w:i/>"]))
run_groups = st.lists(runs, min_size=1, max_size=3).map("".join)
inlines = st.one_of(
    run_groups,
    run_groups.map('<w:hyperlink w:anchor="top">{}</w:hyperlink>'.format),
    run_groups.map('<w:bookmarkStart w:id="0"/>{}<w:bookmarkEnd w:id="0"/>'.format),
    run_groups.map(lambda result: format_field("HYPERLINK a", result)),
    st.sampled_from(["<w:r><w:tab/><w:t>a</w:t><w:br/></w:r>", format_field("PAGE", format_run("1"))]),
)
packages = st.lists(st.lists(inlines, max_size=4).map("".join).map("<w:p>{}</w:p>".format), max_size=3).map(
    lambda paragraphs: make_package("".join(paragraphs))
)


@pytest.mark.parametrize("translate_text", [str, str.swapcase])
@settings(max_examples=30)
@given(packages)
def test_every_character_keeps_its_formatting(translate_text, package):
    output = translate_bytes(package, ".docx", MockTranslator(translate_text))
    assert describe_characters(output) == describe_characters(package, translate_text)


@settings(max_examples=30)
@given(packages, st.data())
def test_model_output_cannot_change_the_elements(package, data):
    output = translate_bytes(package, ".docx", HostileTranslator(data))
    expected, actual = (
        [e for e in get_body(content).iter() if not re.search("}(r|t|rPr|b|i)$", e.tag)]
        for content in (package, output)
    )
    assert Counter((e.tag, *e.items()) for e in actual) == Counter((e.tag, *e.items()) for e in expected)
    assert [e.tag for e in actual if "bookmark" in e.tag] == [e.tag for e in expected if "bookmark" in e.tag]


def test_formatting_follows_its_words():
    package = make_package(f"<w:p>{format_run('I have ')}{format_run('seen', '<w:b/>')}{format_run(' it')}</w:p>")
    translator = MockTranslator()
    translator.translate_parts = lambda unit: ["Ich habe es ", 0, "gesehen", 1]
    [paragraph] = docx.Document(io.BytesIO(translate_bytes(package, ".docx", translator))).paragraphs
    assert [(run.text, run.bold) for run in paragraph.runs] == [("Ich habe es ", None), ("gesehen", True)]


def test_runs_that_word_split_are_merged():
    body = f"<w:p>{format_run('Hel')}<w:proofErr/>{format_run('lo', '<w:noProof/><w:lang/>')}</w:p>"
    assert extract_texts(make_package(body), ".docx") == ["Hello"]


def test_tables_headers_and_footers_are_translated_and_other_parts_are_copied():
    output = translate_bytes(make_full_package(), ".docx")
    document = docx.Document(io.BytesIO(output))
    section = document.sections[0]
    paragraphs = [
        *document.paragraphs,
        document.tables[0].cell(0, 0),
        *section.header.paragraphs,
        *section.footer.paragraphs,
    ]
    assert [paragraph.text for paragraph in paragraphs] == ["hEADING", "cELL", "hEADER", "fOOTER"]
    before, after = read_members(make_full_package()), read_members(output)
    assert list(after) == list(before) and b'<w:lang w:val="de-DE"' in after["word/styles.xml"]
    changed_names = {name for name in before if before[name] != after[name]}
    assert changed_names == {f"word/{name}.xml" for name in ("document", "header1", "footer1", "styles")}


def test_footnotes_text_boxes_and_controls_are_translated_but_fields_and_deletions_are_not():
    text_box = (
        f'<w:drawing><docPr descr="alt"/><w:txbxContent><w:p>{format_run("box")}</w:p></w:txbxContent></w:drawing>'
    )
    body = (
        f"<w:p>{format_run('a')}<w:r>{text_box}</w:r>{format_field('TITLE', format_run('field'))}"
        f"<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins>{format_run('new')}</w:ins>"
        f"<w:sdt><w:sdtPr/><w:sdtContent>{format_run('control')}</w:sdtContent></w:sdt></w:p>"
    )
    output = translate_bytes(make_package(body, f"<w:p>{format_run('note')}</w:p>"), ".docx")
    root = get_body(output)
    assert list(root.itertext()) == ["A", "BOX", "TITLE", "field", "old", "NEW", "CONTROL"]
    assert root.findtext(".//{*}sdt/{*}sdtContent/{*}r/{*}t") == "CONTROL"
    assert root.find(".//docPr").get("descr") == "ALT"
    assert b">NOTE<" in read_members(output)["word/footnotes.xml"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_package("")[:-30], "is not a readable DOCX file"),
        (write_members({"a.txt": "a"}), "contains no Word document"),
        (make_package("\n<w:p>"), "word/document.xml, line 2: the XML cannot be parsed"),
    ],
    ids=["truncated", "other archive", "malformed XML"],
)
def test_invalid_package_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        translate_bytes(content, ".docx")


@pytest.mark.parametrize("limit_name", ["MAX_PACKAGE_BYTES", "MAX_DOCUMENT_BYTES"])
def test_unzipped_size_is_limited(limit_name, monkeypatch):
    monkeypatch.setattr(f"transformer.documents.docx.{limit_name}", 10_000)
    with pytest.raises(UserError, match=r"10,000 bytes.* when unzipped"):
        translate_bytes(make_package("<w:p/>" * 2000), ".docx")
