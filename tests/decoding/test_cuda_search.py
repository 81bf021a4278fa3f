"""The device-side search equals the host-side one, on a CPU mock of CUDA graphs and on a GPU."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.helpers import make_untrained_model
from tests.mock_graphs import FailingGraphDriver, RecordOperators, StaleGraphDriver, use_mock_graphs
from transformer.decoding.backend import SearchOptions
from transformer.decoding.cuda import backend as backend_module
from transformer.decoding.cuda import search as search_module
from transformer.decoding.cuda.backend import CudaBackend
from transformer.decoding.eager import EagerBackend

CPU = torch.device("cpu")
SOURCES = [[5, 6, 7], [8], [9] * 20, [10, 11], [12] * 7]


def make_model(seed=0, end_bias=3.0):
    torch.manual_seed(seed)
    model = make_untrained_model(output_bias=True)
    model.network.generator.bias.data[model.tokenizer.eos_id] = end_bias  # so that sentences end at different steps
    return model


def create_mock_backend(model, *arguments, **keywords):
    with use_mock_graphs(*arguments, **keywords):
        return CudaBackend(model, CPU, torch.float64)


def assert_matches_host_search(backend, sources, options):
    expected = EagerBackend(backend.model, CPU, backend.network.embedding.weight.dtype).search_batch(sources, options)
    for actual_list, expected_list in zip(backend.search_batch(sources, options), expected, strict=True):
        assert [(x.tokens, x.hit_limit) for x in actual_list] == [(x.tokens, x.hit_limit) for x in expected_list]
        assert [x.score for x in actual_list] == pytest.approx([x.score for x in expected_list], abs=1e-3)
    return expected


SEARCH_OPTIONS = st.builds(
    SearchOptions,
    beam=st.sampled_from([1, 2, 4, 7]),
    length_penalty=st.sampled_from([0, 0.6, 1]),
    length_offset=st.sampled_from([0, 5]),
    prune=st.sampled_from([None, 0.5, 1.5, 4]),
    max_length=st.sampled_from([None, 1, 15, 16]),
) | st.builds(SearchOptions, beam=st.just(1), seed=st.integers(0, 9), temperature=st.sampled_from([0.5, 1, 2]))


@settings(max_examples=20)
@given(st.integers(0, 99), st.floats(0, 4), SEARCH_OPTIONS, st.lists(st.integers(1, 18), min_size=1, max_size=9))
def test_search_matches_host_search_on_random_models(monkeypatch, seed, end_bias, options, lengths):
    monkeypatch.setattr(search_module, "MIN_COMPACTED_ROWS", 1)
    backend, rng = create_mock_backend(make_model(seed, end_bias)), random.Random(seed)
    for _ in range(2):  # the second batch only replays, with other inputs
        assert_matches_host_search(backend, [rng.choices(range(4, 400), k=length) for length in lengths], options)
    assert backend.runner.is_enabled


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"beam": 1}, {"beam": 4}, {"beam": 5, "prune": None, "length_offset": 5}, {"beam": 1, "seed": 1}]
)
def test_search_on_a_gpu_matches_host_search(options):
    backend, rng = CudaBackend(make_model(), torch.device("cuda"), torch.float32), random.Random(0)
    for count in (100, 100, 1):
        sources = [rng.choices(range(4, 400), k=rng.randint(1, 20)) for _ in range(count)]
        assert_matches_host_search(backend, sources, SearchOptions(**options))
    assert backend.runner.graphs


def test_steps_after_warm_up_only_replay():
    backend, options = create_mock_backend(make_model(end_bias=-20)), SearchOptions(prune=None)
    counts = {}
    for max_length in (15, 15, 3, 11):  # all have the same shape, and the first is the warm-up
        driver = backend.runner.driver
        capture_count, replay_count = driver.capture_count, driver.replay_count
        with RecordOperators() as recorder:
            backend.search_batch(SOURCES, options.model_copy(update={"max_length": max_length}))
        counts[max_length] = len(recorder.operators), recorder.count_synchronizations()
    assert (driver.capture_count - capture_count, driver.replay_count - replay_count) == (0, 12)
    # Eight more steps add two polls of three operators each, and nothing else.
    assert (counts[11][0] - counts[3][0], counts[11][1] - counts[3][1]) == (6, 2)


@pytest.mark.parametrize(
    ("driver_class", "cause"), [(FailingGraphDriver, "injected capture failure"), (StaleGraphDriver, "replay differs")]
)
def test_failed_capture_or_wrong_replay_gives_right_results_and_one_warning(driver_class, cause, warning_messages):
    backend = create_mock_backend(make_model(), driver_class)
    for beam in (4, 1):
        assert_matches_host_search(backend, SOURCES, SearchOptions(beam=beam))
    [message] = warning_messages
    assert cause in message and "\n" not in message


def test_batches_stay_under_the_memory_bound():
    free_bytes = 4_000_000
    backend = create_mock_backend(make_model(), free_bytes=free_bytes)
    assert_matches_host_search(backend, SOURCES * 8, SearchOptions())
    assert 0 < backend.caches[0].nbytes < free_bytes / 4
    assert 1 < max(shape.sentence_count for shape, _ in backend.searches) < 40


def test_shapes_share_memory_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(backend_module, "MAX_SHAPE_COUNT", 3)
    backend = create_mock_backend(make_model())
    for count in (1, 5, 1, 2, 3, 5, 1):  # the cache grows, is reused, and overflows the shape limit
        assert_matches_host_search(backend, SOURCES[:count], SearchOptions(max_length=5))
        assert len(backend.searches) <= 3
        assert {search for search, _ in backend.runner.graphs} == set(map(id, backend.searches.values()))


def test_overflow_in_one_batch_does_not_affect_the_next():
    backend = create_mock_backend(make_model())
    assert_matches_host_search(backend, SOURCES, SearchOptions())
    backend.caches[0].fill_(torch.nan)
    assert_matches_host_search(backend, SOURCES, SearchOptions())


def test_deleting_the_backend_frees_its_memory_without_the_garbage_collector():
    backend = create_mock_backend(make_model())
    backend.search_batch(SOURCES, SearchOptions(max_length=2))
    references = [weakref.ref(x) for x in (backend.runner, *backend.searches.values())]
    del backend
    assert [reference() for reference in references] == [None, None]


def test_edited_output_layer_is_called():
    model = make_model()
    model.network.generator = nn.Sequential(nn.Tanh(), model.network.generator)
    assert_matches_host_search(create_mock_backend(model), SOURCES, SearchOptions())


def test_concurrent_callers_get_their_own_results():
    backend = create_mock_backend(make_model())
    batches = [[[token, token + 1]] for token in range(10, 22)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda sources: assert_matches_host_search(backend, sources, SearchOptions()), batches))
