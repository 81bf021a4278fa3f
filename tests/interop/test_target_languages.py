"""Models with several target languages, which a tag such as >>por<< selects."""

import pickle

import pytest
import torch

from tests.helpers import run_cli, write_corpus
from tests.interop.helpers import PAIRS, SOURCES, run_cli_checked
from tests.interop.marian_models import save_random_marian_model
from tests.server.servers import run_server
from transformer import Translator, UserError
from transformer.data.demo import generate_demo_pairs
from transformer.decoding.onnx.backend import OnnxBackend
from transformer.training.step.collate import PackedCollator

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")

TAGS = [">>cmn_Hans<<", ">>cmn_Hant<<", ">>pob<<", ">>por<<"]


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marian") / "model"
    torch.manual_seed(0)
    return directory, *save_random_marian_model(directory, language_tags=TAGS)


def test_source_without_a_tag_is_refused_with_the_list_of_tags(marian):
    result = run_cli("translate", marian[0], "A dog.")
    assert (result.exit_code, result.stdout) == (1, "")
    assert " ".join(TAGS) in result.stderr and "--target-lang" in result.stderr
    translator = Translator.load(marian[0], device="cpu")
    for call in (lambda: list(translator.score(PAIRS[:1])), lambda: translator.attention("A dog.")):
        with pytest.raises(UserError, match=">>por<<"):
            call()
    assert translator.translate(["", "5"]) == ["", "5"]


@pytest.mark.parametrize(
    ("language", "tag"), [("por", ">>por<<"), ("pt", ">>por<<"), (">>pob<<", ">>pob<<"), ("cmn_Hant", ">>cmn_Hant<<")]
)
def test_target_lang_gives_the_score_of_transformers_for_the_tagged_source(marian, language, tag):
    directory, marian_model, tokenizer = marian
    source, target = PAIRS[0]
    batch = tokenizer([f"{tag} {source}"], text_target=[target], return_tensors="pt")
    logits = marian_model(**batch).logits[0].detach()
    logits[:, [tokenizer.pad_token_id, tokenizer.unk_token_id]] = -torch.inf
    expected = -torch.nn.functional.cross_entropy(logits, batch["labels"][0]).item()
    translator = pickle.loads(pickle.dumps(Translator.load(directory, "fp32", "cpu", target_lang=language)))
    assert list(translator.score([(source, target)])) == pytest.approx([expected], abs=1e-4)


def test_option_applies_to_every_sentence_unless_the_line_has_its_own_tag(marian, monkeypatch):
    translator, searched_sources = Translator.load(marian[0], device="cpu"), []
    search_batch = OnnxBackend.search_batch

    def record_sources(self, sources, options):
        searched_sources.extend(sources)
        return search_batch(self, sources, options)

    monkeypatch.setattr(OnnxBackend, "search_batch", record_sources)
    line = " ".join(SOURCES[:2])
    run_cli_checked("translate", marian[0], "--device", "cpu", "--target-lang", "pt", line, f">>pob<< {line}")
    expected = [f"{tag} {source}" for tag in (">>por<<", ">>pob<<") for source in SOURCES[:2]]
    assert searched_sources == marian[2](expected, add_special_tokens=False).input_ids
    [output] = translator.translate([">>por<< Ask {user} at <b>https://example.com/a?b=1</b> now."])
    assert [output.count(span) for span in ("{user}", "<b>", "https://example.com/a?b=1", "</b>")] == [1] * 4


@pytest.mark.parametrize(
    "arguments", [["--target-lang", "fr", "A."], ["--target-lang", "zh", "A."], [">>fra<< A dog."]]
)
def test_unknown_or_ambiguous_language_is_refused(marian, arguments):
    assert f"It has {' '.join(TAGS)}" in run_cli("translate", marian[0], *arguments).stderr


def test_bilingual_model_accepts_only_its_own_target_language(demo_run):
    assert run_cli_checked("translate", demo_run, "--target-lang", "deu", "The dog sleeps.").stdout.startswith("Der")
    assert "no target language 'fr'. It has de" in run_cli("translate", demo_run, "--target-lang", "fr", "A.").stderr


def test_fine_tuning_tags_every_source_and_saves_the_tag_as_the_default(marian, tmp_path, monkeypatch):
    collate_pairs, first_pieces = PackedCollator.collate_pairs, set()

    def record_first_pieces(self, store, pair_indices, **options):
        first_pieces.update(self.tokenizer.get_piece(store.get_pair(index)[0][0]) for index in pair_indices)
        return collate_pairs(self, store, pair_indices, **options)

    def fine_tune(language):
        corpus = write_corpus(tmp_path / "corpus", generate_demo_pairs("train")[:60], ("en", language))
        data = ["data.source_lang=en", f"data.target_lang={language}", f"data.train={corpus}"]
        first_pieces.clear()
        run = f"output={tmp_path / language}"
        return run_cli("train", "finetune", f"train.init_from={marian[0]}", "train.max_steps=1", run, *data)

    monkeypatch.setattr(PackedCollator, "collate_pairs", record_first_pieces)
    assert fine_tune("pt").exit_code == 0 and first_pieces == {">>por<<"}
    translator = Translator.load(tmp_path / "pt", device="cpu")
    assert translator.translate(SOURCES[:1]) == translator.translate([f">>por<< {SOURCES[0]}"])
    result = fine_tune("fr")
    assert result.exit_code == 1 and " ".join(TAGS) in result.stderr and not first_pieces


def test_server_serves_each_target_language(marian):
    languages = {"zh-Hans": "cmn_Hans", "zh-Hant": "cmn_Hant", "pob": "pob", "pt": "por"}
    with run_server([marian[0]]) as client:
        assert client.get("/languages").json()[0]["targets"] == list(languages)
        for code, tag in languages.items():
            translator = client.registry.get_translator("en", client.registry.resolve_code(code))
            assert translator.model.info.language_tag == f">>{tag}<<"
        expected = Translator.load(marian[0], device="cpu", target_lang="pt").translate(["A dog."])
        assert client.post_translation(["A dog."], target="pt").json()["translatedText"] == expected
