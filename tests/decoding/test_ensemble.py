"""On every backend, an ensemble equals the renormalized mean of its members' log-probabilities from `forward`."""

import pickle
from dataclasses import replace

import pytest
import torch

from tests.decoding.test_backends import ALL_BACKENDS, BACKENDS, CPU, SOURCES, TanhAttention, apply_subclasses
from tests.decoding.test_cuda_search import assert_matches_host_search, create_mock_backend
from tests.helpers import get_demo_tokenizer, make_random_network, make_untrained_model, randomize_parameters
from transformer import Translator, UserError
from transformer.data.shortlist import Shortlist
from transformer.decoding.backend import SearchOptions
from transformer.decoding.cuda import search as search_module
from transformer.decoding.eager import EagerBackend
from transformer.decoding.factory import BackendOptions, create_backend
from transformer.decoding.onnx.backend import OnnxBackend
from transformer.storage import load_model, save_model
from transformer.text.tokenizer import JointTokenizer

LINE = "The dog sees a red ball."


@pytest.fixture
def ensemble():
    """The members differ in every dimension."""
    model = make_untrained_model(d_model=32)
    shapes = [{"d_model": 48, "num_heads": 3, "pre_norm": True}, {"decoder_layers": 3, "activation": "gelu"}]
    return replace(model, extra_networks=tuple(make_random_network(len(model.tokenizer), **x) for x in shapes))


@torch.no_grad()
def compute_expected_log_probs(model, source, target):
    """(len(target) + 1, vocabulary)"""
    tokenizer, total = model.tokenizer, 0
    for network in model.networks:
        logits = network(torch.tensor([[*source, tokenizer.eos_id]]), torch.tensor([[tokenizer.bos_id, *target]]))[0]
        logits[:, tokenizer.banned_ids] = -torch.inf
        total += logits.log_softmax(1)
    return (total / len(model.networks)).log_softmax(1)


def compute_expected_score(model, source, target):
    labels = [*target, model.tokenizer.eos_id]
    return float(compute_expected_log_probs(model, source, target)[range(len(labels)), labels].mean())


@pytest.mark.parametrize("backend_name", ALL_BACKENDS)
def test_scores_of_beam_search_sampling_and_pairs_match_the_forward_passes(ensemble, backend_name):
    create, tolerance = BACKENDS[backend_name]
    backend, sources = (
        create(ensemble),
        [[5, 6], [30], [11, 12, 13]],
    )  # their length limits differ, so rows are compacted
    for options in (SearchOptions(beam=3, prune=None), SearchOptions(beam=1, seed=1, max_length=5)):
        results = zip(sources, backend.search_batch(sources, options), strict=True)
        pairs, scores = zip(*(((source, x.tokens), x.score) for source, xs in results for x in xs), strict=True)
        expected = [compute_expected_score(ensemble, *pair) for pair in pairs]
        assert scores == pytest.approx(expected, abs=tolerance)
        assert backend.score_pairs(list(pairs)) == pytest.approx(expected, abs=tolerance)
    first_member = replace(ensemble, extra_networks=())
    assert [compute_expected_score(first_member, *pair) for pair in pairs] != pytest.approx(expected, abs=2 * tolerance)


@pytest.mark.parametrize("backend_name", ALL_BACKENDS)
def test_greedy_search_without_scores_selects_the_most_probable_tokens(ensemble, backend_name):
    create, tolerance = BACKENDS[backend_name]
    ensemble.extra_networks[0].decoder.norm.weight.data *= 0.2  # in int8, its row scales then differ from the others'
    results = create(ensemble).search_batch(SOURCES, SearchOptions(beam=1, need_scores=False, max_length=6))
    for source, [best] in zip(SOURCES, results, strict=True):
        log_probs = compute_expected_log_probs(ensemble, source, best.tokens)[:-1]
        assert (log_probs.amax(1) - log_probs[range(len(best.tokens)), best.tokens]).max() <= tolerance


def test_device_search_matches_host_search_with_compaction_and_replays(ensemble, monkeypatch):
    monkeypatch.setattr(search_module, "MIN_COMPACTED_ROWS", 1)
    backend = create_mock_backend(ensemble)
    # The longest source is in the last row, so compaction must move it once the others reach their length limit.
    [(shape, _)] = backend._plan_batches([[5] * 5] * 4, SearchOptions())
    monkeypatch.setattr(backend, "_plan_batches", lambda *_: [(shape, [0, 1, 2, 3])])
    for token in (5, 50):  # the second batch only replays
        assert_matches_host_search(backend, [[token], [token + 1], [token + 2], [token + 3] * 5], SearchOptions())
    assert backend.runner.is_enabled and backend.runner.driver.replay_count


def test_caches_of_all_members_stay_under_the_memory_bound(ensemble):
    free_bytes = 8_000_000
    backend = create_mock_backend(ensemble, free_bytes=free_bytes)
    backend.search_batch([[5]] * 16, SearchOptions(max_length=2))
    assert 0 < sum(cache.nbytes for cache in backend.caches) < free_bytes / 4


def add_shortlist(model):
    """The tokens below 32 are common, and each source token adds itself."""
    vocab_size = len(model.tokenizer)
    shortlist = Shortlist(torch.arange(32), torch.arange(vocab_size).int()[:, None], torch.ones(vocab_size, 1))
    return replace(model, shortlist=shortlist)


def test_members_share_the_shortlist_of_the_first(ensemble):
    backend, source = OnnxBackend(add_shortlist(ensemble), int8=True), [200, 300, 350]
    [[best]] = backend.search_batch([source], SearchOptions(beam=1, max_length=8))
    shortlist_output = backend.onnx_models[0].shortlist_output
    [column_ids], _ = shortlist_output.select_columns(torch.tensor([[*source, ensemble.tokenizer.eos_id, 0, 0, 0, 0]]))
    log_probs = compute_expected_log_probs(ensemble, source, best.tokens)[:-1]
    selected_log_probs = log_probs[range(len(best.tokens)), best.tokens]
    assert set(best.tokens) <= set(column_ids)
    assert (log_probs[:, column_ids[:-1]].amax(1) - selected_log_probs).max() < 0.15
    assert (log_probs.amax(1) - selected_log_probs).max() > 0.15  # the full vocabulary would give other tokens


def test_member_that_cannot_use_the_shortlist_disables_it_for_all(ensemble):
    member = make_random_network(len(ensemble.tokenizer), output_bias=True)
    member.generator.bias.data[200] = 40
    backend = OnnxBackend(add_shortlist(replace(ensemble, extra_networks=(member,))), int8=True)
    assert backend.search_batch([[5]], SearchOptions(beam=1, max_length=2))[0][0].tokens == [200, 200]


def test_every_member_is_checked_by_the_factory(ensemble, warning_messages):
    untraceable = apply_subclasses(ensemble, TanhAttention).network
    backend = create_backend(replace(ensemble, extra_networks=(untraceable,)), BackendOptions(device="cpu"))
    assert type(backend) is EagerBackend and len(backend.networks) == 2 and "tanh" in warning_messages[0]
    ensemble.extra_networks[1].train()
    with pytest.raises(ValueError, match="evaluation mode"):
        create_backend(ensemble, BackendOptions(device="cpu"))


def test_half_precision_members_are_averaged_in_fp32(ensemble):
    backend, pair = EagerBackend(ensemble, CPU, torch.bfloat16), ([5, 6], [7, 8])
    assert backend._compute_logits([[5, 3]], torch.tensor([[2]])).dtype == torch.float32
    assert backend.score_pairs([pair]) == pytest.approx([compute_expected_score(ensemble, *pair)], abs=0.1)


@pytest.fixture(scope="module")
def member_path(demo_run, tmp_path_factory):
    """The demo model with other weights in its last layer, other corpus statistics and a lower length limit."""
    model, path = load_model(demo_run), tmp_path_factory.mktemp("member") / "model"
    torch.manual_seed(0)
    randomize_parameters(model.network.decoder.layers[-1].around_feed_forward)
    statistics = model.tokenizer.files[JointTokenizer.STATISTICS_FILE] + b"\n"
    tokenizer = JointTokenizer({**model.tokenizer.files, JointTokenizer.STATISTICS_FILE: statistics})
    save_model(replace(model, tokenizer=tokenizer, info=model.info.model_copy(update={"max_source_length": 40})), path)
    return path


def test_translator_uses_the_ensemble_and_length_penalty_also_after_pickling(
    demo_run, member_path, translator, monkeypatch
):
    monkeypatch.chdir(member_path.parent)
    arguments = {"precision": "fp32", "device": "cpu", "glossary": {"cat": "Kater"}, "length_penalty": 0}
    pickled = pickle.dumps(Translator.load(demo_run, ensemble=[member_path.name], **arguments))
    monkeypatch.chdir(demo_run)
    loaded = pickle.loads(pickled)

    [translations] = loaded.n_best([LINE], 2)
    oracle = replace(translator.model, extra_networks=(load_model(member_path).network,))
    source, targets = loaded.tokenizer.encode(LINE), [loaded.tokenizer.encode(x.text) for x in translations]
    expected = [compute_expected_score(oracle, source, target) * (len(target) + 1) for target in targets]
    assert [x.score for x in translations] == pytest.approx(expected, abs=1e-3)
    assert list(loaded.score((LINE, x.text) for x in translations)) == pytest.approx(expected, abs=1e-3)

    assert loaded.model.info.max_source_length == 40
    assert "Kater" in loaded.translate(["The cat sleeps."])[0]
    assert loaded.translate(["The dog sees a <b>red</b> ball."]) == ["Der Hund sieht einen <b>roten</b> Ball."]
    actual_maps, expected_maps = (x.attention(LINE, "Der Hund") for x in (loaded, translator))
    torch.testing.assert_close(actual_maps["cross"].weights, expected_maps["cross"].weights)


def test_incompatible_members_are_refused(demo_run, tmp_path):
    demo_model = load_model(demo_run)
    reversed_info = demo_model.info.model_copy(update={"source_lang": "de", "target_lang": "en"})
    bidirectional_info = demo_model.info.model_copy(update={"directions": [("en", "de"), ("de", "en")]})
    assert get_demo_tokenizer().files != demo_model.tokenizer.files
    save_model(make_untrained_model(), tmp_path / "other")
    save_model(replace(demo_model, info=reversed_info), tmp_path / "reversed")
    save_model(replace(demo_model, info=bidirectional_info), tmp_path / "bidirectional")
    for path, member, message in [
        (demo_run, tmp_path / "other", r"other has a different tokenizer.*data\.tokenizer=RUN"),
        (demo_run, tmp_path / "reversed", "reversed translates de to en, but the first model translates en to de"),
        (tmp_path / "bidirectional", demo_run, "first model translates de to en, en to de"),
        (demo_run, tmp_path / "missing", "missing does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            Translator.load(path, ensemble=[member])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ensemble": "runs/other"}, "must be a list"),
        *(({"length_penalty": value}, "length_penalty") for value in (-1, 11, float("nan"), "long")),
    ],
)
def test_invalid_arguments_are_refused(demo_run, arguments, message):
    with pytest.raises(UserError, match=message):
        Translator.load(demo_run, **arguments)
