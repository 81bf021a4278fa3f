import json
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import run_cli
from tests.translation.mocks import make_mock_translator
from tests.translation.test_tags import make_unit
from transformer import Translator, UserError
from transformer.text.glossary import Glossary, count_term
from transformer.text.memory import TranslationMemory
from transformer.translation import resources

TERMS = {"air": "Luft", "air strike": "Luftangriff", "strike force": "Truppe", "Judge": "Richter", "Red Hat": "Red Hat"}
TERMS |= {"C++": "C++", "東京": "Tokio", "東京都": "Präfektur Tokio", "driver's seat": "Fahrersitz"}


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("An air strike hit.", ["Luftangriff"]),
        ("Air is in the chair and airs.", ["Luft"]),
        ("He flies Air France.", []),
        ('He said: "Air strike!"', ["Luftangriff"]),
        ("judge Li and a judge", ["Richter"]),
        ("an air strike force", ["Luft", "Truppe"]),
        ("C++ or C on Red Hat", ["C++", "Red Hat"]),
        ("私は東京都と東京に住む", ["Präfektur Tokio", "Tokio"]),
        ("the driver’s seat", ["Fahrersitz"]),
    ],
)
def test_terms_match_whole_words_longest_first(sentence, expected):
    assert [term.target for term in Glossary(TERMS.items()).find_terms(sentence)] == expected


@given(st.sets(st.text("ab", min_size=1, max_size=3), min_size=1), st.text("ab ,-", max_size=30))
def test_single_word_terms_match_like_a_regular_expression(terms, sentence):
    matches = Glossary((term, "x") for term in terms).find_terms(sentence)
    expected = re.finditer(rf"\b(?:{'|'.join(terms)})\b", sentence)
    assert [(match.start, match.end) for match in matches] == [match.span() for match in expected]


@pytest.mark.parametrize(
    ("term", "text", "language", "expected"),
    [
        ("soziale Medien", "In sozialen Medien. Soziale Medien!", "de", 2),
        ("Handel", "des Handels, die Handelskammer, wir handeln", "de", 1),
        ("Boje", "Bojeje Bojest Bojen", "de", 1),
        ("Ton", "zwei Tonnen", "de", 0),
        ("книга", "читаю книгу", "ru", 1),
        ("東京", "私は東京に住む", "ja", 1),
        ("Hat", "Hats hat Hat", None, 1),
    ],
)
def test_inflected_forms_count_as_the_term(term, text, language, expected):
    assert count_term(term, text, language) == expected


@pytest.mark.parametrize(
    ("translate_text", "expected"),
    [
        (lambda text: text.replace("angriff", "angriffe"), "An <b>Luftangriffe</b> hit Red Hat."),
        (lambda text: re.sub("Luft|Red", "", text), "An <b>Luftangriff</b> hit Red Hat."),
    ],
)
def test_model_may_inflect_a_term_but_not_lose_it(translate_text, expected):
    translator = make_mock_translator(translate_text, glossary=Glossary(TERMS.items()))
    assert translator.translate(["An <b>air strike</b> hit Red Hat."]) == [expected]


def test_terms_apply_in_all_caps_and_at_a_sentence_start_but_not_in_protected_spans():
    translator = make_mock_translator(lambda text: text.replace("st", ""), glossary=Glossary([("strong", "stark")]))
    lines = ["A STRONG DOG", "Strong dogs run.", "See strong.txt"]
    assert translator.translate(lines) == ["A STARK DOG", "Stark dogs run.", "See strong.txt"]


def test_memory_matches_lines_and_sentences_exactly():
    pairs = {"Save  it": "Speichern.", "One. Two.": "Eins, zwei.", "Buy 12 <b>now</b>.": "<b>Jetzt</b> kaufen."}
    pairs |= {"Tom runs at %s.": "Um %s läuft Tom.", "It&#39;s": "Es\nist", "Empty": ""}
    translator = make_mock_translator(memory=TranslationMemory([("Save it", "Alt"), *pairs.items()]))
    expected = {
        " Save it ": " Speichern. ",
        "save it": "save it",
        "One. Two.": "Eins, zwei.",
        "<p>Hello. Buy 12 <b>now</b>.</p>": "<p>Hello. <b>Jetzt</b> kaufen.</p>",
        "<i>Tom</i> runs at %s.": "Um %s läuft <i>Tom</i>.",
        "It&#39;s": "Es ist",
        "Empty": "Empty",
    }
    assert translator.translate(list(expected)) == list(expected.values())
    assert translator.backend.source_texts == ["save it", "Hello.", "Empty"]


def test_memory_match_of_a_unit_must_have_its_spans():
    pairs = [("A <e0>dog</e0>", "<e0>Hund</e0>!"), ("A <e0>cat</e0>", "</e0>Katze<e0>"), ("Tom ran. Go.", "Los, Tom!")]
    units = map(make_unit, ["A <e0>dog</e0>", "A <e0>cat</e0>", "<e0>Tom</e0> ran. Go."])
    translations = make_mock_translator(memory=TranslationMemory(pairs)).translate_units(units)
    expected = [(0, "Hund", 1, "!"), ("A ", 0, "cat", 1), ("Los, ", 0, "Tom", 1, "!")]
    assert [translation.parts for translation in translations] == expected


def test_commands_read_glossary_and_memory_files(demo_run, tmp_path):
    (glossary := tmp_path / "terms.csv").write_text(
        "German;English;Note\r\nDackel;dog;x\r\nKöter;dog;\r\n", "utf-8-sig"
    )
    (memory := tmp_path / "memory.tsv").write_text("en\tde\nThe dog sleeps.\tDer Dackel pennt.\nHi.\tHallo.\n")
    result = run_cli(
        "translate", demo_run, "--glossary", glossary, "--memory", memory, "The dog sleeps.", "A dog runs."
    )
    assert result.stdout.startswith("Der Dackel pennt.\n") and result.stdout.count("Dackel") == 2
    assert "1 pairs whose source term already has another translation" in result.stderr

    (hypothesis := tmp_path / "system.de").write_text("Der Hund schläft.\nHallo.\n")
    arguments = ["--corpus", memory, "--hypothesis", hypothesis, "--glossary", glossary]
    records = map(json.loads, run_cli("evaluate", demo_run, *arguments, "--json").stdout.splitlines())
    assert [(x["term_count"], x["terms_used"], x["term_use"]) for x in records] == [(1, 0, 0), (1, 1, 100)]
    (glossary := tmp_path / "terms.tsv").write_text("en\tde\ndog\tHund\n")
    assert "Term use 100.0%  1 of 1" in run_cli("evaluate", *arguments[:-1], glossary, "--lang", "de").stdout


def test_python_api_takes_mappings_and_survives_pickling(demo_run):
    translator = Translator.load(demo_run, glossary={"dog": "Dackel"}, memory=[("Hi.", "Servus.")])
    greeting, sentence = pickle.loads(pickle.dumps(translator)).translate(["Hi.", "A dog runs."])
    assert greeting == "Servus." and "Dackel" in sentence


def test_invalid_glossary_is_refused(demo_run, tmp_path, monkeypatch):
    (path := tmp_path / "terms.tsv").write_text("en\tde\n")
    with pytest.raises(UserError, match="has no pair in en and de"):
        Translator.load(demo_run, glossary=path)
    with pytest.raises(TypeError, match="item 1 of the glossary"):
        Translator.load(demo_run, glossary=["ab"])
    with pytest.raises(UserError, match="exceeds 300 characters"):
        Translator.load(demo_run, glossary={"a" * 301: "b"})
    monkeypatch.setattr(resources, "MAX_PAIRS", 1)
    with pytest.raises(UserError, match="memory exceeds 1 pairs"):
        Translator.load(demo_run, memory={"a": "b", "c": "d"})
