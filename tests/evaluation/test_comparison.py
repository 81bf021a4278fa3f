import json
import re
import shutil
import statistics
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import sacrebleu
import torch
from sacrebleu.significance import PairedTest

from tests.helpers import FIXTURES_DIRECTORY, randomize_parameters, run_cli
from transformer import Translator, UserError, evaluate
from transformer.config import LanguagePair
from transformer.data.demo import generate_demo_pairs
from transformer.evaluation.test_sets import load_test_set
from transformer.storage import load_model, save_model

PAIRS = generate_demo_pairs("test")[:12]
SOURCES, TARGETS = (list(side) for side in zip(*PAIRS, strict=True))
RECORDS = [{"source": source, "target": target} for source, target in PAIRS]
HYPOTHESES = {
    "baseline": [target.replace("e ", "en ") for target in TARGETS],
    "second": [target.replace("er ", "es ") for target in TARGETS],
    "third": [target.replace("ein", "kein") for target in TARGETS],
}
DECODING = {"precision": "fp32", "beam": 1}


def write_test_set(run_directory, records):
    (run_directory / "test.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def create_run(name, model_directory, records=RECORDS, **settings):
    config_path = shutil.copytree(model_directory, Path(name, "best")) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    write_test_set(Path(name), records)
    return name


@pytest.fixture(autouse=True)
def _create_runs(demo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_run("strong", demo_run / "best")
    create_run("weak", FIXTURES_DIRECTORY / "v1/run/best")


def test_table_has_the_scores_and_p_values_of_sacrebleu_and_their_mean_and_deviation():
    evaluation = evaluate(hypothesis=HYPOTHESES, reference=TARGETS, lang="de")
    metrics = {"BLEU": sacrebleu.BLEU(), "chrF2": sacrebleu.CHRF()}
    _, expected = PairedTest(list(HYPOTHESES.items()), metrics, [TARGETS], test_type="bs", n_samples=1000)()
    scores = [[result.score for result in expected[name]] for name in metrics]
    expected_rows = [
        [system, *(f"{x:.{digits}f}" for r in results for x, digits in [(r.score, 2), (r.p_value, 3)] if x is not None)]
        for system, *results in zip(HYPOTHESES, *(expected[name] for name in metrics), strict=True)
    ]
    expected_rows.append(["mean", *(f"{statistics.mean(x):.2f}" for x in scores)])
    expected_rows.append(["standard deviation", *(f"{statistics.stdev(x):.2f}" for x in scores)])
    assert [re.split(" {2,}", row) for row in str(evaluation).splitlines()[1:6]] == expected_rows
    assert (evaluation.bleu, evaluation.chrf_std) == pytest.approx(
        (statistics.mean(scores[0]), statistics.stdev(scores[1]))
    )


def test_command_compares_models_after_hypotheses_on_the_one_saved_test_set():
    Path("output.de").write_text("\n".join(HYPOTHESES["baseline"]))
    shutil.copytree("weak/best", "models/copy")  # it has no test set
    arguments = ["evaluate", "models/copy", "strong", "--hypothesis", "output.de", "--precision", "fp32", "--beam", 1]
    records = [json.loads(line) for line in run_cli(*arguments, "--json").stdout.splitlines()]
    outputs = [HYPOTHESES["baseline"], *(Translator.load(x, "fp32").translate(SOURCES, 1) for x in ("weak", "strong"))]
    assert [record["system"] for record in records] == ["output.de", "models/copy", "strong"]
    expected = [sacrebleu.corpus_bleu(lines, [TARGETS]).score for lines in outputs]
    assert [record["bleu"] for record in records] == pytest.approx(expected) and len(set(expected)) == 3
    assert set(records[0]) == {"system", "lines", "bleu", "chrf", "signature", "chrf_signature"}
    assert set(records[1]) - set(records[0]) == {"bleu_p_value", "chrf_p_value"}


def test_table_has_a_column_for_each_option():
    options = {"confidence": True, "compound_split": True, "glossary": {"dog": "Hund"}, "lang": "de"}
    hypotheses = [["Der Hund schläft im Haus."], ["Der Dackel schläft im Haus."]]
    evaluation = evaluate(hypothesis=hypotheses, corpus=[("The dog sleeps inside.", hypotheses[0][0])], **options)
    header, first, second = (re.split(" {2,}", row) for row in str(evaluation).splitlines()[:3])
    assert header == ["system", "BLEU", "p", "chrF", "p", "compound-split BLEU", "term use"]
    assert first == ["hypothesis 1", "100.00 ± 0.00", "100.00 ± 0.00", "100.00", "100.0%", "1 of 1"]
    assert second[-2:] == ["0.0%", "0 of 1"]


def test_translator_and_in_memory_text_give_the_score_of_paths(translator):
    thread_count = torch.get_num_threads()
    expected = evaluate("strong", threads=thread_count + 1, **DECODING)
    assert torch.get_num_threads() == thread_count
    assert expected.bleu == expected[0].bleu and expected.bleu_std is None
    corpus = {"path": Path("strong/test.jsonl"), "columns": ["source", "target"]}
    for test_set in [{"source": iter(SOURCES), "reference": TARGETS}, {"corpus": PAIRS}, {"corpus": corpus}]:
        assert evaluate({"strong": translator}, beam=1, **test_set) == expected


def test_only_one_model_is_in_memory_when_it_translates(monkeypatch):
    networks, live_counts, load, translate = [], [], Translator.load, Translator.translate

    def load_and_track(*arguments, **options):
        translator = load(*arguments, **options)
        networks.append(weakref.ref(translator.model.network))
        return translator

    def count_and_translate(*arguments):
        live_counts.append(sum(network() is not None for network in networks))
        return translate(*arguments)

    monkeypatch.setattr(Translator, "load", load_and_track)
    monkeypatch.setattr(Translator, "translate", count_and_translate)
    evaluate(["strong", "weak"], **DECODING)
    assert live_counts == [1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"records": RECORDS[::-1]}, "strong/test.jsonl and other/test.jsonl are different test sets"),
        ({"target_lang": "fr"}, "strong translates en to de, but other translates en to fr"),
        ({"source_lang": "nl"}, "other translates nl to de"),
    ],
)
def test_incomparable_models_are_refused_before_translating(settings, message):
    result = run_cli("evaluate", "strong", create_run("other", "strong/best", **settings))
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr and "Translating" not in result.stderr


def test_two_regional_variants_are_refused_and_an_unknown_language_is_accepted():
    runs = [create_run(code, "strong/best", target_lang=code) for code in ("und", "deu", "de-CH", "de-AT")]
    with pytest.raises(UserError, match="de-CH translates en to de-CH, but de-AT"):
        evaluate(runs)


def test_conflicting_bleu_tokenizers_are_refused():
    runs = [create_run(name, "strong/best", decode={"tokenize": name}) for name in ("char", "intl")]
    with pytest.raises(UserError, match="char has char, intl has intl"):
        evaluate(runs)


def test_lang_must_be_the_selected_direction():
    run = create_run("multilingual", "strong/best", directions=[["en", "de"], ["en", "ja"]])
    with pytest.raises(UserError, match="Add --target-lang ja"):
        evaluate(run, lang="ja")


def test_checkpoint_is_scored_on_the_test_set_of_its_run():
    shutil.copytree(FIXTURES_DIRECTORY / "v1/run/checkpoints", "weak/checkpoints")
    checkpoint = "weak/checkpoints/weights-000000260.safetensors"
    [score] = evaluate(checkpoint, **DECODING)
    expected = Translator.load(checkpoint, "fp32").translate(SOURCES, beam=1)
    assert score.chrf == pytest.approx(sacrebleu.corpus_chrf(expected, [TARGETS]).score)


def test_saved_test_set_is_filtered_by_target_language():
    write_test_set(Path("strong"), [x | {"target_lang": ("de", "ja")[i % 2]} for i, x in enumerate(RECORDS)])
    sources, [references] = load_test_set(Path("strong"), LanguagePair("en", "ja"))
    assert (sources.lines, references.lines) == (SOURCES[1::2], TARGETS[1::2])
    with pytest.raises(UserError, match=r"no saved test set .* target language fr"):
        load_test_set(Path("strong"), LanguagePair("en", "fr"))


def test_ensemble_and_length_penalty_reach_the_search_in_both_commands():
    member = load_model("weak")
    randomize_parameters(member.network)
    save_model(member, Path("member"))

    def translate_sources(**options):
        return Translator.load("weak", "fp32", **options).translate(SOURCES)

    default_lines = translate_sources()
    for flags, options, name in [
        (["--ensemble", "member"], {"ensemble": ["member"]}, "weak + member"),
        (["--length-penalty", 3], {"length_penalty": 3}, "weak"),
    ]:
        expected = translate_sources(**options)
        expected_chrf = sacrebleu.corpus_chrf(expected, [TARGETS]).score
        assert expected != default_lines
        assert run_cli("translate", "weak", *SOURCES, "--precision", "fp32", *flags).stdout.splitlines() == expected
        record = json.loads(run_cli("evaluate", "weak", "--precision", "fp32", "--json", *flags).stdout)
        assert (record["system"], record["chrf"]) == (name, pytest.approx(expected_chrf))


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({}, UserError, "No model is the path of a run with a saved test set"),
        ({"corpus": PAIRS, "length_penalty": 2}, UserError, "length_penalty does not apply to a loaded Translator"),
        ({"source": SOURCES, "reference": TARGETS[1:]}, UserError, "source has 12 lines and reference has 11"),
        ({"source": ["Hi."], "reference": ["weak/test.jsonl"]}, UserError, "Pass files as pathlib.Path"),
        ({"source": ["Hi.", "Bye."], "reference": ["Hallo.", None]}, TypeError, "index 1 is of type NoneType"),
        ({"corpus": SOURCES}, TypeError, "is not a .source, target. pair"),
        ({"corpus": []}, UserError, "corpus is empty"),
    ],
)
def test_invalid_python_arguments_raise(translator, options, error_type, message):
    with pytest.raises(error_type, match=message):
        evaluate(translator, **options)


def test_scoring_hypotheses_does_not_import_torch():
    code = """
import sys
from transformer import evaluate
print(round(evaluate(hypothesis=["a b c d"], reference=["a b c d"], lang="de").bleu), "torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "100 False\n"
