"""What all formats share: selection, limits, errors, and the pipeline."""

import gzip
import io
import json
import subprocess
import sys
from functools import partial

import pytest
from tqdm import tqdm

from tests.documents.mock_translators import MockTranslator, translate_bytes, translate_string
from transformer import Translator, UserError
from transformer.documents.document import MAX_DEPTH, Document
from transformer.documents.formats import select_format
from transformer.translation import documents
from transformer.translation.documents import translate_document

XLIFF = (
    '<xliff version="1.2">\n<file source-language="en"><body><trans-unit id="1">\n'
    "<source>%s</source></trans-unit></body></file></xliff>\n"
)
# In each template, the text is on line 3.
TEMPLATES = {
    ".po": '#: a.c:1\nmsgctxt "a"\nmsgid "%s"\nmsgstr ""\n',
    ".xliff": XLIFF,
    ".json": '{\n"a":\n"%s"\n}\n',
    ".srt": "1\n00:00:01,000 --> 00:00:02,000\n%s\n",
    ".vtt": "WEBVTT\n00:01.000 --> 00:02.000\n%s\n",
    ".md": "***\n\n%s\n",
    ".html": "<div>\n<p>\n%s</p>\n</div>\n",
}


@pytest.mark.parametrize("suffix", TEMPLATES)
def test_model_translates_each_format(suffix, translator):
    output = translate_string(TEMPLATES[suffix] % "The dog sees a red ball.", suffix, translator)
    assert "Der Hund sieht einen roten Ball." in output


def test_inline_markup_follows_its_words_across_a_wrapped_line(translator):
    output = translate_string("The dog sees\na **red** ball.\n", ".md", translator)
    assert output == "Der Hund sieht einen **roten** Ball.\n"


def test_glossary_and_memory_apply(demo_run, tmp_path):
    (tmp_path / "glossary.tsv").write_text("en\tde\ndog\tWauwau\n")
    (tmp_path / "memory.tsv").write_text("en\tde\nHello, {name}!\t{name}, grüß dich!\n")
    translator = Translator.load(demo_run, "fp32", glossary=tmp_path / "glossary.tsv", memory=tmp_path / "memory.tsv")
    from_model, from_memory = json.loads(translate_string('["The dog sleeps.", "Hello, {name}!"]', ".json", translator))
    assert "Wauwau" in from_model and from_memory == "{name}, grüß dich!"


@pytest.mark.parametrize("suffix", TEMPLATES)
def test_bom_and_crlf_give_the_same_translation(suffix):
    source = TEMPLATES[suffix] % "Some text"
    expected, output = (
        translate_string(source, suffix),
        translate_string("\ufeff" + source.replace("\n", "\r\n"), suffix),
    )
    assert output.removeprefix("\ufeff") == expected.replace("\n", "\n" if suffix == ".xliff" else "\r\n")


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        *((suffix, (template % "café").encode("latin-1")) for suffix, template in TEMPLATES.items()),
        (".po", b'\n\nmsgid "unterminated\nmsgstr ""'),
        (".xliff", (XLIFF % "a & b").encode()),
        (".json", b'{\n"a": "b"\n"c": "d"}'),
        (".srt", b"\n1\n00:00:01,000 -> 00:00:02,000\na"),
        (".vtt", b"WEBVTT\n\n00:01.000 --> soon\na"),
    ],
)
def test_malformed_file_is_reported_with_its_line_and_nothing_is_written(suffix, content, tmp_path):
    input_path, output_path = tmp_path / f"input{suffix}", tmp_path / "output"
    input_path.write_bytes(content)
    with pytest.raises(UserError, match=rf"input\{suffix}, line 3: "):
        translate_document(MockTranslator(), input_path, output_path)
    assert list(tmp_path.iterdir()) == [input_path]


@pytest.mark.parametrize(
    ("suffix", "template", "opening", "closing"),
    [
        (".json", '%s"a"%s', "[", "]"),
        (".json", '"%sa%s"', "{n, plural, other {", "}}"),
        (".html", "%sa%s", "<div>", "</div>"),
        (".html", "%sa%s", "<i translate=no>b<b translate=yes>c", "</b></i>"),
        (".md", "%sa%s", "> ", ""),
        (".md", "%sa%s", "![b ", "](c)"),
        (".xliff", XLIFF % "%sa%s", '<g id="1">', "</g>"),
    ],
)
def test_nesting_is_limited(suffix, template, opening, closing):
    repeat_count = (MAX_DEPTH - 6) // max(1, opening.count("<"))
    assert "A" in translate_string(template % (opening * repeat_count, closing * repeat_count), suffix)
    with pytest.raises(UserError, match=rf"line \d.* {MAX_DEPTH}"):
        translate_string(template % (opening * 2000, closing * 2000), suffix)


def test_size_is_limited_after_decompression(monkeypatch):
    monkeypatch.setattr(Document, "max_bytes", 1000)
    assert gzip.decompress(translate_bytes(gzip.compress(b"a" * 1000), ".md.gz")) == b"A" * 1000
    with pytest.raises(UserError, match="exceeds 1,000 bytes"):
        translate_bytes(gzip.compress(b"a" * 1001), ".md.gz")


def test_overlong_paragraph_is_reported_with_its_line():
    with pytest.raises(UserError, match="line 3: a paragraph or string exceeds 1,000,000 characters"):
        translate_string(TEMPLATES[".html"] % ("a" * 1_000_001), ".html")


@pytest.mark.parametrize(
    ("name", "format", "expected"),
    [
        ("a.POT", "auto", "po"),
        ("a.xlf.gz", "auto", "xliff"),
        ("a.en", "auto", "text"),
        ("a.tsv", "auto", "text"),
        ("a.yaml", "text", "text"),
        ("a.txt", "markdown", "markdown"),
    ],
)
def test_format_selection(name, format, expected, tmp_path):
    assert select_format(tmp_path / name, format) == expected


@pytest.mark.parametrize("suffix", [".properties", ".yaml", ".pdf", ".xlsx"])
def test_unsupported_format_is_refused_by_name(suffix):
    with pytest.raises(UserError, match=rf"\{suffix} files are not supported.*--format text"):
        translate_string("a", suffix)


def test_plain_text_is_translated_line_by_line(translator):
    assert (
        translate_string("The dog sees a red ball.\n\n", ".txt", translator) == "Der Hund sieht einen roten Ball.\n\n"
    )


def test_input_is_not_overwritten(tmp_path):
    (path := tmp_path / "a.md").write_text("a")
    with pytest.raises(UserError, match="also the input"):
        translate_document(MockTranslator(str.upper), path, path)
    assert path.read_text() == "a"


def test_progress_bar_advances_over_distinct_units(monkeypatch):
    stream, translator = io.StringIO(), MockTranslator(str.upper)
    translator.quiet = False
    monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setattr(documents, "tqdm", partial(tqdm, file=stream, mininterval=0, miniters=1))
    monkeypatch.setattr(documents, "_MIN_CHUNK_UNITS", 400)
    source = "".join(f"a {index % 500}\n\n" for index in range(600))
    assert translate_string(source, ".md", translator) == source.upper()
    assert all(f" {count}/500" in stream.getvalue() for count in (0, 400, 500))


def test_each_parser_is_required_only_by_its_formats():
    code = """
import sys
sys.modules.update(dict.fromkeys(["lxml", "polib", "pyromark"]))
import transformer.cli, transformer.documents.html, transformer.documents.json, transformer.documents.plain_text
from transformer.documents.loader import load_document
load_document(None, "po", None)
"""
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "UserError: The po format requires the package polib" in stderr
