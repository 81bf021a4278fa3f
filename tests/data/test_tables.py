import json
from unittest import mock

import pytest

from tests.data.corpus_files import PAIRS, format_csv, format_tsv, normalize_pairs, write_and_read_corpus
from tests.helpers import read_pairs
from transformer import UserError
from transformer.data.readers import delimited, table_layout

GREETINGS = [("Hello.", "Hallo."), ("Good night.", "Gute Nacht."), ("See you soon!", "Bis bald!")]


@pytest.mark.parametrize(
    ("header", "target_lang"),
    [
        (("id", "english", "indonesian"), "id"),
        (("id", "en", "id"), "id"),
        (("ID", "source", "target"), "id"),
        (("No", "English", "Norwegian"), "no"),
        (("Nr.", "Englisch", "Deutsch"), "de"),
        (("#", "inglese", "italiano"), "it"),
    ],
)
@pytest.mark.parametrize("delimiter", ",;")
def test_row_number_column_is_not_mistaken_for_a_language(tmp_path, header, target_lang, delimiter):
    content = format_csv([header, (1, "Good morning", "Selamat pagi")], delimiter=delimiter)
    pairs = write_and_read_corpus(tmp_path, "c.csv", content, target_lang=target_lang)
    assert pairs == [("Good morning", "Selamat pagi")]


@pytest.mark.parametrize("row_id", [1, "greeting"])
def test_id_field_of_a_record_is_not_mistaken_for_indonesian(tmp_path, row_id):
    content = json.dumps({"id": row_id, "english": "Good morning", "indonesian": "Selamat pagi"})
    assert write_and_read_corpus(tmp_path, "c.jsonl", content, target_lang="id") == [("Good morning", "Selamat pagi")]


def test_id_column_is_indonesian_if_it_holds_the_text(tmp_path):
    content = "sentence_id,en,id\n1,Good morning,Selamat pagi\n"
    assert write_and_read_corpus(tmp_path, "c.csv", content, target_lang="id") == [("Good morning", "Selamat pagi")]
    with pytest.raises(UserError, match="target side consists of numbers"):
        write_and_read_corpus(tmp_path, "c.csv", "id,en,bahasa\n1,Good morning,Selamat pagi\n", target_lang="id")


@pytest.mark.parametrize(
    ("name", "is_reversed"),
    [
        ("news-commentary-v18.de-en.tsv", True),
        ("deu_eng.txt", True),
        ("de-DE_en-US.tsv", True),
        ("de2en.tsv", True),
        ("newstest2014-deen.tsv", False),  # WMT uses this name for both directions
        ("Sentence pairs in German-English - 2024-01-01.tsv", True),
        ("europarl-v10.en-de.tsv", False),
        ("de.glossary.en.tsv", False),
        ("deu.txt", False),
    ],
)
def test_headerless_table_follows_the_language_order_in_the_file_name(tmp_path, name, is_reversed):
    rows = [pair[::-1] if is_reversed else pair for pair in PAIRS]
    assert write_and_read_corpus(tmp_path, name, format_tsv(rows)) == PAIRS


def test_header_and_columns_take_precedence_over_the_file_name(tmp_path):
    assert write_and_read_corpus(tmp_path, "c.de-en.tsv", format_tsv([("en", "de"), *PAIRS])) == PAIRS
    assert write_and_read_corpus(tmp_path, "c.de-en.tsv", format_tsv(PAIRS), columns=["1", "2"]) == PAIRS
    with pytest.raises(UserError, match="both orders"):
        write_and_read_corpus(tmp_path, "de-en.tuned.en-de.tsv", format_tsv(PAIRS))


@pytest.mark.parametrize(
    "template",
    [
        "eng\tdeu\t{en}\t{de}",
        "deu\teng\t{de}\t{en}",
        "1{n}\t{en}\t4{n}\t{de}",
        "1{n}\tdeu\t{de}\t4{n}\teng\t{en}",
        "http://a/{n}\thttp://b/{n}\t{en}\t{de}",
        "1.0{n}\t{en}\t{de}",
        "{en}\t{de}\tCC-BY 2.0 (France) Attribution: tatoeba.org #{n}",
        '{n}\t"{en}"\t"{de}"',
    ],
)
@pytest.mark.parametrize("row_count", [1, 3])
def test_headerless_table_yields_its_two_text_columns(tmp_path, template, row_count):
    pairs = GREETINGS[:row_count]
    content = "".join(template.format(en=en, de=de, n=n) + "\n" for n, (en, de) in enumerate(pairs))
    assert write_and_read_corpus(tmp_path, "c.tsv", content) == pairs


def test_category_column_is_skipped(tmp_path):
    assert write_and_read_corpus(tmp_path, "c.tsv", format_tsv(("small talk", *x) for x in GREETINGS)) == GREETINGS


def test_language_code_columns_apply_to_each_row(tmp_path):
    rows = [("eng", "deu", "Yes.", "Ja."), ("deu", "eng", "Danke.", "Thanks."), ("eng", "fra", "Bye.", "Salut.")]
    expected = [("Yes.", "Ja."), ("Thanks.", "Danke."), ("Bye.", "")]
    assert write_and_read_corpus(tmp_path, "c.tsv", format_tsv(rows)) == expected


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ([(1, "Hello.", "Salut.", "Hallo.")], r"column 1 \(numbers\): '1'.*column 4 \(text\): 'Hallo\.'"),
        ([("http://a/x", "Hello.")], r"column 1 \(URLs\)"),
        ([("greeting", "Hello.", "Hallo."), ("farewell", "Bye.", "Ade.")], "'greeting', 'farewell'"),
        ([("eng", "fra", "Hello.", "Salut.")] * 2, r"column 2 \(language codes\): 'fra'"),
        ([("de", "Hallo.", "Hello."), ("de", "Ja.", "Yes.")], r"column 1 \(language codes\)"),
        ([("French", "Spanish"), ("Salut.", "Hola.")], "'French'"),
    ],
)
def test_ambiguous_table_error_shows_the_columns(tmp_path, rows, expected_message):
    with pytest.raises(UserError, match=f"(?s)cannot identify the columns.*{expected_message}"):
        write_and_read_corpus(tmp_path, "c.tsv", format_tsv(rows))


@pytest.mark.parametrize("separator", ",;")
def test_excel_tab_export_is_unquoted(tmp_path, separator):
    rows = [*GREETINGS * 100, ("I know that it rains.", f'"Ich weiß{separator} dass es regnet."'), ('"""Hi."""', "Hi.")]
    expected = [("I know that it rains.", f"Ich weiß{separator} dass es regnet."), ('"Hi."', "Hi.")]
    assert write_and_read_corpus(tmp_path, "c.txt", format_tsv(rows))[-2:] == expected


@pytest.mark.parametrize("other_pair", [("Yes, sure.", "Ja."), ('"Yes."', "Ja."), ('Say "yes".', "Sag ja.")])
def test_quotes_are_text_if_another_row_contradicts_excel_quoting(tmp_path, other_pair):
    pairs = [('"Wait, Tom."', '"Warte, Tom."'), *GREETINGS * 100, other_pair]
    assert write_and_read_corpus(tmp_path, "c.tsv", format_tsv(pairs)) == pairs


@pytest.mark.parametrize("row_count", [0, 3, 600])
@pytest.mark.parametrize("last_row", ['A monitor of 27",Ein Monitor', 'A monitor,Ein Monitor mit 27"'])
def test_csv_rows_between_two_stray_quotes_are_reported(tmp_path, row_count, last_row):
    content = 'en,de\nYes.,Ja.\n"Wait,Warte\n' + "Go on.,Weiter.\n" * row_count + last_row
    with pytest.raises(UserError, match=f"line 3: a quote opens a cell .* up to line {row_count + 4}"):
        write_and_read_corpus(tmp_path, "c.csv", content)


def test_multi_line_csv_cells_are_accepted(tmp_path):
    pairs = [("Dear Tom,\nthanks, and bye", "Danke, Tom"), ("Yes", "Ja,\nsicher"), ("Line.\n" * 80, "Zeile.\n" * 80)]
    assert write_and_read_corpus(tmp_path, "c.csv", format_csv([("en", "de"), *pairs])) == normalize_pairs(pairs)
    numbered_rows = [("id", "en", "de"), *((7, *pair) for pair in pairs)]
    assert write_and_read_corpus(tmp_path, "c.csv", format_csv(numbered_rows)) == normalize_pairs(pairs)


def test_title_row_of_a_headerless_table_is_reported(tmp_path):
    with mock.patch.object(table_layout.logger, "warning") as log_warning:
        pairs = write_and_read_corpus(tmp_path, "c.tsv", format_tsv([("My corpus", ""), *PAIRS]))
    assert pairs == [("My corpus", ""), *PAIRS] and "If it is a title" in log_warning.call_args.args[0]


def test_language_names_below_pairs_are_ambiguous(tmp_path):
    pairs = [("Open", "Öffnen"), ("Close", "Schließen"), ("English", "Deutsch"), ("Help", "Hilfe")]
    path = tmp_path / "strings.tsv"
    path.write_text(format_tsv(pairs), encoding="utf-8")
    with pytest.raises(UserError, match=r"row 3.*could be a header or a pair"):
        read_pairs(path)
    assert read_pairs({"path": str(path), "columns": ["1", "2"]}) == pairs
    assert read_pairs({"path": str(path), "columns": ["English", "Deutsch"]}) == pairs[3:]


def test_inferred_excel_quoting_is_reported(tmp_path):
    with mock.patch.object(delimited.logger, "warning") as log_warning:
        write_and_read_corpus(tmp_path, "c.tsv", '"Hello, Tom."\t"Hallo, Tom."\nYes.\tJa.\n')
    assert "Excel" in log_warning.call_args.args[0]
