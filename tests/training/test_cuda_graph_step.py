"""The captured train step equals the eager one, on a CPU mock of CUDA graphs."""

from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_identical, get_demo_tokenizer, make_small_config, read_metrics
from tests.mock_graphs import FailingGraphDriver, RecordOperators, StaleGraphDriver, use_mock_graph_training
from tests.training.steps import StepRunner, make_random_pairs
from transformer.config import TrainConfig
from transformer.data.sampler import BatchSampler
from transformer.data.token_store import TokenStore
from transformer.runtime.distributed import DistributedContext
from transformer.training.step import compilation, cuda_graph, factory
from transformer.training.step.collate import PackedCollator, UniformStepCollator
from transformer.training.step.static_batch import ShapeSelector, StaticBatch
from transformer.training.step.tiled_attention import create_tiled_layouts
from transformer.training.trainer import train

CPU = torch.device("cpu")
STORE = TokenStore.from_ids(make_random_pairs([(length % 13 + 1, length % 7 + 1) for length in range(60)]))
# The fourth batch needs a larger shape, and the others replay the graphs on new inputs.
BATCHES = [np.arange(*bounds) for bounds in ((0, 9), (9, 17), (20, 29), (0, 50), (8, 57), (5, 6))]
PAIR_LENGTHS = st.lists(st.tuples(st.integers(0, 63), st.integers(0, 63)), min_size=1, max_size=30)


@pytest.fixture(autouse=True)
def _disable_autocast(monkeypatch):
    """fp16 then tests only the loss scaling. A CPU may emulate fp16 arithmetic very slowly."""
    monkeypatch.setattr(cuda_graph, "use_autocast", lambda *_: nullcontext())


def run_steps(runner, batches=BATCHES):
    losses = [runner.run_step(step, STORE, batch, 0.002 * step) for step, batch in enumerate(batches, 1)]
    return torch.stack(losses), runner.optimizer.state_dict()


def make_runner(*overrides, **network_arguments):
    """A large eps keeps Adam from amplifying the rounding error in gradients that are zero in theory."""
    return StepRunner("train.eps=0.001", *overrides, output_bias=True, **network_arguments)


def assert_same_run(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def collate_lengths(lengths):
    store = TokenStore.from_ids(make_random_pairs(lengths))
    return PackedCollator(get_demo_tokenizer(), 2, varlen_max_length=64).collate_pairs(store, np.arange(len(store)))


def pad_batch(batch, selector):
    static_batch = StaticBatch(selector.select_shape(batch), batch, CPU)
    static_batch.load_batch(batch)
    return static_batch.read_batch()


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.optimizer=adam", "train.clip_norm=null"],
        ["train.micro_batch_tokens=150"],
        ["train.consistency=1.5", "train.label_smoothing=0.2"],
    ],
    ids=["adam", "accumulation", "consistency"],
)
def test_losses_weights_and_optimizer_state_match_the_eager_step(overrides):
    expected = run_steps(make_runner(*overrides))
    with use_mock_graph_training():
        runner = make_runner(*overrides)
        assert_same_run(run_steps(runner), expected)
    assert set(runner.train_step.runner.graphs) == {"backward", "update"}


def test_dropout_masks_follow_the_seed_in_replays():
    results = []
    for is_enabled in (True, False):
        with use_mock_graph_training():
            runner = make_runner(
                "train.micro_batch_tokens=150",
                "train.token_dropout=0.1",
                f"train.enforce_eager={not is_enabled}",
                dropout=0.3,
            )
            results.append(run_steps(runner))
            assert bool(runner.train_step.runner.graphs) == is_enabled
    assert_identical(*results)


@pytest.mark.parametrize(
    ("driver_class", "cause"), [(FailingGraphDriver, "injected capture failure"), (StaleGraphDriver, "replay differs")]
)
def test_failed_capture_or_wrong_replay_gives_right_results_and_one_warning(driver_class, cause, warning_messages):
    expected = run_steps(make_runner())
    with use_mock_graph_training(driver_class):
        assert_same_run(run_steps(make_runner()), expected)
    [message] = warning_messages
    assert cause in message


@pytest.mark.parametrize("overrides", [[], ["train.micro_batch_tokens=20", "train.precision=fp16"]])
def test_step_after_warm_up_neither_synchronizes_nor_captures(overrides):
    with use_mock_graph_training():
        runner = make_runner(*overrides)
        run_steps(runner, BATCHES[:2])
        driver = runner.train_step.runner.driver
        capture_count, replay_count = driver.capture_count, driver.replay_count
        with RecordOperators() as recorder:
            runner.run_step(3, STORE, BATCHES[1], 0.01)
    assert (driver.capture_count, recorder.count_synchronizations()) == (capture_count, 0)
    assert driver.replay_count - replay_count == 1 + runner.collator.micro_batch_count == (5 if overrides else 2)
    assert len(recorder.operators) + driver.replay_count - replay_count <= 20


@pytest.mark.parametrize("warm_up_count", [0, 1, 2])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_non_finite_step_is_skipped_before_and_after_capture(precision, warm_up_count, warning_messages):
    with use_mock_graph_training():
        runner = make_runner(f"train.precision={precision}")
        for step in range(warm_up_count):
            runner.run_step(step, STORE, BATCHES[0], 0.01)
        gain = runner.network.encoder.layers[0].around_feed_forward.norm.weight.data
        gain[0] = torch.inf
        weights = [parameter.detach().clone() for parameter in runner.network.parameters()]
        runner.run_step(5, STORE, BATCHES[0], 0.01)
        assert_identical([parameter.detach() for parameter in runner.network.parameters()], weights)
        assert runner.optimizer.consecutive_skip_count == 1
        assert runner.optimizer.scaler.get_scale() == {"fp32": 1, "fp16": 2**11}[precision]
        gain[0] = 1
        assert runner.run_step(6, STORE, BATCHES[0], 0.01).isfinite()
        assert runner.optimizer.consecutive_skip_count == 0
    assert len(runner.train_step.runner.graphs) == 2 and not warning_messages


@pytest.mark.parametrize("failing_call", [0, 2])
def test_no_memory_for_the_check_gives_right_results_and_one_warning(failing_call, warning_messages):
    expected, clone_tensor, call_indices = run_steps(make_runner(), BATCHES[:3]), torch.Tensor.clone, count()

    def clone_or_fail(tensor):
        if next(call_indices) == failing_call:  # before and after the eager run
            raise torch.OutOfMemoryError("injected")
        return clone_tensor(tensor)

    with use_mock_graph_training():
        runner = make_runner()
        with patch.object(torch.Tensor, "clone", clone_or_fail):
            assert_same_run(run_steps(runner, BATCHES[:3]), expected)
    [message] = warning_messages
    assert "OutOfMemoryError" in message


def test_resumed_step_continues_the_run():
    with use_mock_graph_training():
        runner, resumed = make_runner(), make_runner()
        resumed.optimizer.load_state_dict(run_steps(runner, BATCHES[:3])[1])
        assert_same_run(run_steps(resumed, BATCHES[:3]), run_steps(runner, BATCHES[:3]))


def test_run_trains_validates_and_saves(tmp_path, warning_messages):
    with use_mock_graph_training():
        train(
            make_small_config(
                tmp_path / "run", "train.precision=fp32", "train.both_directions=0.5", "train.log_every=5"
            )
        )
    losses = [record["loss"] for record in read_metrics(tmp_path / "run", "loss")]
    assert losses[-1] < losses[0] and (tmp_path / "run/best/model.safetensors").exists()
    assert not [message for message in warning_messages if "CUDA" in message]


@settings(max_examples=25)
@given(st.lists(PAIR_LENGTHS, min_size=1, max_size=4))
def test_padding_forms_valid_sentences_and_keeps_the_batch(batch_lengths):
    selector = ShapeSelector()
    for batch in map(collate_lengths, batch_lengths):
        padded = pad_batch(batch, selector)
        for name in ("source", "source_positions", "target", "target_positions"):
            assert torch.equal(getattr(padded, name)[: len(getattr(batch, name))], getattr(batch, name))
        assert torch.equal(padded.labels[padded.label_mask], batch.labels)
        index = padded.attention_index
        for offsets, tokens in ((index.source_offsets, padded.source), (index.target_offsets, padded.target)):
            assert 1 <= offsets.diff().min() <= offsets.diff().max() <= 64
            assert (offsets[0], offsets[-1], len(tokens) % 128) == (0, len(tokens), 0)


@pytest.mark.parametrize(("micro_batch_tokens", "world_size"), [(10**6, 1), (8000, 1), (10**6, 2)])
def test_epoch_of_news_like_lengths_needs_few_shapes_and_little_padding(micro_batch_tokens, world_size):
    rng = np.random.default_rng(0)
    source_lengths = rng.gamma(2.7, 9, 60_000)
    lengths = np.stack([source_lengths, source_lengths * rng.lognormal(0.05, 0.22, 60_000)], 1).clip(1, 256).astype(int)
    store = TokenStore(np.full(600, 5), np.zeros(len(lengths), int), lengths)
    config = TrainConfig(max_steps=1, micro_batch_tokens=micro_batch_tokens)
    packed_collator, context = PackedCollator(get_demo_tokenizer(), 8, 257), DistributedContext(CPU, 0, world_size)
    collator = UniformStepCollator(packed_collator, config, 1, store, context, max_worker_count=1)
    sampler, selector = BatchSampler(store, [len(store)], [1], seed=1), ShapeSelector()
    shapes, token_count, position = [], 0, 0
    while position < len(store):
        pair_indices = sampler.get_batch(position, 25_000)
        position += len(pair_indices)
        for batch in collator.collate_step(store, pair_indices, 1).micro_batches:
            shapes.append(selector.select_shape(batch))
            token_count += len(batch.source) + len(batch.target)
    assert len(set(shapes)) <= 4
    assert token_count > 0.95 * sum(shape.source_tokens + shape.target_tokens for shape in shapes)


def test_shape_shrinks_when_batches_stay_smaller():
    selector, small_batch = ShapeSelector(), collate_lengths([(10, 40)] * 20)
    selector.select_shape(collate_lengths([(40, 40)] * 20))
    shapes = [selector.select_shape(small_batch) for _ in range(250)]
    assert shapes[100].source_tokens >= 820 and shapes[-1].source_tokens < 400


def test_micro_batch_size_follows_free_memory_unless_it_is_configured():
    def get_micro_batch_tokens(free_bytes, *overrides):
        with use_mock_graph_training(free_bytes=free_bytes):
            return make_runner(*overrides).collator.config.micro_batch_tokens

    assert get_micro_batch_tokens(2**31) == pytest.approx(2 * get_micro_batch_tokens(2**30), rel=0.01)
    assert get_micro_batch_tokens(0) > 0
    assert get_micro_batch_tokens(2**30, "train.micro_batch_tokens=77") == 77


@settings(max_examples=15)
@given(PAIR_LENGTHS)
def test_tiles_cover_exactly_the_scores_within_each_sentence(lengths):
    batch = pad_batch(collate_lengths(lengths), ShapeSelector())
    index = batch.attention_index
    source, target = (torch.repeat_interleave(x.diff()) for x in (index.source_offsets, index.target_offsets))
    expected_masks = source[:, None] == source, (target[:, None] == target).tril(), target[:, None] == source
    for layout, expected in zip(create_tiled_layouts(batch), expected_masks, strict=True):
        query_indices, key_indices = map(torch.arange, expected.shape)
        assert torch.equal(layout.block_mask.mask_mod(0, 0, query_indices[:, None], key_indices), expected)
        expected_tiles = expected.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).any(dim=(1, 3))
        assert torch.equal(layout.block_mask.to_dense()[0, 0].bool(), expected_tiles)


def raise_compiler_error(graph, example_inputs):
    raise RuntimeError("injected compiler failure")


def compile_wrongly(graph, example_inputs):
    return lambda *inputs: [-output for output in graph(*inputs)]


@contextmanager
def create_compiled_runner(backend, **network_arguments):
    torch.compiler.reset()
    with (
        use_mock_graph_training(),
        patch.object(factory, "has_triton", return_value=True),
        patch.object(compilation.torch, "compile", partial(torch.compile, backend=backend)),
        patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),  # it has no CPU backward kernel
    ):
        runner = make_runner("train.compile=true", d_model=32, **network_arguments)
        runner.train_step.runner.is_enabled = False  # the mock cannot record FlexAttention
        yield runner


def test_compiled_layers_share_graphs_and_match_the_eager_step(warning_messages):
    batches = [np.arange(count) % len(STORE) for count in (40, 41, 70, 100)]  # three shapes
    graphs, expected = [], run_steps(make_runner(d_model=32), batches)
    with create_compiled_runner(lambda graph, _: graphs.append(graph) or graph.forward) as runner:
        assert_same_run(run_steps(runner, batches), expected)
    assert runner.train_step.compiler.is_verified and not warning_messages
    assert len(graphs) == 4  # for each class of layer: the first shape, then any shape
    assert all("flex_attention" in graph.code for graph in graphs)


@pytest.mark.parametrize(
    ("backend", "cause"), [(raise_compiler_error, "injected compiler failure"), (compile_wrongly, "differs")]
)
def test_failed_or_wrong_compilation_gives_right_results_and_one_warning(backend, cause, warning_messages):
    expected = run_steps(make_runner(d_model=32), BATCHES[:2])
    with create_compiled_runner(backend) as runner:
        assert_same_run(run_steps(runner, BATCHES[:2]), expected)
    [message] = warning_messages
    assert cause in message


def test_different_dropout_masks_are_not_taken_for_a_wrong_compilation(warning_messages):
    with create_compiled_runner("eager", dropout=0.3, encoder_layers=1, decoder_layers=1) as runner:
        run_steps(runner, BATCHES[:1])
    assert runner.train_step.compiler.is_verified and not warning_messages


@pytest.mark.parametrize(
    ("overrides", "has_triton", "expected"),
    [
        (["train.max_minutes=5"], True, False),
        (["train.max_steps=1000"], True, False),
        (["train.max_minutes=60"], True, True),
        (["train.max_steps=1000000000000"], True, True),
        (["train.max_minutes=60"], False, False),
        (["train.max_minutes=60", "train.compile=false"], True, False),
        (["train.max_minutes=60", "train.enforce_eager=true"], True, False),
        (["train.max_minutes=1", "train.compile=true"], True, True),
    ],
)
def test_only_a_long_budget_is_compiled_by_default(overrides, has_triton, expected):
    with (
        use_mock_graph_training(),
        patch.object(factory, "has_triton", return_value=has_triton),
    ):
        assert make_runner(*overrides).train_step.compiler.is_enabled == expected
