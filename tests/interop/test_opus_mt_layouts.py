import json
import runpy
import shutil

import pytest
import safetensors.torch
import torch
from transformers import MarianConfig, MarianMTModel, MarianTokenizer

from tests.helpers import assert_identical, run_cli
from tests.interop.helpers import LANGUAGE_TAGS, assert_same_logits, run_cli_checked
from tests.interop.opus_mt_files import LAYOUTS, write_opus_mt_model
from tests.test_docs import ROOT, find_python_blocks
from transformer import Translator
from transformer.decoding.backend import SearchOptions
from transformer.interop.marian import load_marian
from transformer.storage import get_weights, load_model

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layout_has_the_logits_of_the_tied_marian_model(tmp_path, layout):
    state_dict = write_opus_mt_model(tmp_path / "marian", layout)
    marian_model = MarianMTModel(MarianConfig.from_pretrained(tmp_path / "marian")).float().eval()
    missing_names, unexpected_names = marian_model.load_state_dict(state_dict, strict=False)
    assert not unexpected_names and all("embed_positions" in name for name in missing_names)

    result = run_cli_checked("import", tmp_path / "marian", tmp_path / "native")
    assert_same_logits(tmp_path / "native", marian_model, MarianTokenizer.from_pretrained(tmp_path / "marian"))
    is_tc_big, info = layout.startswith("tc-big"), load_model(tmp_path / "native").info
    assert result.stderr.count("Ignoring lm_head.weight") == int(is_tc_big)
    assert (info.source_lang, info.target_lang, info.decode.beam) == ("en", "de", 4 if is_tc_big else 6)


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("opus-mt") / "model"
    torch.manual_seed(0)
    write_opus_mt_model(directory, "2020 converted to safetensors")
    return directory


@pytest.fixture
def model_directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "marian")


@pytest.mark.parametrize("name", ["model.decoder.embed_tokens.weight", "lm_head.weight"])
def test_embedding_is_loaded_from_any_tied_name(original_directory, model_directory, name):
    weights = safetensors.torch.load_file(original_directory / "model.safetensors")
    weights[name] = weights.pop("model.shared.weight")
    safetensors.torch.save_file(weights, model_directory / "model.safetensors")
    assert_identical(*(get_weights(load_marian(path).network) for path in (model_directory, original_directory)))


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("model.decoder.embed_tokens.weight", torch.randn_like, "is not tied to model.shared.weight"),
        ("model.shared.weight", torch.log, "contains NaN"),
        ("model.decoder.layers.1.fc2.weight", torch.log, "contains NaN"),
        ("model.encoder.layers.0.fc2.bias", lambda bias: bias.repeat(2), "has shape (64,)"),
        ("model.encoder.layers.0.fc2.bias", lambda bias: bias[:5], "has shape (5,)"),
        ("model.encoder.embed_positions.weight", torch.sum, "has shape ()"),
    ],
)
def test_invalid_tensor_is_rejected_by_name(original_directory, model_directory, name, transform, message):
    weights = safetensors.torch.load_file(original_directory / "model.safetensors")
    weights[name] = transform(weights.get(name, weights["model.shared.weight"]))
    safetensors.torch.save_file(weights, model_directory / "model.safetensors")
    assert f"{name} {message}" in run_cli("translate", model_directory, "A dog.").stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tie_word_embeddings": False}, "tie_word_embeddings is False"),
        ({"vocab_size": 10**12}, "vocab.json must contain each id"),
        ({"d_model": 2**20}, "model.shared.weight has shape"),
        ({"encoder_ffn_dim": 2**40, "decoder_ffn_dim": 2**40}, "fc1.weight has shape"),
        ({"encoder_layers": 1000}, "missing key 'model.encoder.layers.2"),
    ],
)
def test_invalid_config_is_rejected_before_the_network_is_allocated(model_directory, monkeypatch, settings, message):
    monkeypatch.delattr("transformer.interop.marian_weights.create_uninitialized_network")
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    assert message in run_cli("translate", model_directory, "A dog.").stderr


def test_documented_ctranslate2_code_keeps_the_language_tag_as_one_token(tmp_path):
    original_directory = tmp_path / "marian"
    write_opus_mt_model(original_directory, language_tags=LANGUAGE_TAGS)
    [code] = [code for code, _ in find_python_blocks(ROOT / "docs/pretrained.md") if "ctranslate2" in code]
    (tmp_path / "snippet.py").write_text(code, encoding="utf-8")
    translate_sentences = runpy.run_path(str(tmp_path / "snippet.py"))["translate_sentences"]
    run_cli_checked("export", original_directory, tmp_path / "ct2", "--format", "ctranslate2")
    translator = Translator.load(original_directory, "fp32", "cpu")

    def translate_with_backend(text):
        source_ids = translator.tokenizer.encode(text)
        [[best]] = translator.backend.search_batch([source_ids], SearchOptions(beam=1, max_length=12))
        return translator.tokenizer.decode(best.tokens)

    sentences, translations = ["The dog", "A cat sleeps.", "A man"], set()
    options = {"beam_size": 1, "max_decoding_length": 12}
    for tag in (None, ">>deu<<", ">>nld<<"):
        actual = translate_sentences(str(tmp_path / "ct2"), sentences, tag, **options)
        assert actual == [translate_with_backend(f"{tag or ''} {sentence}") for sentence in sentences]
        translations.add(tuple(actual))
    # A tag inside the text is split into subwords. Distinct outputs show that the comparison above detects that.
    split_tag_sentences = [f">>nld<< {sentence}" for sentence in sentences]
    translations.add(tuple(translate_sentences(str(tmp_path / "ct2"), split_tag_sentences, **options)))
    assert len(translations) == 4
