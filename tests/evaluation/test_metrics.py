import json
import random
import re
import subprocess
import sys
import tracemalloc

import pytest
import sacrebleu

from tests.helpers import run_cli, write_corpus
from transformer.data.demo import generate_demo_pairs
from transformer.evaluation.metrics import NamedLines, create_bleu_metric, resolve_target_language, score_systems


@pytest.fixture
def text_files(tmp_path):
    """Paths of two references and two hypotheses: the same German text at increasing word dropout rates."""
    rng, paths = random.Random(0), {}
    for name, dropout_rate in [("ref", 0), ("ref2", 0.1), ("hyp1", 0.2), ("hyp2", 0.21)]:
        lines = [
            " ".join(word for word in target.split() if rng.random() >= dropout_rate)
            for _, target in generate_demo_pairs("test")
        ]
        lines[3] += " \u2028犬が 走る\x85 "
        paths[name] = tmp_path / name
        paths[name].write_bytes("".join(f"{line}\n" for line in lines).encode())
    return paths


def run_evaluate(*arguments):
    return [json.loads(line) for line in run_cli("evaluate", *arguments, "--json").stdout.splitlines()]


def run_sacrebleu(*arguments):
    command = [sys.executable, "-m", "sacrebleu", *arguments, "-m", "bleu", "chrf", "-w", "6"]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout


@pytest.mark.parametrize(
    ("options", "sacrebleu_options"),
    [
        (["--lang", "de"], []),
        (["--lang", "ja"], ["-tok", "char"]),
        (["--lang", "jpn_Jpan"], ["-tok", "char"]),
        (["--lang", "zh-TW"], ["-tok", "zh"]),
        (["--lang", "ja", "--tokenize", "none", "--lowercase"], ["-tok", "none", "-lc", "--chrf-lowercase"]),
    ],
)
def test_scores_match_sacrebleu_cli(text_files, options, sacrebleu_options):
    references = ["--reference", text_files["ref"], "--reference", text_files["ref2"]]
    [result] = run_evaluate("--hypothesis", text_files["hyp1"], *references, *options)
    bleu, chrf = json.loads(
        run_sacrebleu(text_files["ref"], text_files["ref2"], "-i", text_files["hyp1"], *sacrebleu_options)
    )
    assert [result["bleu"], result["chrf"]] == pytest.approx([bleu["score"], chrf["score"]], abs=1e-5)
    assert (result["signature"], result["chrf_signature"]) == (bleu["signature"], chrf["signature"])
    assert result["lines"] == 200


def test_confidence_intervals_and_p_values_match_sacrebleu_cli(text_files):
    systems = ["--hypothesis", text_files["hyp1"], "--hypothesis", text_files["hyp2"]]
    results = run_evaluate(*systems, "--reference", text_files["ref"], "--lang", "de", "--confidence")
    # Parse the text table, because sacreBLEU fails to serialize paired bootstrap results as JSON.
    table = run_sacrebleu(text_files["ref"], "-i", text_files["hyp1"], text_files["hyp2"], "--paired-bs", "-f", "text")
    intervals = [result[f"{name}_ci"] for result in results for name in ("bleu", "chrf")]
    assert intervals == pytest.approx(list(map(float, re.findall(r"± (\d[\d.]*)\)", table))), abs=1e-4)
    p_values = [results[1]["bleu_p_value"], results[1]["chrf_p_value"]]
    assert p_values == pytest.approx(list(map(float, re.findall(r"p = ([\d.]+)", table))), abs=1e-4)


def test_line_count_mismatch_reports_both_counts(text_files):
    text_files["hyp1"].write_text("one\ntwo\n")
    result = run_cli("evaluate", "--hypothesis", text_files["hyp1"], "--reference", text_files["ref"], "--lang", "de")
    assert result.exit_code and "hyp1 has 2 lines" in result.stderr and "ref has 200" in result.stderr


def test_compound_split_bleu_is_computed_and_labeled_as_nonstandard(tmp_path):
    (tmp_path / "ref").write_text("Die EU-Kommission tagt heute nicht.\n")
    (tmp_path / "hyp").write_text("Die EU-Behörde tagt heute nicht.\n")
    arguments = ["--hypothesis", tmp_path / "hyp", "--reference", tmp_path / "ref", "--lang", "de", "--compound-split"]
    # The fourth of eight tokens differs, so the 1- to 4-gram precisions are 7/8, 5/7, 3/6 and 1/5.
    [result] = run_evaluate(*arguments)
    assert result["compound_split_bleu"] == pytest.approx(100 * (7 / 8 * 5 / 7 * 3 / 6 / 5) ** 0.25)
    assert "not a sacreBLEU score" in run_cli("evaluate", *arguments).stdout


def test_identical_systems_have_a_p_value_of_one(text_files):
    systems = ["--hypothesis", text_files["hyp1"]] * 2
    _, second = run_evaluate(*systems, "--reference", text_files["ref"], "--lang", "de", "--confidence")
    assert (second["bleu_p_value"], second["chrf_p_value"]) == (1, 1)
    assert "|bs:1000|seed:12345|" in second["signature"]


def test_confidence_needs_little_more_memory_than_plain_scoring():
    lines = NamedLines("text", [target for _, target in generate_demo_pairs("train")[:600]])

    def measure_peak_bytes(confidence):
        tracemalloc.start()
        try:
            score_systems([lines], [lines], create_bleu_metric("de"), confidence)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(confidence=True) < 1.3 * measure_peak_bytes(confidence=False)


@pytest.mark.parametrize(
    ("label", "expected_tokenizer"),
    [
        *((label, "char") for label in ["ja", "en-ja", "eng-jpn", "Japanese", "japanese", "ja-JP", "ko-kr", "de-th"]),
        *((label, "zh") for label in ["zh-tw", "zh-Hant", "en-zh", "Chinese", "en-zh-TW", "Simplified Chinese"]),
        *((label, "13a") for label in ["ja-en", "zh-en", "ms-MY", "pt-BR", "en-de", "en-old", "German"]),
    ],
)
def test_language_names_and_pairs_select_the_targets_tokenizer(label, expected_tokenizer):
    assert create_bleu_metric(resolve_target_language(label)).tokenizer_signature == expected_tokenizer


def evaluate_lines(tmp_path, hypotheses, references, *options):
    for name, lines in [("hyp", hypotheses), ("ref", references)]:
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return run_cli("evaluate", "--hypothesis", tmp_path / "hyp", "--reference", tmp_path / "ref", "--json", *options)


@pytest.mark.parametrize("language", ["en-ja", "Japanese", "jap", "Japanisch", "de"])
def test_japanese_text_gets_the_score_for_ja_or_an_error(tmp_path, language):
    texts = ["犬が公園を走っています。", "猫は家で寝ている。"], ["犬が公園を走っている。", "猫は家で寝ています。"]
    result = evaluate_lines(tmp_path, *texts, "--lang", language)
    if language in ("Japanisch", "de"):
        assert result.exit_code == 1 and "script without spaces" in result.stderr
        assert evaluate_lines(tmp_path, *texts, "--lang", language, "--tokenize", "13a").exit_code == 0
    else:
        expected = sacrebleu.corpus_bleu(texts[0], [texts[1]], tokenize="char").score
        assert json.loads(result.stdout)["bleu"] == pytest.approx(expected) and expected > 50


def test_tab_joined_references_are_refused_unless_the_hypotheses_have_columns_too(tmp_path):
    lines = [target for _, target in generate_demo_pairs("test")[:10]]
    joined = [f"{line}\t{line.lower()}" for line in lines]
    result = evaluate_lines(tmp_path, lines, joined, "--lang", "de")
    assert (result.exit_code, result.stdout) == (1, "") and "--reference" in result.stderr
    assert json.loads(evaluate_lines(tmp_path, joined, joined, "--lang", "de").stdout)["bleu"] == pytest.approx(100)


def test_tokenized_text_against_raw_text_is_refused_unless_a_tokenizer_is_given(tmp_path):
    raw = [target for _, target in generate_demo_pairs("test")[:10]]
    tokenized = [re.sub("[.,]", r" \g<0>", line) for line in raw]
    for hypotheses, references, name in [(tokenized, raw, "hyp"), (raw, tokenized, "ref")]:
        result = evaluate_lines(tmp_path, hypotheses, references, "--lang", "de")
        assert (result.exit_code, result.stdout) == (1, "") and f"{name} is tokenized" in result.stderr
    result = evaluate_lines(tmp_path, tokenized, raw, "--lang", "de", "--tokenize", "13a")
    assert result.exit_code == 0 and "hyp is tokenized" in result.stderr
    assert "--tokenize none" in evaluate_lines(tmp_path, tokenized, tokenized, "--lang", "de").stderr
    for lines, options in [(tokenized, ["--tokenize", "none"]), (raw, [])]:
        assert " tokenized" not in evaluate_lines(tmp_path, lines, lines, "--lang", "de", *options).stderr


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        *((f"en-{code}", code) for code in ["de", "fr", "es", "it", "pt", "ca", "sl", "zh-TW"]),
        *((label, label) for label in ["en-CA", "en-us", "pt-br", "pt_BR", "zh-Hant", "de-CH", "en-old"]),
        ("EN-DE", "DE"),
    ],
)
def test_pair_is_distinguished_from_a_locale(label, expected):
    assert resolve_target_language(label) == expected


def test_lang_pair_selects_the_target_column_of_a_corpus(tmp_path):
    pairs = generate_demo_pairs("test")[:10]
    (tmp_path / "test.tsv").write_text("".join(f"{x}\t{y}\n" for x, y in [("en", "de"), *pairs]), encoding="utf-8")
    (tmp_path / "hyp").write_text("".join(f"{target}\n" for _, target in pairs), encoding="utf-8")
    [result] = run_evaluate("--hypothesis", tmp_path / "hyp", "--corpus", tmp_path / "test.tsv", "--lang", "en-de")
    assert result["bleu"] == pytest.approx(100)


def test_word_segmented_japanese_is_accepted_for_13a(tmp_path):
    lines = ["犬 が 公園 を 走 っ て い る 。"]
    assert json.loads(evaluate_lines(tmp_path, lines, lines, "--lang", "tgt").stdout)["bleu"] == pytest.approx(100)


def test_model_is_scored_against_tokenized_references_with_a_warning(demo_run, tmp_path):
    write_corpus(tmp_path / "test", [(x, y.replace(".", " .")) for x, y in generate_demo_pairs("test")[:5]])
    result = run_cli("evaluate", demo_run, "--corpus", tmp_path / "test")
    assert "BLEU" in result.stdout and "but the model's output is not" in result.stderr
