import random
import re
import shutil
from collections import Counter
from dataclasses import replace

import ctranslate2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_small_config, make_untrained_model, run_cli, write_corpus
from transformer import Translator
from transformer.config import DecodeConfig
from transformer.data.demo import generate_demo_pairs
from transformer.data.shortlist import Shortlist
from transformer.decoding.backend import SearchOptions
from transformer.decoding.onnx.backend import OnnxBackend
from transformer.decoding.onnx.decoder import OnnxDecoder
from transformer.errors import UserError
from transformer.storage import SHORTLIST_FILE, load_model, save_model, save_tensors
from transformer.text.tokenizer import JointTokenizer
from transformer.training.trainer import train

LINES = ["The dog sees a red ball.", "A child sleeps.", "The old cat gives the dog a ball because the child sleeps."]


def make_random_shortlist(vocab_size, common_count=32, lexicon_width=6):
    generator = torch.Generator().manual_seed(0)
    lexicon_ids = torch.randint(vocab_size, (vocab_size, lexicon_width), generator=generator, dtype=torch.int32)
    lexicon_weights = torch.rand(vocab_size, lexicon_width, generator=generator)
    return Shortlist(torch.arange(common_count), lexicon_ids, lexicon_weights)


@pytest.fixture
def model():
    model = make_untrained_model(d_model=64)
    model.network.requires_grad_(False)
    return replace(model, shortlist=make_random_shortlist(len(model.tokenizer)))


@pytest.fixture(scope="module")
def synthetic_run(tmp_path_factory):
    """(run directory, held-out pairs) for a synthetic language pair with a one-to-one word alignment."""
    directory, rng = tmp_path_factory.mktemp("shortlist"), random.Random(0)
    dictionary = {}
    for _ in range(3000):
        source_word = "".join(rng.choices("abcdefghijklm", k=3))
        dictionary[source_word] = "".join(rng.choices("nopqrstuvwxyz", k=3))
    word_pairs, pairs = list(dictionary.items()), []
    for _ in range(11_000):
        source_words, target_words = zip(*rng.choices(word_pairs, k=4), strict=True)
        pairs.append((" ".join(source_words), " ".join(target_words)))
    train_corpus = write_corpus(directory / "train", pairs[100:])
    valid_corpus = write_corpus(directory / "valid", pairs[:1])
    data_overrides = f"data.train={train_corpus}", f"data.valid={valid_corpus}", "data.vocab_size=3000"
    train(make_small_config(directory / "run", *data_overrides, "train.max_steps=1", "train.head_start=false"))
    return directory / "run", pairs[:100]


@given(st.lists(st.lists(st.integers(0, 99), min_size=5, max_size=5), min_size=1, max_size=4), st.integers(1, 68))
def test_candidates_are_uncommon_tokens_with_highest_total_weight(sources, candidate_count):
    shortlist = make_random_shortlist(100)
    batch_candidates = shortlist.select_candidates(torch.tensor(sources), candidate_count).tolist()
    for source, candidates in zip(sources, batch_candidates, strict=True):
        total_weights = Counter()
        for token in source:
            for target_id, weight in zip(shortlist.companions[token].tolist(), shortlist.weights[token], strict=True):
                total_weights[target_id] += weight.item()
        assert len(set(candidates)) == candidate_count
        assert min(candidates) >= 32
        expected_weights = sorted(total_weights[token] for token in range(32, 100))[-candidate_count:]
        assert sorted(total_weights[token] for token in candidates) == pytest.approx(expected_weights)


def test_learned_shortlist_covers_source_tokens_and_held_out_targets(synthetic_run):
    run_directory, held_out_pairs = synthetic_run
    model = load_model(run_directory)
    common_ids, is_missing = set(model.shortlist.common.tolist()), []
    assert len(common_ids) <= len(model.tokenizer) // 2
    for source, target in held_out_pairs:
        source_ids = model.tokenizer.encode(source)
        [candidates] = model.shortlist.select_candidates(torch.tensor([source_ids]), 16).tolist()
        shortlist_ids = common_ids | set(candidates)
        assert set(source_ids) <= shortlist_ids
        is_missing += [token not in shortlist_ids for token in model.tokenizer.encode(target, target=True)]
    assert sum(is_missing) <= 0.01 * len(is_missing)


def test_no_shortlist_is_built_for_small_corpus(tmp_path):
    train(make_small_config(tmp_path / "small", "train.max_steps=1"))
    assert load_model(tmp_path / "small").shortlist is None


@pytest.mark.parametrize(
    ("text", "expected"), [("a (9/11)", " 9/11"), ("(dog)", " dog"), ("a Katze", "Katze"), ("a Hund-Ball", "Hund Ball")]
)
def test_shortlist_can_spell_a_source_word_with_or_without_a_leading_space(model, text, expected):
    tokenizer, vocab_size = model.tokenizer, len(model.tokenizer)
    only_copies = Shortlist(torch.arange(4), torch.arange(vocab_size)[:, None], torch.full((vocab_size, 1), 1e4))
    shortlist = OnnxBackend(replace(model, shortlist=only_copies), int8=True).onnx_models[0].shortlist_output.shortlist
    source = tokenizer.encode(text)
    [candidates] = shortlist.select_candidates(torch.tensor([source]), 4 * len(source)).tolist()
    pieces = {tokenizer.decode([tokenizer.encode("\n")[-1], token])[1:] for token in candidates} - {""}
    assert re.fullmatch(f"({'|'.join(map(re.escape, pieces))})+", expected)


@torch.inference_mode()
def test_shortlist_logits_match_full_vocabulary_and_remainder_is_mean_of_uncommon_logits(model):
    sources, beam = [[5, 9, 3], [70, 71, 72, 73, 3]], 3
    backend = OnnxBackend(model, int8=True)
    shortlist_decoder = OnnxDecoder(backend.onnx_models[0], 1, sources, beam)
    full_decoder = OnnxDecoder(backend.full_vocabulary_models[0], 1, sources, beam)
    active_mask = np.array([[True, False, True], [True, True, True]])
    tokens = torch.randint(4, 32, (2, beam)).numpy()
    shortlist_logits, full_logits = (
        torch.from_numpy(decoder.apply_row_scales(decoder.decode_step(tokens, active_mask)))
        for decoder in (shortlist_decoder, full_decoder)
    )
    column_ids = torch.from_numpy(shortlist_decoder.column_ids[[0, 0, 1, 1, 1], :-1])
    torch.testing.assert_close(shortlist_logits[:, :-1], full_logits.gather(1, column_ids))
    remainder_logits = shortlist_logits[:, -1] - shortlist_decoder.shortlist_output.remainder_bias
    torch.testing.assert_close(remainder_logits, full_logits[:, 32:].mean(1), atol=0.02, rtol=0)


@pytest.mark.parametrize("beam", [1, 4])
def test_search_is_batch_invariant_and_restricted_to_each_sentence_shortlist(model, beam):
    model.network.embedding.weight.mul_(0.1)  # with nearly uniform logits, the remainder column is the argmax
    backend, eos_id = OnnxBackend(model, int8=True), model.tokenizer.eos_id
    sources = [torch.randint(4, 400, (length,)).tolist() for length in (1, 2, 5, 7, 7, 9, 14)]
    results = backend.search_batch(sources, SearchOptions(beam=beam))
    assert results == backend.search_batch(sources, SearchOptions(beam=beam, batch_size=1))
    for source, (best, *_) in zip(sources, results, strict=True):
        padded_source = [*source, eos_id] + [0] * (15 - len(source))
        [candidates] = (
            backend.onnx_models[0]
            .shortlist_output.shortlist.select_candidates(torch.tensor([padded_source]), 63)
            .tolist()
        )
        assert set(best.tokens) <= {*range(32), *candidates}


def test_shortlist_that_covers_output_tokens_does_not_change_translations(demo_run, tmp_path):
    model = load_model(demo_run)
    expected = Translator.load(demo_run, device="cpu").translate(LINES)
    shortlist = make_random_shortlist(len(model.tokenizer), lexicon_width=40)
    output_ids = sorted({token for line in expected for token in model.tokenizer.encode(line, target=True)})
    shortlist.companions[model.tokenizer.eos_id, : len(output_ids)] = torch.tensor(output_ids)
    shortlist.weights[model.tokenizer.eos_id, : len(output_ids)] = 100
    save_model(replace(model, shortlist=shortlist), tmp_path / "model")
    assert Translator.load(tmp_path / "model", device="cpu").translate(LINES) == expected


def test_only_int8_translation_uses_shortlist(demo_run, tmp_path):
    model = load_model(demo_run)
    model = replace(model, shortlist=make_random_shortlist(len(model.tokenizer)))
    save_model(model, tmp_path / "enabled")
    disabled_info = model.info.model_copy(update={"decode": DecodeConfig(shortlist=False)})
    save_model(replace(model, info=disabled_info), tmp_path / "disabled")
    reference, enabled, disabled = (
        Translator.load(path, device="cpu") for path in (demo_run, tmp_path / "enabled", tmp_path / "disabled")
    )
    expected = reference.translate(LINES)
    assert enabled.translate(LINES) != expected
    assert disabled.translate(LINES) == expected
    assert Translator.load(tmp_path / "enabled", "fp32", "cpu").translate(LINES) == expected
    assert list(enabled.n_best(LINES, 2)) == list(reference.n_best(LINES, 2))
    assert list(enabled.sample(LINES, 1)) == list(reference.sample(LINES, 1))
    pairs = list(zip(LINES, expected, strict=True))
    assert list(enabled.score(pairs)) == list(reference.score(pairs))


def test_corrupt_or_mismatched_shortlist_is_rejected(model, synthetic_run, tmp_path):
    other_run, _ = synthetic_run
    save_model(model, tmp_path / "model")
    path = tmp_path / "model" / SHORTLIST_FILE
    for corrupt_file in (
        lambda: path.write_bytes(path.read_bytes()[:-9]),
        lambda: save_tensors(path, {"other": torch.ones(1)}),
        lambda: shutil.copy(other_run / "last" / SHORTLIST_FILE, path),
    ):
        corrupt_file()
        with pytest.raises(UserError, match="is corrupt"):
            load_model(tmp_path / "model")


@pytest.mark.parametrize("file_name", [SHORTLIST_FILE, "model.safetensors", "tokenizer.model"])
def test_file_from_another_model_with_same_vocab_size_is_rejected(model, tmp_path, file_name):
    uppercase_pairs = [(source.upper(), target.upper()) for source, target in generate_demo_pairs("train")[:1000]]
    other_model = replace(model, tokenizer=JointTokenizer.train(uppercase_pairs, len(model.tokenizer)))
    assert len(other_model.tokenizer) == len(model.tokenizer)
    save_model(model, tmp_path / "model")
    save_model(other_model, tmp_path / "other")
    shutil.copy(tmp_path / "other" / file_name, tmp_path / "model")
    with pytest.raises(UserError, match="belong to different models"):
        load_model(tmp_path / "model")


def test_ctranslate2_export_writes_shortlist_as_vocabulary_map(model, tmp_path):
    save_model(model, tmp_path / "model")
    assert run_cli("export", tmp_path / "model", tmp_path / "ct2", "--format", "ctranslate2").exit_code == 0
    source_ids, get_piece = model.tokenizer.encode(LINES[1]), model.tokenizer.get_piece
    source_pieces = list(map(get_piece, source_ids))
    samples = ctranslate2.Translator(str(tmp_path / "ct2")).translate_batch(
        [source_pieces] * 100, beam_size=1, sampling_topk=0, sampling_temperature=100, use_vmap=True
    )
    special_ids = set(range(4))
    shortlist_ids = {*range(32), *model.shortlist.companions[source_ids].flatten().tolist()}
    sampled_pieces = {piece for sample in samples for piece in sample.hypotheses[0]}
    assert sampled_pieces - set(map(get_piece, special_ids)) == set(map(get_piece, shortlist_ids - special_ids))
