"""One model for several directions, on spelled-out digits in three languages."""

import json
from statistics import fmean

import pytest
import sacrebleu
import torch

from tests.helpers import make_data_config, make_small_config, read_metrics, run_cli, write_corpus
from transformer import Translator, UserError, evaluate
from transformer.config import load_config
from transformer.data.demo import generate_demo_pairs
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.decoding.factory import BackendOptions
from transformer.runtime.distributed import DistributedContext
from transformer.server.metrics import Metrics
from transformer.server.models import ModelRegistry, load_translators
from transformer.training.auto_config import select_hyperparameters
from transformer.training.trainer import train

DIGITS = {
    "en": ["one", "two", "three", "four", "five", "six"],
    "de": ["eins", "zwei", "drei", "vier", "fünf", "sechs"],
    "fi": ["yksi", "kaksi", "kolme", "neljä", "viisi", "kuusi"],
}
DIRECTIONS = [("en", "de"), ("de", "en"), ("en", "fi")]


def spell_number(number, language):
    return " ".join(DIGITS[language][number // 6**index % 6] for index in range(3)).capitalize() + "."


def format_corpora(prefix):
    return json.dumps([{"path": str(prefix), "source_lang": x, "target_lang": y} for x, y in DIRECTIONS])


@pytest.fixture(scope="module")
def multilingual_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("directions")
    overrides = ["train.max_steps=150", "model.d_model=32", "model.d_ff=64", "model.dropout=0"]
    for split, numbers in [("train", range(216)), ("valid", range(1, 216, 20)), ("test", range(5, 216, 20))]:
        rows = [[spell_number(number, language) for language in DIGITS] for number in numbers]
        overrides.append(f"data.{split}={format_corpora(write_corpus(directory / split, rows, DIGITS))}")
    train(make_small_config(directory / "run", *overrides, "train.copy_augmentation=0"))
    return directory / "run"


@pytest.mark.parametrize(("source_lang", "target_lang"), DIRECTIONS)
def test_target_lang_selects_the_output_of_every_sentence(multilingual_run, source_lang, target_lang):
    source, expected = (f"{spell_number(8, x)} {spell_number(51, x)}" for x in (source_lang, target_lang))
    assert run_cli("translate", multilingual_run, source, "--target-lang", target_lang).stdout == expected + "\n"
    info = Translator.load(multilingual_run, target_lang=target_lang, enforce_eager=True).model.info
    assert (info.source_lang, info.target_lang) == (source_lang, target_lang)


def test_missing_target_lang_is_an_error_that_lists_the_languages(multilingual_run):
    result = run_cli("translate", multilingual_run, "One two three.")
    assert result.exit_code == 1 and ">>de<< >>en<< >>fi<<" in result.stderr and "--target-lang" in result.stderr


def test_evaluate_scores_the_saved_test_set_of_one_direction(multilingual_run):
    assert "into de, en, fi. Select one with --target-lang" in run_cli("evaluate", multilingual_run).stderr
    [system] = evaluate(multilingual_run, target_lang="en")
    assert system.hypotheses == [spell_number(number, "en") for number in range(5, 216, 20)]


def test_validation_scores_each_direction(multilingual_run):
    [record] = read_metrics(multilingual_run, "valid_bleu")
    assert [(x["source_lang"], x["target_lang"]) for x in record["directions"]] == DIRECTIONS
    assert record["valid_bleu"] == pytest.approx(fmean(x["valid_bleu"] for x in record["directions"]))
    for (source_lang, target_lang), result in zip(DIRECTIONS, record["directions"], strict=True):
        sources, references = ([spell_number(i, x) for i in range(1, 216, 20)] for x in (source_lang, target_lang))
        translator = Translator.load(multilingual_run, "fp32", target_lang=target_lang, enforce_eager=True)
        expected = sacrebleu.corpus_bleu(translator.translate(sources, beam=1), [references]).score
        assert result["valid_bleu"] == pytest.approx(expected)


def test_server_offers_exactly_the_trained_directions(multilingual_run):
    registry = ModelRegistry(load_translators([multilingual_run], BackendOptions(), None, None, Metrics()))
    assert list(registry.translators) == DIRECTIONS
    assert registry.get_translator("en", "fi").translate([spell_number(8, "en")]) == [spell_number(8, "fi")]
    with pytest.raises(UserError, match="only >>fi<< is available"):
        registry.get_translator("en", "fi").translate([">>de<< One."])


def test_held_out_pairs_are_not_trained_on_in_the_reverse_direction(tmp_path):
    pairs = generate_demo_pairs("train")[:100]
    corpus, test = str(write_corpus(tmp_path / "train", pairs)), str(write_corpus(tmp_path / "test", pairs[:10]))
    train_corpora = [corpus, {"path": corpus, "source_lang": "de", "target_lang": "en"}]
    data = prepare_data(CorpusSet(make_data_config(train_corpora, test=test, vocab_size=400)))
    sentences = {data.tokenizer.decode(ids) for index in range(len(data.train)) for ids in data.train.get_pair(index)}
    held_out = {
        sentence for pair in [*pairs[:10], *data.valid["en", "de"], *data.valid["de", "en"]] for sentence in pair
    }
    assert sentences == {sentence for pair in pairs for sentence in pair} - held_out


def test_equal_pairs_of_different_directions_are_not_duplicates(tmp_path):
    rows = [(source, target, target) for source, target in generate_demo_pairs("train")[:40]]
    corpus = str(write_corpus(tmp_path / "train", rows, ("en", "de", "fi")))
    config = make_data_config([corpus, {"path": corpus, "target_lang": "fi"}], vocab_size=400)
    data = prepare_data(CorpusSet(config))
    first_pieces = [data.tokenizer.get_piece(data.train.get_pair(index)[0][0]) for index in range(len(data.train))]
    assert first_pieces == [">>de<<"] * 38 + [">>fi<<"] * 38


def test_automatic_vocabulary_and_weight_decay_follow_the_directions(multilingual_run):
    overrides = ["data.source_lang=en", "data.target_lang=de", "train.max_steps=10"]
    config = load_config("auto", [*overrides, f"data.train={format_corpora(multilingual_run.parent / 'train')}"])
    values = select_hyperparameters(
        config, prepare_data(CorpusSet(config.data)), DistributedContext(torch.device("cpu"))
    )
    assert (config.data.vocab_size, values["train"]["weight_decay"]) == (12_000, pytest.approx(0.2 / 3))
    assert load_config("auto", [*overrides, "data.train=corpus"]).data.vocab_size == 8000


def test_untrained_direction_is_refused():
    with pytest.raises(UserError, match=r"no corpus in data\.train translates en to fi"):
        make_data_config("corpus", valid=[{"path": "other", "target_lang": "fi"}])


def test_fine_tuning_cannot_add_a_target_language(multilingual_run, demo_run, tmp_path):
    corpora = format_corpora(multilingual_run.parent / "train")
    with pytest.raises(UserError, match="has no >>de<< token"):
        train(make_small_config(tmp_path / "run", f"train.init_from={demo_run}", f"data.train={corpora}"))


def test_fine_tuning_one_direction_makes_it_the_default_and_keeps_the_others(multilingual_run, tmp_path):
    overrides = [f"train.init_from={multilingual_run}", f"data.train={multilingual_run.parent / 'train'}"]
    for step_count in (1, 2):
        train(make_small_config(tmp_path / "run", *overrides, "data.target_lang=fi", f"train.max_steps={step_count}"))
    assert run_cli("export", tmp_path / "run/last", tmp_path / "marian", "--format", "marian").exit_code == 0
    for path in (tmp_path / "run/last", tmp_path / "marian"):
        assert Translator.load(path, enforce_eager=True).translate([spell_number(8, "en")]) == [spell_number(8, "fi")]
        assert Translator.load(path, target_lang="en", enforce_eager=True).model.info.source_lang == "de"


def test_model_lacks_the_untrained_languages_of_its_tokenizer(multilingual_run, tmp_path):
    train(make_small_config(tmp_path / "run", f"data.tokenizer={multilingual_run}", "train.max_steps=1"))
    with pytest.raises(UserError, match=r"no target language 'fi'\. It has de\."):
        Translator.load(tmp_path / "run", target_lang="fi")
    ensemble = Translator.load(multilingual_run, target_lang="de", ensemble=[tmp_path / "run"], enforce_eager=True)
    assert len(ensemble.model.networks) == 2
    with pytest.raises(UserError, match="only >>de<< is available"):
        Translator.load(tmp_path / "run", enforce_eager=True).translate([">>fi<< One."])


@pytest.mark.parametrize("resource", ["glossary", "memory"])
def test_glossary_and_memory_apply_to_one_target_language(multilingual_run, resource):
    options = {resource: {"One.": "Eins."}, "enforce_eager": True}
    with pytest.raises(UserError, match=f"A {resource} requires one target language.*de, en, fi"):
        Translator.load(multilingual_run, **options)
    with pytest.raises(UserError, match="only >>de<< is available"):
        Translator.load(multilingual_run, target_lang="de", **options).translate([">>fi<< One."])
