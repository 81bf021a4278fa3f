"""What a translation must preserve of its source, whatever the model outputs."""

import json
import re
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import run_cli
from tests.translation.mocks import make_mock_translator
from transformer.text.names import STORED_HASH_SHIFT, hash_word
from transformer.translation import results

FAULTY_MODELS = [
    lambda text: "Der Hund schläft.",
    lambda text: f"{text} {text}",
    lambda text: re.sub(r"\d", "7", text),
    lambda text: text.lower(),
    lambda text: text[::-1],
]
VERBATIM_ITEMS = [
    *["¥400", "東京", "Спасибо", "4821-7730-1155-9024", "6.0.1", "2027-03-15", "A320", "iPhone"],
    *["/etc/nginx/nginx.conf", "filters.xml", "~/.config/app/", r"C:\Program Files\App\a.exe", "tm/auto/", "*.tmx"],
    *["@green_house", "@tom@example.social", "#summer", "%%", "<%= name %>", ":name", "$count$", "max_steps"],
    *['<code class="f">/glossary/</code>', '<span translate="no">Red <b>House</b></span>', "--dry-run"],
]


def translate_line(line, translate_text=lambda text: text, **options):
    [result] = make_mock_translator(translate_text, **options).stream_results([line])
    return result


def reverse_words(text):
    return re.sub(r"[A-Za-z]{2,}", lambda match: match[0][::-1], text)


@pytest.mark.parametrize("item", VERBATIM_ITEMS)
def test_item_survives_faulty_models_and_the_demo_model(item, translator):
    line = f"The dog sees {item} and a cat."
    assert translate_line(line).text == line
    assert translate_line(line, reverse_words).text == f"ehT god sees {item} dna a tac."
    for output in [*(translate_line(line, model).text for model in FAULTY_MODELS), *translator.translate([line])]:
        assert item in output


@given(st.lists(st.sampled_from([*VERBATIM_ITEMS, "dog", "X", "Y Z Q K W V J X", "sees,"]), max_size=12), st.data())
def test_any_number_of_items_survives(words, data):
    line = " ".join(["a dog", *words])
    assert translate_line(line).text == line
    output = translate_line(line, data.draw(st.sampled_from(FAULTY_MODELS))).text
    assert all(output.count(word) >= words.count(word) for word in set(words) & set(VERBATIM_ITEMS))


@pytest.mark.parametrize("line", ["Спасибо.", "IV", "filters.xml", "<k1>C</k1><k2>S</k2>", "東京 2027"])
def test_line_without_known_words_is_copied(line):
    assert translate_line(line, lambda text: "Ein Satz.").text == line


@pytest.mark.parametrize(
    ("line", "model_input", "expected"),
    [
        ("It&#39;s cold and I don&#39;t have a coat.", "It's cold and I don't have a coat.", None),
        ("&quot;The b&auml;r&#x21;&quot; he said.", '"The bär X" he said.', '"The bär &#x21;" he said.'),
        ("A caf&eacute; opens.", "A X opens.", "A café opens."),
        ("See https://a.org/&#39;x &amp; me.", "See X Y me.", "See https://a.org/&#39;x &amp; me."),
    ],
)
def test_entities_of_letters_and_quotes_are_translated_as_plain_characters(line, model_input, expected):
    translator = make_mock_translator()
    assert translator.translate([line]) == [expected or model_input]
    assert translator.backend.source_texts == [model_input]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (r"The dog\nthe cat", r"ehT god\neht tac"),
        ("The [url=https://a.org]dog[/url] runs", "ehT [url=https://a.org]god[/url] snur"),
        ("The **red** dog and _my_ cat", "ehT **der** god dna _ym_ tac"),
        ("built in 1990<sup>3</sup> by", "tliub ni 1990<sup>3</sup> yb"),
        ("It has 20 m<sup>2</sup>.", "tI sah 20 m<sup>2</sup>."),
        ("My dog<sup>3</sup> runs", "yM god<sup>3</sup> snur"),
        ("{count, plural, one {{n} post} other {{n} posts}}", "{count, plural, one {{n} tsop} other {{n} stsop}}"),
        (
            "{a} saw {g, select, male {his {n, plural, offset:1 =0 {} other {# dogs}}} other {#1 cat}} here",
            "{a} was {g, select, male {sih {n, plural, offset:1 =0 {} other {# sgod}}} other {#1 tac}} ereh",
        ),
    ],
)
def test_words_between_marks_are_translated(line, expected):
    assert translate_line(line, reverse_words).text == expected


def test_model_cannot_add_syntax_to_markup():
    assert translate_line("{n, plural, other {a dog}}", lambda text: "ein } Hund").text.endswith("{ein Hund}}")
    assert translate_line("<p>A dog</p>", lambda text: "A <i>dog & < cat").text == "<p>A dog cat</p>"


def test_title_is_not_split_at_a_sentence_initial_bigram(monkeypatch):
    translator = make_mock_translator()
    monkeypatch.setattr(translator.tokenizer, "sentence_starts", {"Man and", "The Old", "It is"})
    translator.translate(["I read The Old Man and the Sea.", "I read a book It is good."])
    assert translator.backend.source_texts == ["I read The Old Man and the Sea.", "I read a book", "It is good."]


@pytest.mark.parametrize(
    ("line", "output", "expected"),
    [
        ("Save file", "Datei speichern.", "Datei speichern"),
        ("File name:", "Dateiname.", "Dateiname:"),
        ("Open {name}", "X öffnen.", "{name} öffnen"),
        ("Save file.", "Datei speichern.", "Datei speichern."),
        ("For example", "z.B.", "z.B."),
        ("Loading", "Lädt...", "Lädt..."),
    ],
)
def test_final_punctuation_follows_the_source(line, output, expected):
    assert translate_line(line, lambda text: output).text == expected


@pytest.mark.parametrize(
    ("source", "output", "is_accepted"),
    [
        ("1,234.50", "1.234,50", True),
        ("1,500", "1500", True),
        ("12,000", "12 000", True),
        ("10:30", "10.30", True),
        ("5 p.m", "17 Uhr", True),
        ("$40", "40 Dollar", True),
        ("20 million", "2000万", True),
        ("42", "４２", True),
        ("1.5", "15", False),
        ("5", "17", False),
        ("7730", "77730", False),
        ("007", "7", False),
        ("$40", "40 Euro", False),
        ("9/11", "9/111", False),
        ("3 or 3", "3", False),
    ],
)
def test_number_may_change_its_format_but_not_its_value(source, output, is_accepted):
    result = translate_line(f"It is {source} now.", lambda text: text if "X" in text else f"Es ist {output} jetzt.")
    assert result.text == (f"Es ist {output} jetzt." if is_accepted else f"It is {source} now.")
    assert result.warnings == ()


def test_copied_and_masked_numbers_get_the_separators_of_the_target_language():
    for model in (str, lambda text: text.replace("5", "")):
        assert translate_line("It is 1,500.25 in part 3.5.", model).text == "It is 1.500,25 in part 3.5."


def test_valid_hypothesis_is_preferred_to_decoding_again():
    translator = make_mock_translator(lambda text: ("Es sind 13 Hunde.", "12 Hunde Hunde.", "Es sind 12 Hunde."))
    assert translator.translate(["There are 12 dogs."]) == ["Es sind 12 Hunde."]
    assert len(translator.backend.source_texts) == 1


def test_unrepaired_faults_are_reported_for_their_line():
    outputs = {"A dog runs.": "Ein Hund läuft.", "Buy 12.": "Kaufe 12 oder 99."}
    translator = make_mock_translator(lambda text: outputs.get(text, "Er hat Hunde."))
    inserted, clean, extra = translator.stream_results(["He has 12 dogs.", *outputs])
    assert Counter(inserted.text[:-1].split()) == Counter(["Er", "hat", "12", "Hunde"])
    assert inserted.warnings == (results.INSERTION_WARNING.format("number"),)
    assert (clean.warnings, extra.warnings) == ((), (results.EXTRA_NUMBER_WARNING,))


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("A city.", "Eine Stadt Stadt.", "Eine Stadt."),
        ("A city.", "In der Stadt, der Stadt, der Stadt.", "In der Stadt."),
        ("A city.", "Die Hauptptptptstadt.", "Die Hauptstadt."),
        ("A city.", "これは町ですこれは町です。", "これは町です。"),
        ("Very very good.", "Sehr gutes gutes.", None),
        ("A woman.", "Die Frau, die die Katze sieht.", None),
        ("Those who can.", "Alle, die können, können gehen.", None),
    ],
)
def test_loop_is_removed_unless_it_is_in_the_source_or_may_be_grammatical(source, output, expected):
    assert translate_line(source, lambda text: output).text == (expected or output)


def test_disabled_checks_leave_the_output_unchanged_except_for_protected_spans():
    result = translate_line("Say 55 to {name}", lambda text: "Say five five to X.", checks=False)
    assert (result.text, result.warnings) == ("Say five five to {name}.", ())


def test_reduplication_is_kept_in_languages_that_inflect_by_it():
    assert translate_line("Children.", lambda text: "Para anak-anak.", target_lang="id").text == "Para anak-anak."


def test_capitalized_word_is_a_name_unless_the_corpus_translates_it():
    line, hashes = "Dogs saw Jan Okamura on Monday.", torch.tensor([hash_word("Monday") >> STORED_HASH_SHIFT])
    output = "Hunde sahen Jan Okamamur am Montag."
    corrected = translate_line(line, lambda text: output, translated_words=hashes)
    assert (corrected.text, corrected.warnings) == ("Hunde sahen Jan Okamura am Montag.", ())
    inserted = translate_line(line, lambda text: "Hund sah Jan am Montag.", translated_words=hashes)
    assert inserted.text == "Hund sah Jan Okamura am Montag."
    assert inserted.warnings == (results.INSERTION_WARNING.format("name"),)
    assert translate_line(line, lambda text: output).text == output


def test_json_output_has_text_score_warnings_and_alignment(demo_run, translator):
    lines = ["- The dog sees a <b>red</b> ball. The cat sleeps.", "", "The dog sees filters.xml."]
    output = run_cli("translate", demo_run, "--json", "--precision", "fp32", "--", *lines).stdout
    records = list(map(json.loads, output.splitlines()))
    assert [record["text"] for record in records] == translator.translate(lines)
    assert records[0]["text"] == "- Der Hund sieht einen <b>roten</b> Ball. Die Katze schläft."
    assert records[0]["score"] == pytest.approx(next(translator.n_best(lines, 1))[0].score, abs=1e-4)
    assert all([index, index] in records[0]["alignment"] for index in (0, 2, 3, 5, 6, 8, 9))
    assert records[1] == {"text": "", "score": 0.0, "warnings": [], "alignment": []}
    assert records[2]["warnings"] == list(next(translator.stream_results(lines[2:])).warnings)
    assert "cannot be combined" in run_cli("translate", demo_run, "--json", "--n-best", 2, "A dog.").stderr


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("open a@b.org , then wait .", "öffne X X , dann warte X .", "öffne a@b.org , dann warte ."),
        ("open a@b.org, then wait.", "öffne X X, dann warte X.", "öffne a@b.org, dann warte."),
        ("i learned this :", "ich lernte das .", "ich lernte das :"),
        ("i learned this:", "ich lernte das.", "ich lernte das:"),
    ],
)
def test_repairs_keep_the_spacing_of_tokenized_and_of_raw_text(source, output, expected):
    assert make_mock_translator(lambda text: output).translate([source]) == [expected]
