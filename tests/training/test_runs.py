import json
import math
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import (
    CLI_COMMAND,
    assert_identical,
    load_final_weights,
    make_small_config,
    make_small_overrides,
    read_metrics,
    run_cli,
    snapshot_directory,
    start_process,
    wait_until,
    write_corpus,
)
from transformer import Transformer, Translator, UnsupportedModelError, UserError
from transformer.data.demo import generate_demo_pairs
from transformer.storage import load_metadata, load_tensors
from transformer.training import budget, setup, trainer
from transformer.training.signals import Interrupted
from transformer.training.step.collate import StepCollator
from transformer.training.step.eager import EagerStep
from transformer.training.trainer import train

OVERRIDES = [
    "train.save_every=3",
    "train.valid_every=8",
    "train.log_every=1",
    "train.average_last=3",
    "train.vocabulary_share=0.3",
    "train.token_dropout=0.05",
    "train.consistency=1",
    "train.both_directions=0.4",
]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """The directory of a run with OVERRIDES that finished without interruption."""
    run_directory = tmp_path_factory.mktemp("reference") / "run"
    train(make_small_config(run_directory, *OVERRIDES))
    return run_directory


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


def assert_runs_identical(actual_run, expected_run):
    for model_name in ("last", "best"):
        assert_identical(load_final_weights(actual_run, model_name), load_final_weights(expected_run, model_name))
    for key in ("loss", "valid_loss"):
        actual = [(record["step"], record[key]) for record in read_metrics(actual_run, key)]
        expected = [(record["step"], record[key]) for record in read_metrics(expected_run, key)]
        assert actual == expected
    assert not list(actual_run.glob("**/*.partial"))


def run_train_command(run_directory, *overrides):
    return run_cli("train", "demo", *make_small_overrides(run_directory, *OVERRIDES, *overrides))


def train_in_subprocess(run_directory, hook_code, **subprocess_options):
    """`hook_code` runs before the CLI. With `add_post_hook`, the process can signal itself at an exact point."""
    script = f"""
import os, signal, sys, safetensors.torch
from transformer import cli
from transformer.training.step.collate import StepCollator

def add_post_hook(owner, name, hook):
    original = getattr(owner, name)

    def call_with_hook(*args):
        result = original(*args)
        hook(*args)
        return result

    setattr(owner, name, call_with_hook)

{hook_code}
cli.main()
"""
    command = [sys.executable, "-c", script, "train", "demo", *make_small_overrides(run_directory, *OVERRIDES)]
    return subprocess.run(command, capture_output=True, text=True, **subprocess_options)


def make_signal_hook(step, signal_name):
    return f"""
def send_signal(collator, store, pair_indices, step):
    if step == {step}:
        os.kill(os.getpid(), signal.{signal_name})
add_post_hook(StepCollator, "collate_step", send_signal)
"""


KILL_DURING_SAVE_HOOK = """
def truncate_and_kill(tensors, path, metadata):
    if "step-000000009" in path.name:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
add_post_hook(safetensors.torch, "save_file", truncate_and_kill)
"""


def train_until_sigint(run_directory, monkeypatch, interrupt_step, *overrides):
    """Train in this process, and raise SIGINT at `interrupt_step`."""
    collate_step = StepCollator.collate_step

    def signal_then_collate(self, store, pair_indices, step):
        if step == interrupt_step:
            signal.raise_signal(signal.SIGINT)
        return collate_step(self, store, pair_indices, step)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(StepCollator, "collate_step", signal_then_collate)
        train(make_small_config(run_directory, *OVERRIDES, *overrides))


@pytest.mark.parametrize(
    ("hook_code", "exit_code", "resume_step"),
    [
        pytest.param(make_signal_hook(7, "SIGKILL"), -9, 6, id="SIGKILL"),
        pytest.param(KILL_DURING_SAVE_HOOK, -9, 6, id="SIGKILL during save"),
        pytest.param(make_signal_hook(7, "SIGTERM"), 143, 7, id="SIGTERM"),
        pytest.param(make_signal_hook(11, "SIGINT"), 130, 11, id="SIGINT"),
    ],
)
def test_resume_after_signal_is_bitwise_identical(run_directory, reference_run, hook_code, exit_code, resume_step):
    result = train_in_subprocess(run_directory, hook_code)
    assert result.returncode == exit_code and "Traceback" not in result.stderr
    # The interrupted run contains a usable model, whose score is at least about that of a uniform distribution.
    saved_step = 9 if hook_code == KILL_DURING_SAVE_HOOK else resume_step
    assert load_metadata(run_directory / "last/model.safetensors")["step"] == saved_step
    [score] = Translator.load(run_directory / "last", "fp32", "cpu").score([generate_demo_pairs("train")[0]])
    assert -math.log(500) - 1 < score < 0
    assert f"Resuming from step {resume_step}." in run_train_command(run_directory).stderr
    assert_runs_identical(run_directory, reference_run)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[:-100], lambda data: data[:-100] + b"\1" * 100, lambda data: b""],
    ids=["truncated", "overwritten", "empty"],
)
def test_corrupt_checkpoint_falls_back_to_previous(run_directory, reference_run, monkeypatch, corrupt_bytes):
    train_until_sigint(run_directory, monkeypatch, 10)
    latest_checkpoint = max(run_directory.glob("checkpoints/step-*"))
    latest_checkpoint.write_bytes(corrupt_bytes(latest_checkpoint.read_bytes()))
    assert "Resuming from step 9." in run_train_command(run_directory).stderr
    assert_runs_identical(run_directory, reference_run)


def test_failed_checkpoint_write_preserves_previous_checkpoint(run_directory, reference_run, monkeypatch):
    train_until_sigint(run_directory, monkeypatch, 7)
    max_file_bytes = max(run_directory.glob("checkpoints/step-*")).stat().st_size - 1000

    def simulate_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    result = train_in_subprocess(run_directory, hook_code="", preexec_fn=simulate_full_disk)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "step-000000009.safetensors: cannot be written" in result.stderr
    assert "Resuming from step 7." in run_train_command(run_directory).stderr
    assert_runs_identical(run_directory, reference_run)


def test_finished_run_is_not_modified_by_same_or_different_config(reference_run, tmp_path):
    snapshot = snapshot_directory(reference_run)
    result = run_train_command(reference_run)
    assert result.exit_code == 0 and "is finished" in result.stderr and "output=DIRECTORY" in result.stderr
    edited_corpus = write_corpus(tmp_path / "edited", generate_demo_pairs("train")[:151])
    for override, message in [("seed=2", "seed was 1, now 2"), (f"data.train={edited_corpus}", "different data")]:
        result = run_train_command(reference_run, override)
        assert result.exit_code == 1 and message in result.stderr and "output=DIRECTORY" in result.stderr
    assert snapshot_directory(reference_run) == snapshot


def write_user_files(directory, names):
    """Return the content of each created file, by path."""
    contents = {directory / name: b'{"owner": "user"}\n' for name in names}
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return contents


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["unrelated.txt"], "not a run directory"),
        ([".lock"], "not a run directory"),
        (["checkpoints/step-000000003.safetensors"], "not a run directory"),
        (["run.json", "metrics.jsonl", ".draft.partial"], "another tool wrote it"),
    ],
)
def test_output_directory_of_another_tool_is_rejected_and_unchanged(run_directory, names, message):
    expected = write_user_files(run_directory, names)
    with pytest.raises(UserError, match=message):
        train(make_small_config(run_directory))
    assert {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()} == expected


@pytest.mark.parametrize("names", [[], ["notes.txt", "train.log", ".draft.partial"]])
def test_interrupted_preparation_removes_only_our_files(run_directory, monkeypatch, names):
    def write_files_and_interrupt(*_):
        write_user_files(run_directory, names)
        raise KeyboardInterrupt

    monkeypatch.setattr(setup, "prepare_data", write_files_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(make_small_config(run_directory))
    assert run_directory.exists() == bool(names)
    assert {path.name for path in run_directory.glob("*")} == set(names)


@pytest.mark.parametrize("name", ["test.jsonl", "run.json"])
def test_file_saved_during_preparation_is_not_overwritten(run_directory, monkeypatch, name):
    expected = {}
    monkeypatch.setattr(setup, "learn_shortlist", lambda *_: expected.update(write_user_files(run_directory, [name])))
    with pytest.raises(UserError, match=name):
        train(make_small_config(run_directory))
    assert snapshot_directory(run_directory) == expected


def test_resume_removes_our_partial_files_and_preserves_user_files(run_directory, reference_run, monkeypatch):
    expected = write_user_files(run_directory, ["train.log", ".draft.partial"])
    train_until_sigint(run_directory, monkeypatch, 10)
    user_names = [
        *(".output.de.123.partial", "notes/.run.json.123.partial", "best/README.md", "last/.notes.123.partial"),
        *("checkpoints/step-000000003-copy.safetensors", "checkpoints/step-final.safetensors"),
        *("checkpoints/weights-0.safetensors", "checkpoints/.step-1.partial"),
    ]
    expected |= write_user_files(run_directory, user_names)
    partial_names = [".run.json.1.partial", ".average.1.partial/config.json", "best/.tokenizer.model.1.partial"]
    partial_paths = write_user_files(run_directory, partial_names)
    result = run_train_command(run_directory)
    assert "Resuming from step 10." in result.stderr and "corrupt" not in result.stderr
    assert {path: path.read_bytes() for path in expected} == expected
    assert not any(path.exists() for path in partial_paths)
    assert_identical(load_final_weights(run_directory, "average"), load_final_weights(reference_run, "average"))


def test_run_directory_lock_rejects_second_process(run_directory):
    overrides = make_small_overrides(run_directory, "train.max_steps=1000000")
    process = start_process([*CLI_COMMAND, "train", "demo", *overrides], run_directory.with_name("log"))
    try:
        wait_until((run_directory / "run.json").exists, process)
        result = run_cli("train", "demo", *overrides)
        assert result.exit_code == 1 and "Another process is training" in result.stderr
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()


def test_fine_tuning_keeps_tokenizer_learns_and_resumes_without_parent(run_directory, demo_run, tmp_path, monkeypatch):
    parent_path = shutil.copytree(demo_run / "best", tmp_path / "parent")
    pairs = [(source, target.replace("Hund", "Vogel")) for source, target in generate_demo_pairs("train")[:600]]
    write_corpus(tmp_path / "corpus", pairs)
    overrides = [f"train.init_from={parent_path}", "train.max_steps=100", "train.save_every=50", "train.valid_every=50"]
    train_until_sigint(run_directory, monkeypatch, 5, *overrides)
    shutil.rmtree(parent_path)
    train(make_small_config(run_directory, *OVERRIDES, *overrides))
    assert (run_directory / "last/tokenizer.model").read_bytes() == (demo_run / "best/tokenizer.model").read_bytes()
    update_steps = [record["step"] for record in read_metrics(run_directory) if record["learning_rate"] > 0]
    assert update_steps == list(range(1, 101))
    initial_validation = read_metrics(run_directory, "valid_bleu")[0]
    assert initial_validation["step"] == 0 and initial_validation["valid_bleu"] > 60
    assert "Vogel" in Translator.load(run_directory / "last").translate(["The dog sees a red ball."])[0]


@pytest.mark.parametrize("save_every", [1, 1000])
def test_divergence_stops_run_without_saving_non_finite_tensors(run_directory, save_every):
    overrides = ["train.learning_rate=1e30", "train.max_steps=500", f"train.save_every={save_every}"]
    with pytest.raises(UserError, match=r"diverged.*train\.learning_rate"):
        train(make_small_config(run_directory, *overrides))
    assert max(record["step"] for record in read_metrics(run_directory)) < 50
    for path in run_directory.glob("**/*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_tensors(path).values())


def test_out_of_memory_error_suggests_micro_batch_size_that_resume_accepts(run_directory, monkeypatch):
    train_until_sigint(run_directory, monkeypatch, 4)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"train\.micro_batch_tokens=100"):
        patch.setattr(EagerStep, "compute_gradients", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        train(make_small_config(run_directory, *OVERRIDES))
    train(make_small_config(run_directory, *OVERRIDES, "train.micro_batch_tokens=100"))
    assert read_metrics(run_directory)[-1]["step"] == 20


def test_mps_out_of_memory_error_gets_the_same_advice(run_directory, monkeypatch):
    def raise_mps_error(*_):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 5.50 GB)")

    monkeypatch.setattr(EagerStep, "compute_gradients", raise_mps_error)
    with pytest.raises(UserError, match=r"train\.micro_batch_tokens=100"):
        train(make_small_config(run_directory))


def test_early_stopping_ends_run_after_validations_without_improvement(run_directory):
    train(make_small_config(run_directory, "train.learning_rate=1e-30", "train.valid_every=2", "train.patience=3"))
    assert [record["step"] for record in read_metrics(run_directory, "valid_bleu")] == [2, 4, 6, 8]


def test_time_budget_spans_resume_and_completes_learning_rate_decay(run_directory, monkeypatch):
    elapsed_seconds, run_step = 0.0, EagerStep.run_step

    def run_one_second_step(*arguments):
        nonlocal elapsed_seconds
        elapsed_seconds += 1
        return run_step(*arguments)

    for module in (budget, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: elapsed_seconds))
    monkeypatch.setattr(EagerStep, "run_step", run_one_second_step)
    overrides = ["train.max_steps=null", "train.max_minutes=1", "train.save_every=100"]
    train_until_sigint(run_directory, monkeypatch, 30, *overrides)
    train(make_small_config(run_directory, *OVERRIDES, *overrides))
    learning_rates = [record["learning_rate"] for record in read_metrics(run_directory)]
    assert 50 < len(learning_rates) <= 60 and learning_rates[-1] < 0.05 * max(learning_rates)


def test_average_model_is_mean_of_last_checkpoints_and_best_model_has_highest_bleu(reference_run):
    checkpoints = [load_tensors(reference_run / f"checkpoints/weights-{step:09d}.safetensors") for step in (15, 18, 20)]
    mean_weights = {name: torch.stack([weights[name] for weights in checkpoints]).mean(0) for name in checkpoints[0]}
    torch.testing.assert_close(load_final_weights(reference_run, "average"), mean_weights)
    validations = read_metrics(reference_run, "valid_bleu")
    assert [record["averaged"] for record in validations] == [False, False, False, True]
    best_metadata = load_metadata(reference_run / "best/model.safetensors")
    validation_scores = [(record["valid_bleu"], -record["valid_loss"]) for record in validations]
    assert (best_metadata["bleu"], -best_metadata["loss"]) == max(validation_scores)


def test_run_writes_tensorboard_events_samples_and_learning_curve(reference_run):
    events = EventAccumulator(str(reference_run / "tensorboard")).Reload()
    expected_losses = [record["loss"] for record in read_metrics(reference_run)]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(expected_losses)
    first_sample = read_metrics(reference_run, "samples")[0]["samples"][0]
    assert first_sample["source"] in dict(generate_demo_pairs("train"))
    assert (reference_run / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_training_learns_demo_grammar(run_directory):
    overrides = [
        "model.d_model=64",
        "model.d_ff=128",
        "model.encoder_layers=2",
        "model.decoder_layers=2",
        "model.dropout=0",
        "train.max_steps=400",
        "train.batch_tokens=500",
    ]
    train(make_small_config(run_directory, *overrides, use_demo_corpus=True))
    assert json.loads(run_cli("evaluate", run_directory, "--json").stdout)["bleu"] > 85


def test_network_without_incremental_decoding_is_rejected_before_first_step(run_directory, monkeypatch):
    forward = Transformer.forward
    monkeypatch.setattr(Transformer, "forward", lambda *arguments: 2 * forward(*arguments))
    with pytest.raises(UnsupportedModelError):
        train(make_small_config(run_directory))
    assert not (run_directory / "metrics.jsonl").exists()


def test_validation_uses_evenly_spaced_pairs_up_to_max_valid_pairs(run_directory, tmp_path):
    pairs = generate_demo_pairs("valid")[:9]
    overrides = [f"data.valid={write_corpus(tmp_path / 'valid', pairs)}", "train.max_steps=1"]
    train(make_small_config(run_directory, *overrides, "train.max_valid_pairs=3"))
    [record] = read_metrics(run_directory, "samples")
    assert [sample["source"] for sample in record["samples"]] == [pairs[0][0], pairs[3][0]]
