"""Resuming a run whose files are corrupt or missing."""

import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.helpers import (
    FIXTURES_DIRECTORY,
    assert_identical,
    load_final_weights,
    read_metrics,
    run_cli,
    snapshot_directory,
)
from tests.training.test_runs import run_train_command, train_until_sigint
from transformer.storage import load_metadata, load_model, load_tensors, save_tensors
from transformer.training.budget import Budget
from transformer.training.metrics_logger import MetricsLogger
from transformer.training.step.eager import EagerStep
from transformer.training.validation import Validator

OVERRIDES = ["train.max_steps=12", "train.valid_every=3"]
MODEL_NAMES = ("last", "best", "average")


@pytest.fixture(scope="module", autouse=True)
def _mock_validation():
    """BLEU is replaced by the loss, so the first validation has the best score on every CPU. Plotting is skipped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Validator, "compute_bleu", lambda validator: ({("en", "de"): validator.compute_loss()}, []))
        patch.setattr(MetricsLogger, "_plot_learning_curve", lambda _: None)
        yield


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory):
    """Has checkpoints of steps 9 and 10, and weights of steps 3, 6 and 9 for averaging. best/ is step 3."""
    run_directory = tmp_path_factory.mktemp("interrupted") / "run"
    train_until_sigint(run_directory, pytest.MonkeyPatch(), 10, *OVERRIDES)
    assert load_metadata(run_directory / "best/model.safetensors")["step"] == 3
    return run_directory


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("reference") / "run"
    assert "corrupt" not in resume_run(run_directory)
    return run_directory


@pytest.fixture
def run_directory(interrupted_run, tmp_path):
    return shutil.copytree(interrupted_run, tmp_path / "run")


def resume_run(run_directory, *overrides):
    result = run_train_command(run_directory, *OVERRIDES, *overrides)
    assert result.exit_code == 0, result.stderr
    return result.stderr


def assert_models_identical(actual_run, expected_run, model_names=MODEL_NAMES):
    for name in model_names:
        actual, expected = load_model(actual_run / name), load_model(expected_run / name)
        assert (actual.tokenizer.files, actual.info) == (expected.tokenizer.files, expected.info)
        assert_identical(actual.network.state_dict(), expected.network.state_dict())


def zero_last_bytes(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


@pytest.mark.parametrize("file_name", ["model.safetensors", "config.json", "tokenizer.model", "source_statistics.json"])
def test_corrupt_model_files_are_restored(run_directory, reference_run, file_name):
    for name in ("best", "last"):
        zero_last_bytes(run_directory / name / file_name)
    assert resume_run(run_directory).count("was corrupt or incomplete, and has been restored") == 2
    assert_models_identical(run_directory, reference_run)


def test_corrupt_average_of_finished_run_is_restored_without_training(reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "get_used_fraction", lambda _: 0.99)  # a time budget can have seconds left
    monkeypatch.setattr(EagerStep, "run_step", lambda *_: pytest.fail("a finished run took a training step"))
    run_directory = shutil.copytree(reference_run, tmp_path / "run")
    zero_last_bytes(run_directory / "average/model.safetensors")
    resume_run(run_directory)
    assert_models_identical(run_directory, reference_run)
    assert "is finished, and was not changed" in resume_run(run_directory)


def test_checkpoints_and_run_record_suffice_to_resume(run_directory, reference_run):
    for name in ("best", "last", "tensorboard"):
        shutil.rmtree(run_directory / name)
    (run_directory / "metrics.jsonl").unlink()
    log = resume_run(run_directory)
    assert "metrics.jsonl is corrupt or missing" in log and "for the best model (step 3)" in log
    assert_models_identical(run_directory, reference_run)


def test_invalid_metrics_records_are_dropped_and_valid_ones_kept(run_directory, reference_run):
    path = run_directory / "metrics.jsonl"
    invalid_lines = b'\xff\xfe\n[1]\n{}\n{"step": "1"}\n{"step": 1, "loss": "low"}\n'
    path.write_bytes(invalid_lines + path.read_bytes())
    assert "metrics.jsonl is corrupt" in resume_run(run_directory)
    actual, expected = ([record["loss"] for record in read_metrics(run)] for run in (run_directory, reference_run))
    assert actual == expected


def test_corrupt_best_score_is_not_trusted(run_directory, reference_run):
    path = run_directory / "best/model.safetensors"
    bleu = repr(load_metadata(path)["bleu"]).encode()
    path.write_bytes(path.read_bytes().replace(bleu, b"0" + bleu[1:]))
    resume_run(run_directory)
    assert_models_identical(run_directory, reference_run)


@pytest.mark.parametrize("is_finished", [False, True])
def test_lost_best_model_is_replaced_with_a_warning(interrupted_run, reference_run, tmp_path, is_finished):
    run_directory = shutil.copytree(reference_run if is_finished else interrupted_run, tmp_path / "run")
    zero_last_bytes(run_directory / "best/model.safetensors")
    (run_directory / "checkpoints/weights-000000003.safetensors").unlink()
    log = resume_run(run_directory)
    assert "is replaced by a worse model: step 12" in log and "for the best model (step 12)" in log
    assert_models_identical(run_directory, reference_run, ["last", "average"])
    load_model(run_directory / "best")


@pytest.mark.parametrize("corrupt_file", [zero_last_bytes, Path.unlink])
def test_weights_without_a_copy_are_excluded_from_the_average(run_directory, corrupt_file):
    corrupt_file(run_directory / "checkpoints/weights-000000006.safetensors")
    zero_last_bytes(run_directory / "checkpoints/weights-000000009.safetensors")  # its checkpoint is a copy
    assert "weights-000000006.safetensors is corrupt or missing, and is excluded" in resume_run(run_directory)
    first, second = (load_tensors(run_directory / f"checkpoints/weights-{step:09d}.safetensors") for step in (9, 12))
    expected = {name: (first[name] + second[name]) / 2 for name in first}
    torch.testing.assert_close(load_final_weights(run_directory, "average"), expected)


def test_missing_checkpoints_are_reported(run_directory, reference_run):
    shutil.rmtree(run_directory / "checkpoints")
    assert "training starts again at step 0" in resume_run(run_directory)
    assert_models_identical(run_directory, reference_run)


@pytest.mark.parametrize(
    "changes",
    [[], None, {"config": []}, {"finished": "no"}, {"chosen": {"other": {}}}, {"data_fingerprint": None}],
    ids=json.dumps,
)
def test_run_record_of_wrong_shape_is_rejected(run_directory, changes):
    path = run_directory / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes if changes else changes))
    snapshot = snapshot_directory(run_directory)
    result = run_train_command(run_directory, *OVERRIDES)
    assert result.exit_code == 1 and "run.json is corrupt" in result.stderr
    assert snapshot_directory(run_directory) == snapshot


@pytest.mark.parametrize("is_released_format", [False, True])
def test_fine_tuning_resumes_from_corrupt_models_without_parent(demo_run, tmp_path, monkeypatch, is_released_format):
    run_directory, parent_path = tmp_path / "run", shutil.copytree(demo_run / "best", tmp_path / "parent")
    overrides = [*OVERRIDES, f"train.init_from={parent_path}", "train.max_steps=3"]
    train_until_sigint(run_directory, monkeypatch, 2, *overrides)
    shutil.rmtree(parent_path)
    for name in ("last/model.safetensors", "last/tokenizer.model", "best/model.safetensors", "best/config.json"):
        zero_last_bytes(run_directory / name)
    if is_released_format:
        path = run_directory / "checkpoints/step-000000002.safetensors"
        save_tensors(path, load_tensors(path), {"progress": load_metadata(path)["progress"]})
    else:
        shutil.rmtree(run_directory / "best")
    assert "Resuming from step 2." in resume_run(run_directory, *overrides)
    assert load_model(run_directory).tokenizer.files == load_model(demo_run).tokenizer.files


def test_released_run_retrains_its_lost_tokenizer_only_if_the_fingerprint_matches(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIRECTORY / "v1-muon", tmp_path / "fixture"))
    shutil.rmtree("run/best")
    Path("run/last/tokenizer.model").unlink()
    weights_path = Path("run/last/model.safetensors")
    original_content = weights_path.read_bytes()
    save_tensors(weights_path, safetensors.torch.load(original_content), {"tokenizer": "another fingerprint"})
    assert "rebuilt tokenizer differs" in run_cli("train", "config.yaml").stderr
    weights_path.write_bytes(original_content)
    assert "Resuming from step 30." in run_cli("train", "config.yaml").stderr
    assert load_model("run").tokenizer.files == load_model(FIXTURES_DIRECTORY / "v1-muon/run").tokenizer.files


@pytest.mark.parametrize("seed", range(5))
def test_randomly_corrupted_run_resumes_to_identical_models(run_directory, reference_run, seed):
    """Corrupts any files except run.json and those that keep one copy of the weights of steps 3, 6 and 9."""
    rng = random.Random(seed)
    patterns = ["best/*", "last/*", "tensorboard/*", "*.jsonl", "checkpoints/step-*10.*", "checkpoints/weights-*9.*"]
    for path in rng.sample(sorted(path for pattern in patterns for path in run_directory.glob(pattern)), 5):
        content = path.read_bytes()
        offset = rng.randrange(len(content) + 1)
        overwritten = content[:offset] + rng.randbytes(16) + content[offset + 16 :]
        if (new_content := rng.choice([overwritten, content[:offset], b"[]\n", None])) is None:
            path.unlink()
        else:
            path.write_bytes(new_content)
    resume_run(run_directory)
    assert_models_identical(run_directory, reference_run)
