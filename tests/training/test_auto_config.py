import json
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import make_small_config, run_cli, write_corpus
from transformer import Transformer
from transformer.config import Config, validate_section
from transformer.data.demo import generate_demo_pairs
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.data.token_store import TokenStore
from transformer.runtime.distributed import DistributedContext
from transformer.training import auto_config, setup
from transformer.training.step import timing
from transformer.training.step.eager import EagerStep

DATA_SECTION = {"source_lang": "en", "target_lang": "de", "train": "corpus"}


def resolve_config(corpus_tokens, model_section=None, device="cpu", tokens_per_second=12_000, **train_section):
    values = {"output": "run", "data": DATA_SECTION, "model": model_section, "train": train_section}
    config = validate_section(Config, values, "test")
    store = TokenStore(np.zeros(0), np.zeros(1000), np.full((1000, 2), corpus_tokens // 1000))
    data = SimpleNamespace(train=store, tokenizer=range(8000))
    with patch.object(auto_config, "measure_tokens_per_second", return_value=tokens_per_second):
        defaults = auto_config.select_hyperparameters(config, data, DistributedContext(torch.device(device)))
    return config.apply_defaults(defaults)


def test_faster_machine_gets_a_larger_model_and_more_regularization():
    slow, fast = (resolve_config(4 * 10**7, None, "cuda", speed, max_minutes=30) for speed in (5e4, 6e5))
    assert (slow.model.d_model, slow.model.dropout) == (256, 0)
    assert (fast.model.d_model, fast.model.dropout) == (512, 0.15)
    # On a CPU, the speed is that of the smallest model.
    assert resolve_config(4 * 10**7, None, "cpu", 6e5, max_minutes=30).model.d_model == 256


def test_step_budget_needs_no_measurement():
    assert resolve_config(10**8, tokens_per_second=None, max_steps=10**5).model.d_model == 512


def test_measured_speed_is_that_of_the_fastest_step_after_the_warm_up(tmp_path):
    config = make_small_config(tmp_path / "run")
    data, clock, token_counts = prepare_data(CorpusSet(config.data)), SimpleNamespace(seconds=0), []
    step_seconds, run_step = iter([0.01, 0.01, 0.3, 0.125, 0.2]), EagerStep.run_step

    def run_timed_step(self, batch, learning_rate):
        clock.seconds += next(step_seconds)
        token_counts.append(batch.token_count)
        return run_step(self, batch, learning_rate)

    with (
        patch.object(EagerStep, "run_step", run_timed_step),
        patch.object(timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds)),
    ):
        speed = timing.measure_tokens_per_second(config, data, torch.device("cpu"))
    assert len(token_counts) == 5 and 150 < token_counts[0] <= 200
    assert speed == pytest.approx(token_counts[0] / 0.125)


@given(st.integers(10**4, 10**9), st.floats(0.1, 1e5), st.integers(2, 100))
def test_d_model_is_monotonic_in_time_budget_and_corpus_size(corpus_tokens, minutes, factor):
    d_model = resolve_config(corpus_tokens, max_minutes=minutes).model.d_model
    assert resolve_config(corpus_tokens, max_minutes=minutes * factor).model.d_model >= d_model
    assert resolve_config(corpus_tokens * factor, max_minutes=minutes).model.d_model >= d_model


def test_preset_and_regularization_for_extreme_budgets_and_corpus_sizes():
    short_run = resolve_config(10**8, max_minutes=1)
    assert (short_run.model.d_model, short_run.model.dropout, short_run.train.consistency) == (128, 0, 0)
    many_epoch_run = resolve_config(10**5, max_steps=10**5)
    assert many_epoch_run.model.d_model == 128
    assert many_epoch_run.model.dropout > 0.1 and many_epoch_run.train.consistency
    large_run = resolve_config(10**8, max_steps=10**5)
    network_arguments = large_run.model.model_dump(exclude_none=True, exclude={"dropout"})
    with torch.device("meta"):
        assert Transformer(8, **network_arguments).arguments == Transformer(8).arguments


def test_higher_learning_rate_applies_only_to_short_muon_runs():
    assert resolve_config(10**5, max_steps=1000).train.learning_rate == 0.0105
    for train_section in ({"max_steps": 10**4}, {"max_steps": 1000, "optimizer": "adam"}):
        assert resolve_config(10**5, **train_section).train.learning_rate is None


def test_explicit_config_values_take_precedence():
    config = resolve_config(10**5, {"dropout": 0, "d_ff": None}, max_steps=10**5, batch_tokens=2000, consistency=0)
    assert (config.model.dropout, config.train.batch_tokens, config.train.consistency) == (0, 2000, 0)
    assert config.model.d_ff == 384
    explicit_shape_config = resolve_config(10**5, {"d_model": 64}, max_steps=9)
    fine_tuning_config = resolve_config(10**5, max_steps=9, init_from="model")
    for config in (explicit_shape_config, fine_tuning_config):
        assert (config.model.encoder_layers, config.train.vocabulary_share) == (None, 1)


def test_resumed_run_reuses_saved_hyperparameters(tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path / "corpus", generate_demo_pairs("train")[:60])
    data_overrides = ["data.source_lang=en", "data.target_lang=de", f"data.train={corpus}", "data.vocab_size=400"]
    command = ["train", "auto", *data_overrides, "train.max_steps=2", "train.device=cpu", f"output={tmp_path / 'run'}"]
    assert "model.d_model=128" in run_cli(*command).stderr
    record_path = tmp_path / "run/run.json"
    record = json.loads(record_path.read_text())
    assert record["config"]["train"]["batch_tokens"] == 1500
    record_path.write_text(json.dumps(record | {"finished": False}))
    monkeypatch.setattr(setup, "select_hyperparameters", lambda *_: pytest.fail("select_hyperparameters ran on resume"))
    assert "batch_tokens was 1500, now 2000" in run_cli(*command, "train.batch_tokens=2000").stderr
    assert "Resuming from step 2" in run_cli(*command).stderr
    assert json.loads(record_path.read_text()) == record


def test_flop_count_matches_torch_flop_counter_for_linear_layers():
    shape, source_length, target_length = auto_config.ModelShape(3, 2, 16, 2, 40), 6, 4
    network = Transformer(50, **shape._asdict())
    with FlopCounterMode(display=False) as counter:
        network(torch.ones(1, source_length).long(), torch.ones(1, target_length).long()).sum().backward()
    flop_counts = counter.get_flop_counts()["Global"]
    expected = flop_counts[torch.ops.aten.mm] + flop_counts[torch.ops.aten.addmm]  # excludes attention, which uses bmm
    assert shape.count_training_flops(50, source_length / target_length) * target_length == expected
