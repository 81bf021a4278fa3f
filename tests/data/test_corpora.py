import bz2
import csv
import gzip
import json
import lzma
import unicodedata

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpus_files import PAIRS, format_csv, format_tmx, format_tsv, normalize_pairs, write_and_read_corpus
from tests.helpers import make_data_config, read_pairs, write_corpus
from transformer import UserError
from transformer.data.corpora import open_corpus
from transformer.data.lines import MAX_LINE_BYTES

VALID_FILES = {
    "c.tsv": format_tsv(PAIRS),
    "c.csv": format_csv([("en", "de"), *PAIRS]),
    "c.jsonl": "".join(json.dumps({"en": s, "de": t}, ensure_ascii=False) + "\n" for s, t in PAIRS),
    "c.json": json.dumps([{"en": s, "de": t} for s, t in PAIRS], ensure_ascii=False, indent=2),
    "c.tmx": format_tmx({"en": source, "de": target} for source, target in PAIRS),
}
TEXT_VARIANTS = {
    "unchanged": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "no final newline": lambda text: text.rstrip("\n"),
    "trailing blank lines": lambda text: text + "\n \n",
    "no-break spaces": lambda text: text.replace("Good morning", "Good\u00a0morning"),
    "nfd": lambda text: unicodedata.normalize("NFD", text),
}


@pytest.mark.parametrize("separator", "\r\x85\u2028\u2029\f\v\x1c")
def test_lf_is_the_only_line_terminator(tmp_path, separator):
    corpus = write_corpus(tmp_path / "c", [(f"a{separator}b", "x"), ("c", "y")])
    assert normalize_pairs(read_pairs(corpus)) == [("a b", "x"), ("c", "y")]


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_line_ending_and_unicode_variants_yield_the_same_pairs(tmp_path, variant):
    corpus = write_corpus(tmp_path / "c", PAIRS)
    (tmp_path / "c.en").write_bytes(TEXT_VARIANTS[variant]((tmp_path / "c.en").read_bytes().decode()).encode())
    assert normalize_pairs(read_pairs(corpus)) == PAIRS
    for name, text in VALID_FILES.items():
        assert write_and_read_corpus(tmp_path, name, TEXT_VARIANTS[variant](text)) == PAIRS


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files_are_read_and_truncated_files_are_rejected(tmp_path, suffix, module):
    for name, text in VALID_FILES.items():
        compressed = module.compress(text.encode())
        assert write_and_read_corpus(tmp_path, name + suffix, compressed) == PAIRS
        with pytest.raises(UserError, match="truncated or corrupt"):
            write_and_read_corpus(tmp_path, name + suffix, compressed[:-9])


def test_line_count_mismatch_is_rejected(tmp_path):
    (tmp_path / "c.en").write_text("a\n" * 524)
    (tmp_path / "c.de").write_text("b\n" * 531)
    with pytest.raises(UserError, match=r"c\.en has 524 lines and .*c\.de has 531"):
        read_pairs(tmp_path / "c")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("one\nzwölf\n".encode("latin-1"), "line 2, byte 3, is not UTF-8"),
        ("one\ntwo\n".encode("utf-16"), "line 1, byte 1, is not UTF-8"),
        ("one\ntwo\n".encode("utf-16-le"), "line 1.*UTF-8"),
        (b"one\rtwo\r", "CR-only"),
        pytest.param(b"a" * (MAX_LINE_BYTES + 1), "line 1, exceeds", id="overlong line"),
    ],
)
def test_invalid_text_file_error_reports_the_location(tmp_path, content, expected_message):
    corpus = write_corpus(tmp_path / "c", [("a", "b")] * 2)
    (tmp_path / "c.de").write_bytes(content)
    with pytest.raises(UserError, match=rf"c\.de.*{expected_message}"):
        read_pairs(corpus)


def test_missing_target_file_error_reports_both_paths(tmp_path):
    (tmp_path / "c.en").write_text("a\n")
    with pytest.raises(UserError, match=r"c\.de.*found only .*c\.en"):
        read_pairs(tmp_path / "c")


def test_unmatched_quote_in_tsv_does_not_consume_following_rows(tmp_path):
    rows = 'en\tde\tcredit\n"Wait\t"Warte\tCC-BY\nGo.\tGeh.\tCC-BY\n"Hi."\t"Hallo."\tCC-BY\n'
    expected = [('"Wait', '"Warte'), ("Go.", "Geh."), ('"Hi."', '"Hallo."')]
    assert write_and_read_corpus(tmp_path, "c.tsv", rows) == expected
    assert write_and_read_corpus(tmp_path, "c.tsv", rows.partition("\n")[2]) == expected


@pytest.mark.parametrize(
    "header",
    [
        None,
        ("en", "de"),
        ("EN", " De "),
        ("en-US", "de_DE"),
        ("English", "German"),
        ("eng", "Deutsch"),
        ("Source", "Target"),
        ("English (US)", "German text"),
        ("text_en", "text_de"),
    ],
)
@pytest.mark.parametrize(("name", "delimiter"), [("c.tsv", "\t"), ("c.csv", ","), ("c.csv", ";"), ("c.csv", "\t")])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_spreadsheet_header_delimiter_and_quoting_are_detected(tmp_path, header, name, delimiter, quoting):
    rows = [*([header] if header else []), PAIRS[0], ("", ""), (), *PAIRS[1:]]
    assert write_and_read_corpus(tmp_path, name, format_csv(rows, delimiter=delimiter, quoting=quoting)) == PAIRS


def test_columns_are_selected_by_header_name_or_number(tmp_path):
    rows = [(7, target, source) for source, target in PAIRS]
    csv_with_title = format_csv([("My corpus",), (), ("id", "de", "en"), *rows])
    assert write_and_read_corpus(tmp_path, "c.csv", csv_with_title) == PAIRS
    assert write_and_read_corpus(tmp_path, "c.csv", format_csv([("id", "b", "a"), *rows]), columns=["a", "b"]) == PAIRS
    assert write_and_read_corpus(tmp_path, "c.csv", format_csv(rows), columns=["3", "2"]) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("c.tsv", "a\tb\nc\td\te\n", "line 2, has 3 columns"),
        ("c.tsv", 'a\tb\n"two\nlines"\tc\n', "line 2, is part of a multi-line cell"),
        ("c.tsv", 'a\tb\nc\t"two\nlines"\n', "line 3, is part of a multi-line cell"),
        ("c.csv", 'en,de\r"a","b"\r', "CR-only"),
        ("c.tsv", "en\tfr\nHi.\tSalut.\n", "(?s)'en' and 'de'.*'fr'"),
        ("c.csv", "Key,Old,New\nmenu.open,Open,Auf\nmenu.close_all,Close,Zu\n", "columns"),
        ("c.en", "one side\n", r"data\.train=.*c$"),
        ("c.tsv", "a;b\nc;d\n", "has one column"),
        ("c.csv", 'en,de\n"open,x\na,b\n', "line 2"),
        ("c.csv", "a,b;c\nd;e,f\n", "ambiguous delimiter"),
        ("c.jsonl", '{"en": "a", "de": "b"}\n{"en": \n', "line 2"),
        ("c.jsonl", '{"en": "a", "fr": "b"}\n', "'fr'"),
        ("c.jsonl", '{"en": ["a"], "de": "b"}\n', "must be strings"),
        pytest.param("c.jsonl", '{"en":' * 150_000, "nested", id="deep json"),
        pytest.param("c.json", "[" * 500_000, "nested", id="deep json array"),
        pytest.param("c.json", '[{"en": "' + "a" * 3_000_000, "exceeds 1,000,000", id="large json record"),
        pytest.param("c.tsv", "a\t" * 2000, "The limit is 1,000", id="wide table"),
        ("c.json", '[{"en": "a", "de": "b"},\n]', "line 2.*trailing comma"),
        ("c.json", '[{"en": "a", "de": "b"},\n{"en": "c", "de": "d"}', "line 2.*Expecting ',' or ']'"),
        ("c.json", '[{"en": "a", "de": "b"}]\n[{"en": "c", "de": "d"}]', "line 2.*data follows the array"),
        ("c.csv", b"PK\x03\x04", "spreadsheet"),
        ("c.tsv", gzip.compress(b"a\tb\n", mtime=0), "add the suffix .gz"),
        ("c.csv", "```csv\nen,de\na,b\n```\n", "code fence"),
        ("c.xml", '<?xml version="1.0"?>\n<resources/>', "root element <resources>"),
        ("c.EN", "one side\n", r"data\.train=.*c$"),
        ("c.deu.sgml", "<seg>a</seg>\n", r"data\.train=.*c$"),
        ("c.parquet", "not parquet", "Parquet"),
        ("c.tmx", "<tmx><body>", "not well-formed"),
        ("c.tmx", format_tmx([{"en": "a", "fr": "b"}]), "'fr'"),
        pytest.param("c.tmx", format_tmx([{"en": "<hi>" * 200 + "</hi>" * 200, "de": "b"}]), "deep", id="deep tmx"),
        ("c.docx", "text", "unknown format"),
        ("c.xml", "", "is empty"),
    ],
)
def test_ambiguous_or_malformed_file_error_reports_the_cause(tmp_path, name, content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        write_and_read_corpus(tmp_path, name, content)


@given(st.lists(st.tuples(*[st.text('ab ,;"\n\t', max_size=8).map("x{}x".format)] * 2), min_size=1, max_size=5))
def test_arbitrary_cells_round_trip_through_csv(tmp_path, pairs):
    # A row with exactly one multi-line cell may be indistinguishable from rows that two stray quotes joined.
    pairs = [(f"{s}\nx", f"{t}\nx") if "\n" in s + t else (s, t) for s, t in pairs]
    assert write_and_read_corpus(tmp_path, "c.csv", format_csv([("en", "de"), *pairs])) == normalize_pairs(pairs)


def test_tmx_supports_utf16_inline_codes_and_any_language_order(tmp_path):
    units = [
        {"DE-de": "Die <bpt i='1'>&lt;b></bpt>Katze<ept i='1'>&lt;/b></ept> &amp; er", "En-uS": "The <hi>cat</hi>"},
        {"en": "alone"},
    ]
    content = format_tmx(units, "UTF-16").encode("utf-16")
    assert write_and_read_corpus(tmp_path, "c.tmx", content) == [("The cat", "Die Katze & er"), ("alone", "")]


def test_tmx_rejects_external_entities(tmp_path):
    (tmp_path / "secret").write_text("secret")
    doctype = f'<!DOCTYPE tmx [<!ENTITY x SYSTEM "file://{tmp_path}/secret">]><tmx'
    with pytest.raises(UserError, match="entity"):
        write_and_read_corpus(tmp_path, "c.tmx", format_tmx([{"en": "&x;", "de": "b"}]).replace("<tmx", doctype))


def test_sgml_accepts_unescaped_characters_and_rejects_unclosed_segments(tmp_path):
    document = '<srcset><doc docid="1">\n<p><seg id="1">{}</seg>\n<SEG id=2></SEG><seg id="3">{}</seg></doc></srcset>'
    (tmp_path / "test-src.en.sgm").write_text(document.format("AT&T: 1 < 2", "R&amp;D\nlab &copy"))
    (tmp_path / "test-ref.de.sgm").write_text(document.format("a", "b"))
    assert read_pairs(tmp_path / "test") == [("AT&T: 1 < 2", "a"), ("", ""), ("R&D lab &copy", "b")]
    (tmp_path / "test-ref.de.sgm").write_text(document.replace("</seg>", "", 1))
    with pytest.raises(UserError, match="segment 1 is missing"):
        read_pairs(tmp_path / "test")


@pytest.mark.parametrize("nested", [False, True])
def test_hugging_face_datasets_load_with_flat_or_nested_schema(tmp_path, nested):
    import datasets

    rows = [{"en": "a\nb\tc", "de": "x"}, {"en": "d", "de": None}]
    dataset = datasets.Dataset.from_list([{"translation": row} for row in rows] if nested else rows)
    dataset.to_parquet(tmp_path / "hub/train.parquet")
    dataset.select([0]).to_parquet(tmp_path / "hub/validation.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    for corpus in [{"hub": str(tmp_path / "hub")}, tmp_path / "saved", tmp_path / "hub/train.parquet"]:
        assert normalize_pairs(read_pairs(corpus)) == [("a b c", "x"), ("d", "")]
    assert len(read_pairs({"hub": str(tmp_path / "hub"), "split": "validation"})) == 1
    with pytest.raises(UserError, match="cannot load split 'nope'"):
        read_pairs({"hub": str(tmp_path / "hub"), "split": "nope"})


def test_dataset_with_json_typed_translations_yields_pairs(tmp_path):
    import datasets

    rows = [{"en": "Yes.", "de": "Ja.", "fr": "Oui."}, {"en": "Thanks.", "de": "Danke."}, {"en": "Bye."}]
    features = datasets.Features({"translation": datasets.Json()})
    dataset = datasets.Dataset.from_list([{"translation": row} for row in rows], features=features)
    dataset.to_parquet(tmp_path / "hub/train.parquet")
    for corpus in [{"hub": str(tmp_path / "hub")}, tmp_path / "hub/train.parquet"]:
        assert read_pairs(corpus) == [("Yes.", "Ja."), ("Thanks.", "Danke."), ("Bye.", "")]


def test_dataset_errors_name_the_missing_split_and_the_loading_script(tmp_path):
    (tmp_path / "train-only").mkdir()
    (tmp_path / "train-only/train.jsonl").write_text(VALID_FILES["c.jsonl"], encoding="utf-8")
    config = make_data_config({"hub": str(tmp_path / "train-only")})
    with pytest.raises(UserError, match=r"\['train'\].*no such split.*omit data\.valid"):
        open_corpus(config.train[0], config, "valid")
    (tmp_path / "scripted").mkdir()
    (tmp_path / "scripted/scripted.py").write_text("")
    with pytest.raises(UserError, match=r"loading script.*revision: refs/convert/parquet"):
        read_pairs({"hub": str(tmp_path / "scripted")})


def test_revision_selects_the_version_of_a_hub_dataset(monkeypatch):
    import datasets

    versions = {None: {"en": "Old.", "de": "Alt."}, "v2": {"en": "New.", "de": "Neu."}}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, split, revision: datasets.Dataset.from_list([versions[revision]])
    )
    assert read_pairs({"hub": "owner/name", "revision": "v2"}) == [("New.", "Neu.")]


@pytest.mark.parametrize("name", VALID_FILES)
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_encoding_key_reads_other_encodings_and_errors_name_it(tmp_path, name, encoding):
    content = VALID_FILES[name].encode(encoding)
    assert write_and_read_corpus(tmp_path, name, content, encoding=encoding) == PAIRS
    if (name, encoding) != ("c.tmx", "utf-16"):
        with pytest.raises(UserError, match="corpus key `encoding`"):
            write_and_read_corpus(tmp_path, name, content)


def test_encoding_key_applies_to_both_files_and_keeps_lf_as_the_only_terminator(tmp_path):
    (tmp_path / "c.en").write_bytes(("a\u2028b\rc\r\n" * 5000).encode("utf-16"))
    (tmp_path / "c.de").write_bytes(("größer\n" * 5000).encode("utf-16"))
    assert read_pairs({"path": str(tmp_path / "c"), "encoding": "utf-16"}) == [("a\u2028b\rc", "größer")] * 5000
    with pytest.raises(UserError, match=r"c\.en is not ascii"):
        read_pairs({"path": str(tmp_path / "c"), "encoding": "ascii"})


@pytest.mark.parametrize(
    ("name", "content_name"),
    [("c.txt", "c.csv"), ("c.tsv", "c.jsonl"), ("c.xml", "c.tmx"), ("c", "c.json"), ("c.csv", "c.tmx")],
)
def test_format_is_detected_from_the_content(tmp_path, name, content_name):
    assert write_and_read_corpus(tmp_path, name, VALID_FILES[content_name]) == PAIRS


def test_json_array_is_streamed_across_buffer_boundaries(tmp_path):
    pairs = [(f"Sentence {index}. " * 100, f"Satz {index}. " * 100) for index in range(2000)]
    text = json.dumps([{"translation": {"en": source, "de": target}} for source, target in pairs])
    assert write_and_read_corpus(tmp_path, "c.json", text) == normalize_pairs(pairs)


@pytest.mark.parametrize(
    ("source_name", "target_name", "source_lang"),
    [
        ("c.eng", "c.deu", "en"),
        ("c.en", "c.de", "EN"),
        ("c.EN", "c.German.txt", "eng"),
        ("c.en-US", "c.de_DE", "en"),
        ("c-src.en.sgml", "c-ref.de.sgml", "en"),
    ],
)
def test_prefix_finds_files_by_any_name_of_the_language(tmp_path, source_name, target_name, source_lang):
    for side, name in enumerate([source_name, target_name]):
        template = "<seg>{}</seg>\n" if name.endswith(".sgml") else "{}\n"
        (tmp_path / name).write_text("".join(template.format(pair[side]) for pair in PAIRS), encoding="utf-8")
    for unrelated_name in ("c.fra", "c.de-en.txt", "c2.en", "c.tok.de"):
        (tmp_path / unrelated_name).write_text("unrelated\n")
    assert read_pairs(tmp_path / "c", source_lang=source_lang) == PAIRS


def test_prefix_that_matches_two_variants_is_rejected(tmp_path):
    write_corpus(tmp_path / "c", [("a", "b", "c")], ("en", "de-AT", "de-CH"))
    with pytest.raises(UserError, match=r"several files.*c\.de-AT, .*c\.de-CH"):
        read_pairs(tmp_path / "c")


@pytest.mark.parametrize(
    ("template", "kind"),
    [("{}", "row numbers"), ("https://example.org/{}", "URLs"), ("deu", "language codes"), ("<p id='{}'/>", "markup")],
)
def test_side_that_is_metadata_is_rejected_unless_columns_confirms_it(tmp_path, template, kind):
    pairs = [("A dog runs.", template.format(index)) for index in range(5)]
    records = "".join(json.dumps({"en": source, "de": target}) + "\n" for source, target in pairs)
    with pytest.raises(UserError, match=f"(?s)target side consists of {kind}.*'A dog runs.'"):
        read_pairs(write_corpus(tmp_path / "c", pairs))
    with pytest.raises(UserError, match=f"target side consists of {kind}"):
        write_and_read_corpus(tmp_path, "c.jsonl", records)
    assert write_and_read_corpus(tmp_path, "c.jsonl", records, columns=["en", "de"]) == pairs


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([("4711", "1174"), ("23", "32"), ("905", "509")], id="digit reversal"),
        pytest.param([(f"{index}", f"{index}") for index in range(300)] + PAIRS * 20, id="sorted corpus"),
        pytest.param([("<title>Home</title>", "<title>Start</title>"), ("<url>a</url>", "<url>a</url>")], id="tags"),
        pytest.param([('{"a": "Yes"}', '{"a": "Ja"}'), ("No", "Nein")], id="json as text"),
        pytest.param([("it", "es"), ("you", "du"), ("yes", "ja")], id="short words"),
    ],
)
def test_unusual_text_in_two_files_is_read_unchanged(tmp_path, pairs):
    assert read_pairs(write_corpus(tmp_path / "c", pairs)) == pairs


def test_fingerprint_changes_only_with_the_interpretation_of_a_file(tmp_path):
    content = b"Hello.\tHallo.\n"

    def compute_fingerprint(name, encoding=None):
        (tmp_path / name).write_bytes(content)
        config = make_data_config({"path": str(tmp_path / name), "encoding": encoding})
        return open_corpus(config.train[0], config, "train").compute_fingerprint()

    released_fingerprint = xxhash.xxh3_128_hexdigest(content + b"\x0014.tsv")
    assert compute_fingerprint("c.tsv") == compute_fingerprint("c.en-de.tsv") == released_fingerprint
    assert len({released_fingerprint, compute_fingerprint("c.de-en.tsv"), compute_fingerprint("c.tsv", "cp1252")}) == 3
