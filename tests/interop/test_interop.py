import json
import shutil

import ctranslate2
import pytest
import safetensors.torch
import sentencepiece
import torch
from transformers import MarianMTModel, MarianTokenizer

from tests.helpers import make_untrained_model, run_cli, write_corpus
from tests.interop.helpers import (
    LANGUAGE_TAGS,
    PAIRS,
    SOURCES,
    TEXTS,
    assert_same_logits,
    compute_marian_logits,
    run_cli_checked,
)
from tests.interop.marian_models import save_random_marian_model
from transformer import Translator
from transformer.data.demo import generate_demo_pairs
from transformer.decoding.backend import SearchOptions
from transformer.storage import load_metadata, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")

VARIANTS = {
    "silu": {},
    "relu, bin": {"activation": "relu", "weights": "bin"},
    "gelu, fp16, nonzero eos_id": {"activation": "gelu", "weights": "fp16", "eos_id": 17},
}


def assert_same_search_results(model, marian_model, tokenizer, texts, beam):
    sources = [model.tokenizer.encode(text) for text in texts]
    results = Translator(model).backend.search_batch(sources, SearchOptions(beam=beam, prune=None))
    for text, source_ids, hypotheses in zip(texts, sources, results, strict=True):
        assert [*source_ids, tokenizer.eos_token_id] == tokenizer(text).input_ids
        max_length = SearchOptions().get_length_limit(len(source_ids))

        def constrain_eos(prefixes, scores, max_length=max_length):
            """Ban EOS at the first step and force it after `max_length` tokens, as `beam_search` does.

            transformers' forced_eos_token_id differs: it scores EOS as log-probability 0 and replaces the last token.
            """
            is_eos = torch.arange(scores.size(1)) == tokenizer.eos_token_id
            banned_mask = {1: is_eos, max_length + 1: ~is_eos}.get(prefixes.size(1), torch.zeros_like(is_eos))
            return scores.log_softmax(1).masked_fill(banned_mask, -torch.inf)

        [expected_ids] = marian_model.generate(
            **tokenizer([text], return_tensors="pt"),
            num_beams=beam,
            max_new_tokens=max_length + 2,
            forced_eos_token_id=None,
            renormalize_logits=False,
            bad_words_ids=[[token] for token in model.tokenizer.banned_ids],
            logits_processor=[constrain_eos],
            **{"early_stopping": True} if beam > 1 else {},
        )
        actual_ids = hypotheses[0].tokens
        assert actual_ids == expected_ids[1:-1].tolist()
        assert model.tokenizer.decode(actual_ids) == tokenizer.decode(expected_ids, skip_special_tokens=True)


def load_with_transformers(directory):
    return MarianMTModel.from_pretrained(directory), MarianTokenizer.from_pretrained(directory)


@pytest.mark.parametrize("variant", VARIANTS)
def test_import_and_export_preserve_logits_and_translations(tmp_path, variant):
    marian_model, tokenizer = save_random_marian_model(
        tmp_path / "marian", language_tags=LANGUAGE_TAGS, **VARIANTS[variant]
    )
    run_cli_checked("import", tmp_path / "marian", tmp_path / "native")
    assert_same_logits(tmp_path / "native", marian_model, tokenizer)
    for beam in (1, 4):
        assert_same_search_results(load_model(tmp_path / "native"), marian_model, tokenizer, TEXTS, beam)

    run_cli_checked("export", tmp_path / "native", tmp_path / "exported", "--format", "marian")
    actual = compute_marian_logits(*load_with_transformers(tmp_path / "exported"))
    torch.testing.assert_close(actual, compute_marian_logits(marian_model, tokenizer), atol=1e-5, rtol=0)

    run_cli_checked("export", tmp_path / "native", tmp_path / "ct2", "--format", "ctranslate2")
    pieces = []
    for side, texts in zip(("source", "target"), zip(*PAIRS[:5], strict=True), strict=True):
        processor = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / f"ct2/{side}.model"))
        pieces.append(processor.encode(list(texts), out_type=str))
    results = ctranslate2.Translator(str(tmp_path / "ct2")).score_batch(
        [[">>deu<<", *source] for source in pieces[0]], pieces[1]
    )
    expected = list(Translator.load(tmp_path / "native", "fp32", "cpu", target_lang="de").score(PAIRS[:5]))
    assert [sum(result.log_probs) / len(result.log_probs) for result in results] == pytest.approx(expected, abs=1e-4)


def test_import_matches_transformers_at_opus_mt_model_size(tmp_path):
    marian_model, tokenizer = save_random_marian_model(
        tmp_path / "marian", vocab_size=58_101, d_model=512, layers=6, heads=8
    )
    run_cli_checked("import", tmp_path / "marian", tmp_path / "native")
    assert_same_logits(tmp_path / "native", marian_model, tokenizer)
    for beam in (1, 4):
        assert_same_search_results(load_model(tmp_path / "native"), marian_model, tokenizer, ["The dog"], beam)


@pytest.mark.parametrize("beam", [1, 4])
def test_ctranslate2_export_produces_identical_translations(demo_run, translator, tmp_path, beam):
    run_cli_checked("export", demo_run, tmp_path / "ct2", "--format", "ctranslate2")
    processor = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "ct2/tokenizer.model"))
    ct2_translator = ctranslate2.Translator(str(tmp_path / "ct2"), intra_threads=1)
    results = [  # batch size 1, so that a repeating translation is truncated at the same per-sentence length limit
        ct2_translator.translate_batch(
            [source], beam_size=beam, max_decoding_length=SearchOptions().get_length_limit(len(source))
        )[0]
        for source in processor.encode(SOURCES, out_type=str)
    ]
    assert [processor.decode(result.hypotheses[0]) for result in results] == translator.translate(SOURCES, beam)


def test_marian_export_produces_identical_translations(demo_run, translator, tmp_path):
    run_cli_checked("export", demo_run, tmp_path / "marian", "--format", "marian")
    model, tokenizer = load_with_transformers(tmp_path / "marian")
    sources = SOURCES[:50]
    expected = translator.translate(sources)
    outputs = model.generate(**tokenizer(sources, padding=True, return_tensors="pt"))
    assert tokenizer.batch_decode(outputs, skip_special_tokens=True) == expected
    assert Translator.load(tmp_path / "marian", "fp32", "cpu").translate(sources) == expected


def test_pre_norm_model_exports_to_ctranslate2_but_not_to_marian(tmp_path):
    save_model(make_untrained_model(pre_norm=True), tmp_path / "native")
    assert "model.pre_norm" in run_cli("export", tmp_path / "native", tmp_path / "out", "--format", "marian").stderr
    run_cli_checked("export", tmp_path / "native", tmp_path / "out", "--format", "ctranslate2")
    processor = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "out/tokenizer.model"))
    source_pieces, target_pieces = processor.encode(list(PAIRS[0]), out_type=str)
    [result] = ctranslate2.Translator(str(tmp_path / "out")).score_batch([source_pieces], [target_pieces])
    [expected] = Translator.load(tmp_path / "native", "fp32", "cpu").score(PAIRS[:1])
    assert sum(result.log_probs) / len(result.log_probs) == pytest.approx(expected, abs=1e-4)
    assert (
        "already exists" in run_cli("export", tmp_path / "native", tmp_path / "out", "--format", "ctranslate2").stderr
    )


@pytest.fixture(scope="module")
def marian_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marian") / "model"
    save_random_marian_model(directory)
    return directory


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"scale_embedding": False}, {}, "scale_embedding"),
        ({"normalize_before": True}, {}, "normalize_before"),
        ({"activation_function": "gelu_new"}, {}, "gelu_new"),
        ({"decoder_attention_heads": 2}, {}, "decoder_attention_heads"),
        ({"share_encoder_decoder_embeddings": False}, {}, "share_encoder_decoder_embeddings"),
        ({"decoder_layers": 1}, {}, "unexpected tensors"),
        ({"decoder_layers": 3}, {}, "missing key 'model.decoder.layers.2"),
        ({}, {"model.encoder.layer_norm.weight": torch.ones(32)}, "model.encoder.layer_norm.weight"),
        ({}, {"lm_head.weight": torch.ones(3, 32)}, "not tied"),
        ({}, {"model.encoder.embed_positions.weight": torch.ones(9, 32)}, "sinusoidal"),
    ],
)
def test_import_rejects_unsupported_settings_and_tensors(marian_directory, tmp_path, settings, tensors, message):
    directory = shutil.copytree(marian_directory, tmp_path / "marian")
    config_path, weights_path = directory / "config.json", directory / "model.safetensors"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    weights = safetensors.torch.load_file(marian_directory / "model.safetensors")
    safetensors.torch.save_file(weights | tensors, weights_path)
    result = run_cli("import", directory, tmp_path / "native")
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "native").exists()


def test_initial_model_remains_best_if_fine_tuning_degrades_it(demo_run, tmp_path):
    write_corpus(tmp_path / "memory", generate_demo_pairs("train")[:200])
    data_overrides = ["data.source_lang=en", "data.target_lang=de", f"data.train={tmp_path / 'memory'}"]
    train_overrides = [f"train.init_from={demo_run}", "train.learning_rate=0.5", "train.max_steps=3"]
    run_cli_checked("train", "finetune", f"output={tmp_path / 'run'}", *data_overrides, *train_overrides)
    assert load_metadata(tmp_path / "run/best/model.safetensors")["step"] == 0
