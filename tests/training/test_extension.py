"""Continuing a run with a larger budget or another learning rate."""

import json
import shutil

import pytest

from tests.helpers import (
    FIXTURES_DIRECTORY,
    assert_identical,
    load_final_weights,
    make_small_config,
    read_metrics,
    run_cli,
    snapshot_directory,
)
from transformer import UserError
from transformer.storage import load_metadata, load_model, update_model
from transformer.training.state import TrainState
from transformer.training.trainer import train

OVERRIDES = ["train.log_every=1", "train.valid_every=4", "train.learning_rate=0.01", "train.max_steps=10"]


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("original") / "run"
    train(make_small_config(run_directory, *OVERRIDES))
    return run_directory


@pytest.fixture
def finished_run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


def read_changes(run_directory):
    return json.loads((run_directory / "run.json").read_text())["changes"]


def test_extended_run_equals_one_longer_run_if_the_schedule_ignores_the_budget(tmp_path):
    """This holds only if the optimizer's state and the position in the data are both kept."""
    overrides = ["train.schedule=inverse_sqrt", "train.warmup_steps=1"]
    for name, step_counts in [("extended", (10, 14)), ("single", (14,))]:
        for step_count in step_counts:
            train(make_small_config(tmp_path / name, *overrides, f"train.max_steps={step_count}"))
    assert_identical(load_final_weights(tmp_path / "extended"), load_final_weights(tmp_path / "single"))


def test_extension_follows_the_longer_schedule_and_is_recorded_once(finished_run):
    config = make_small_config(finished_run, *OVERRIDES, "train.max_steps=20", "train.learning_rate=0.02")
    train(config)
    snapshot = snapshot_directory(finished_run)
    train(config)
    assert snapshot_directory(finished_run) == snapshot
    records = read_metrics(finished_run)
    assert [record["step"] for record in records] == list(range(1, 21))
    expected_rates = [0.02 * (20.5 - step) / 18 for step in range(11, 21)]
    assert [record["learning_rate"] for record in records[10:]] == pytest.approx(expected_rates)
    assert read_changes(finished_run) == [
        {"step": 10, "key": "train.max_steps", "old": 10, "new": 20},
        {"step": 10, "key": "train.learning_rate", "old": 0.01, "new": 0.02},
    ]


def test_harmful_extension_keeps_the_best_model(finished_run, original_run):
    train(make_small_config(finished_run, *OVERRIDES, "train.max_steps=13", "train.learning_rate=30"))
    assert load_metadata(finished_run / "last/model.safetensors")["step"] == 13
    assert_identical(load_final_weights(finished_run, "best"), load_final_weights(original_run, "best"))


@pytest.mark.parametrize("override", ["train.max_steps=9", "train.learning_rate=0.02", "train.patience=3"])
def test_change_that_leaves_no_steps_is_refused(finished_run, override):
    snapshot = snapshot_directory(finished_run)
    with pytest.raises(UserError, match=r"already taken 10 steps.*raise train\.max_steps"):
        train(make_small_config(finished_run, *OVERRIDES, override))
    assert snapshot_directory(finished_run) == snapshot


def test_run_without_checkpoints_is_not_restarted_by_an_extension(finished_run):
    shutil.rmtree(finished_run / "checkpoints")
    snapshot = snapshot_directory(finished_run)
    with pytest.raises(UserError, match=r"no checkpoint.*train\.init_from"):
        train(make_small_config(finished_run, *OVERRIDES, "train.max_steps=20"))
    assert snapshot_directory(finished_run) == snapshot


def test_run_that_stopped_early_can_be_extended(tmp_path):
    overrides = ["train.learning_rate=1e-12", "train.patience=1", "train.valid_every=2"]
    for step_count, expected_step in [(20, 4), (30, 6)]:
        train(make_small_config(tmp_path / "run", *overrides, f"train.max_steps={step_count}"))
        assert read_metrics(tmp_path / "run")[-1]["step"] == expected_step


def test_fine_tuning_is_not_extended_from_a_changed_initial_model(finished_run, tmp_path):
    overrides = [f"train.init_from={finished_run}", "train.max_steps=1"]
    train(make_small_config(tmp_path / "tuned", *overrides))
    model = load_model(finished_run)
    model.network.embedding.weight.data[5] += 0.01
    update_model(model, finished_run / "best")
    snapshot = snapshot_directory(tmp_path / "tuned")
    with pytest.raises(UserError, match=r"train\.init_from=.* has changed"):
        train(make_small_config(tmp_path / "tuned", *overrides, "train.max_steps=2"))
    assert snapshot_directory(tmp_path / "tuned") == snapshot


def test_version_1_run_can_be_extended(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIRECTORY / "v1-muon", tmp_path / "v1"))
    result = run_cli("train", "config.yaml", "train.max_steps=38")
    assert "From step 30, train.max_steps changes from 36 to 38." in result.stderr
    assert read_metrics(tmp_path / "v1/run")[-1]["step"] == 38


@pytest.mark.parametrize(("validated_step", "since_best", "expected"), [(25, 0, 25), (25, 1, 20), (30, 2, 10)])
def test_best_step_is_inferred_for_a_version_1_checkpoint(validated_step, since_best, expected):
    state = TrainState(validated_step=validated_step, validations_since_best=since_best)
    state.infer_best_step(valid_every=10)
    assert state.best_step == expected
