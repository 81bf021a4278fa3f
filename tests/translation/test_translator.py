import itertools
import re
import unicodedata

import numpy as np
import pytest
import sacrebleu
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import make_untrained_model, run_cli
from tests.text.span_examples import SPANS
from tests.translation.mocks import get_ascii_tokenizer, make_mock_translator
from transformer import Translator, UserError
from transformer.data.demo import generate_demo_pairs
from transformer.decoding.backend import SearchOptions
from transformer.storage import save_model
from transformer.text.spans import find_spans
from transformer.translation.results import EMPTY_OUTPUT_WARNING, LENGTH_LIMIT_WARNING

SOURCES, REFERENCES = (list(side) for side in zip(*generate_demo_pairs("test"), strict=True))


@pytest.mark.parametrize("precision", ["fp32", "int8", "bf16"])
def test_demo_model_reaches_high_bleu_in_each_precision(demo_run, precision):
    translations = Translator.load(demo_run, precision=precision, device="cpu").translate(SOURCES[:60])
    assert sacrebleu.corpus_bleu(translations, [REFERENCES[:60]]).score > 85


def test_blank_lines_and_lines_without_words_are_copied_verbatim():
    translator = make_mock_translator(lambda text: "Wort.")
    lines = ["", " ", "-", "5", "...", "\t3.14 € 😀 ", "<br/>", "https://example.com", "%s: {count}"]
    assert translator.translate(["Hello.", *lines, "Bye."]) == ["Wort.", *lines, "Wort."]
    assert translator.backend.source_texts == ["Hello.", "Bye."]
    assert translator.translate([]) == []
    assert translator.translate(["Hello.\n\nBye.\n"]) == ["Wort.\n\nWort.\n"]


def test_multi_sentence_line_matches_per_sentence_translations(translator):
    expected = translator.translate(SOURCES[:3])
    assert translator.translate([" ".join(SOURCES[:3])]) == [" ".join(expected)]
    assert translator.translate([f"\t  - {SOURCES[0]}\t{SOURCES[1]} "]) == [f"\t  - {expected[0]}\t{expected[1]} "]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('A boy waves. "A dog runs. A man sings." A girl jumps.', 'T. "T. T." T.'),
        ("“A dog runs. A cat sleeps.”", "“T. T.”"),
        ('"Go!" he said. A man holds a 12" pizza. A dog runs. It is 10" long.', "T. T 12. T. T 10."),
        ("A dog runs. (A cat sleeps.) A man walks… He sings.", "T. (T.) T. T."),
        ("Dr. Li's (a) runs… and runs.", "T."),
        (
            "「犬だ。猫だ。」鳥だ。「魚だ。」",
            "「犬だ。 猫だ。」鳥だ。「魚だ。」",
        ),  # copied: the model has never seen these characters
        ("<tr><td>A man</td><td>A woman</td><td>42</td></tr>", "<tr><td>T</td><td>T</td><td>42</td></tr>"),
        ("A cat sleeps The dog runs.", "T. T."),
        ("It has vitamin A and The Times.", "T."),
        ("A man<br>A woman", "T<br>T"),
        ("| A dog | A cat |", "| T | T |"),
        ("<!DOCTYPE html><p>&nbsp;</p><script>var a = 1 < b;</script>&copy; 2024", None),
        ("{% if x %}A dog runs.{% endif %}", "{% if x %}T.{% endif %}"),
        ("👍 A man walks 😀", "👍 T 😀"),
        *((f"{marker} A dog runs.", f"{marker} T.") for marker in ["a)", "(1)", "iv.", "1.2", "–", "+", "- [ ]", "→"]),
    ],
)
def test_segmentation_preserves_surrounding_punctuation_and_markup(line, expected):
    assert make_mock_translator(lambda text: "T.").translate([line]) == [expected or line]


@pytest.mark.parametrize(
    "line",
    [
        "Page %d/%d of {name}.txt is {n}% done.",
        "A dog (https://example.com) mails <john@example.com> now.",
        "[A dog](https://example.com/dog)",
        "A MAN &amp; {name} SING.",
        "\x1b[1;32mTwo dogs play.\x1b[0m",
    ],
)
def test_characters_adjacent_to_span_are_masked_and_restored_with_it(line):
    translator = make_mock_translator()
    assert translator.translate([line]) == [line]
    assert re.fullmatch("[A-Za-z .]+", translator.backend.source_texts[0])


def test_unprotected_text_equal_to_span_is_not_removed_as_duplicate():
    assert make_mock_translator().translate(["[A](x) dog [1] runs."])[0].count("[") == 2


def test_inline_markup_keeps_surrounding_whitespace():
    lines = ['The dog sees <img src="a"> a red ball.', "The dog sees a red&nbsp;ball.", "The dog sees a [red](x) ball."]
    assert make_mock_translator().translate(lines) == lines


def test_zero_width_characters_and_unknown_punctuation_are_normalized_in_model_input():
    translator = make_mock_translator()
    translator.translate(["\u200bA wo\xadman’s dog."])
    assert translator.backend.source_texts == ["A woman's dog."]


def test_sentence_separator_depends_on_target_language():
    assert make_mock_translator(lambda text: "犬。", "ja").translate(["A dog. A cat."]) == ["犬。犬。"]
    assert make_mock_translator().translate(["犬。猫。"]) == ["犬。 猫。"]


def test_long_line_is_split_to_max_source_length_without_losing_words():
    words = ["".join(letters) for letters in itertools.islice(itertools.product("abcdefghijklm", repeat=3), 2000)]
    lines = ["A dog runs.", " ".join(words), "A cat sleeps."]
    translator = make_mock_translator()
    assert translator.translate(lines) == lines
    assert max(len(translator.tokenizer.encode(text)) for text in translator.backend.source_texts) <= 32
    assert translator.translate(["".join(words)])[0].replace(" ", "") == "".join(words)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_translation_is_batch_invariant(demo_run, precision):
    translator = Translator.load(demo_run, precision=precision, device="cpu")
    expected = translator.translate(SOURCES[:40], batch_size=1)
    assert translator.translate(SOURCES[:40], batch_size=7) == expected
    assert translator.translate([*SOURCES[:40], "the dog sees a cat and " * 400])[:40] == expected


def test_each_protected_span_occurs_once_in_output(translator):
    [output] = translator.translate(["See https://example.com/red-house?id=42 or ask {user} about %s."])
    span_texts = [output[span.start : span.end] for span in find_spans(output)]
    assert sorted(span_texts) == ["%s", "https://example.com/red-house?id=42", "{user}"]


@given(
    st.lists(st.sampled_from([*SPANS, "dog", "the cat", "RUNS.", "X", "sees,"]), max_size=14),
    st.sampled_from([str, str.lower, lambda text: "Hund", lambda text: f"{text} {text} %s", lambda text: text[::-1]]),
)
def test_spans_are_restored_for_any_model_output(parts, translate_text):
    line = " ".join([*parts, "%s"])
    [output] = make_mock_translator(translate_text).translate([line])
    assert [output.count(span) for span in SPANS] == [line.count(span) for span in SPANS]
    assert re.findall("</?b>", output) == re.findall("</?b>", line)


def test_spans_follow_reordered_placeholders():
    translator = make_mock_translator({"X sees Y.": "Y wird von X gesehen."}.get)
    assert translator.translate(["{user} sees %s."]) == ["%s wird von {user} gesehen."]


def test_inline_tags_are_projected_by_alignment_without_changing_translation(translator):
    [plain, tagged] = translator.translate(["The dog sees a red ball.", "<p>The dog sees a <b>red</b> ball.</p>"])
    assert plain == "Der Hund sieht einen roten Ball."
    assert tagged == "<p>Der Hund sieht einen <b>roten</b> Ball.</p>"


def test_all_caps_input_is_truecased_and_output_is_uppercased(translator):
    mixed_case_outputs = translator.translate(SOURCES[:50])
    all_caps_outputs = translator.translate([source.upper() for source in SOURCES[:50]])
    assert all(line.isupper() for line in all_caps_outputs)
    assert [line.lower() for line in all_caps_outputs] == [line.lower() for line in mixed_case_outputs]
    lines = ["ASK {user} NOW", "これは CD です"]
    assert make_mock_translator().translate(lines) == lines


def test_model_input_is_normalized_to_nfc():
    translator = make_mock_translator()
    assert translator.translate([unicodedata.normalize("NFD", "Zoe grüßt Björn")]) == ["Zoe grüßt Björn"]
    assert translator.backend.source_texts == ["Zoe grüßt Björn"]  # the output is NFC even if the model input is not


def test_line_breaks_and_invalid_utf8_are_removed_from_model_output():
    encode = get_ascii_tokenizer().encode
    output_ids = encode("a\nb\r\u2028") + encode("東")[1:3] + encode("c")
    assert make_mock_translator(lambda text: output_ids).translate(["Hello."]) == ["a b c"]


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize(
    ("second_best_text", "expected_text", "expected_warnings"),
    [("a", "a", ()), (" ", "A cat runs.", (EMPTY_OUTPUT_WARNING,)), ("\n", "A cat runs.", (EMPTY_OUTPUT_WARNING,))],
)
def test_end_token_is_banned_at_the_first_step_and_blank_output_copies_the_source(
    beam, second_best_text, expected_text, expected_warnings
):
    model = make_untrained_model()
    second_best_id = model.tokenizer.encode(second_best_text)[-1]

    def bias_logits(module, inputs, logits):
        logits[..., model.tokenizer.eos_id] += 100
        logits[..., second_best_id] += 50

    model.network.generator.register_forward_hook(bias_logits)
    translator = Translator(model)
    [[best, *_]] = translator.backend.search_batch([[5, 6]], SearchOptions(beam=beam))
    assert best.tokens == [second_best_id]
    if beam == 1:  # a larger beam can contain a lower-ranked hypothesis that is not blank
        [[translation]] = translator.n_best(["A cat runs."], 1, beam=1)
        assert (translation.text, translation.warnings) == (expected_text, expected_warnings)


def test_output_without_end_token_is_truncated_at_length_limit_with_warning(tmp_path):
    model = make_untrained_model()
    model.network.embedding.weight.data[model.tokenizer.eos_id] = 0
    save_model(model, tmp_path / "model")
    result = run_cli("translate", tmp_path / "model", "5", "ha " * 50)
    assert result.stdout.count("\n") == 2
    assert "Line 2: the model generated no end token" in result.stderr
    translator = Translator(model)
    [copied], [truncated] = translator.n_best(["5", "ha " * 50], 1)
    assert (copied.hit_limit, copied.warnings) == (False, ())
    assert (truncated.hit_limit, truncated.warnings) == (True, (LENGTH_LIMIT_WARNING,))
    results = translator.backend.search_batch([[9] * 3, [9] * 20], SearchOptions())
    assert [len(hypotheses[0].tokens) for hypotheses in results] == [2 * 3 + 10, 2 * 20 + 10]


@given(
    st.lists(
        st.text(st.characters(exclude_characters="\n"), max_size=30) | st.text("aA .<>{}%s\t\r\x01", max_size=20),
        max_size=6,
    )
)
@example(["a\u2028b", "\x85", "\ufeff", "a\x02b", "<b>a</b>"])
def test_stream_yields_one_output_line_per_input_line(translator, lines):
    outputs = list(translator.stream(lines, beam=1))
    assert len(outputs) == len(lines)
    for line, output in zip(lines, outputs, strict=True):
        assert "\n" not in output
        assert bool(output.strip()) == bool(line.strip())


def test_n_best_is_sorted_and_scores_match_pair_scores(translator):
    for source, n_best in zip(SOURCES, translator.n_best(SOURCES[:10], 3, beam=8), strict=False):
        assert len({translation.text for translation in n_best}) == 3
        assert n_best[0].text == translator.translate([source], beam=8)[0]
        assert n_best[0].score >= n_best[1].score >= n_best[2].score
        assert list(translator.score([(source, n_best[0].text)])) == pytest.approx([n_best[0].score], abs=1e-4)
    pairs = [(SOURCES[0], target) for target in (*REFERENCES[:2], "", "ja " * 3000)]
    correct_score, incorrect_score, empty_score, overlong_score = translator.score(pairs)
    assert correct_score > incorrect_score > empty_score == overlong_score == float("-inf")


def test_greedy_n_best_score_matches_pair_score(translator):
    [[best]] = translator.n_best(SOURCES[:1], 1, beam=1)
    assert list(translator.score([(SOURCES[0], best.text)])) == pytest.approx([best.score], abs=1e-4)


def test_line_n_best_combines_sentence_n_best_lists(translator):
    lines = [*SOURCES[:2], " ".join(SOURCES[:2]), ""]
    first_n_best, second_n_best, combined_n_best, blank_n_best = translator.n_best(lines, 4)
    combinations = [
        (first.score + second.score, f"{first.text} {second.text}")
        for first, second in itertools.product(first_n_best, second_n_best)
    ]
    expected_texts = [text for _, text in sorted(combinations, reverse=True)[:4]]
    assert [translation.text for translation in combined_n_best] == expected_texts
    assert [translation.text for translation in blank_n_best] == [""]


def test_sampling_depends_on_seed_and_is_batch_invariant(translator):
    samples = list(translator.sample(SOURCES[:20], seed=1, temperature=1.5))
    assert list(translator.sample(SOURCES[19:9:-1], seed=1, temperature=1.5, batch_size=3)) == samples[19:9:-1]
    assert list(translator.sample(SOURCES[:20], seed=np.int64(2), temperature=1.5)) != samples
    low_temperature_samples = list(translator.sample(SOURCES[:20], seed=1, temperature=0.001))
    assert low_temperature_samples == translator.translate(SOURCES[:20], beam=1)


def test_stream_has_bounded_read_ahead():
    lines = (f"{number}" for number in range(1_000_000))
    assert next(make_mock_translator().stream(lines)) == "0"
    assert int(next(lines)) < 10_000


def test_invalid_arguments_raise_descriptive_errors(translator, demo_run):
    with pytest.raises(TypeError, match="list of texts"):
        translator.translate("A dog runs.")
    with pytest.raises(UserError, match="beam"):
        translator.translate(["A dog runs."], beam=0)
    with pytest.raises(UserError, match="over 1,000,000 characters"):
        translator.translate(["a" * 1_000_001])
    with pytest.raises(UserError, match="Unknown precision"):
        Translator.load(demo_run, precision="int4")
