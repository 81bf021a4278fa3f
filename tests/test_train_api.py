import json
import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import yaml

from tests.helpers import (
    assert_identical,
    load_final_weights,
    make_small_config,
    make_small_overrides,
    read_metrics,
    snapshot_directory,
    write_corpus,
)
from transformer import Translator, UserError, evaluate, train
from transformer.data.demo import generate_demo_pairs
from transformer.training.step.collate import StepCollator
from transformer.training.validation import Validator


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    held_out = write_corpus(tmp_path_factory.mktemp("data") / "held-out", generate_demo_pairs("test")[:4])
    return ["train.max_steps=4", f"data.valid={held_out}", f"data.test={held_out}"]


@pytest.fixture(scope="module")
def result(tmp_path_factory, overrides):
    run_directory = tmp_path_factory.mktemp("api") / "run"
    return train("demo", make_small_overrides(run_directory, *overrides, "train.valid_every=2"))


@contextmanager
def use_unconfigured_logger():
    """As in a new script. pytest adds handlers to the root logger, and `run_cli` configures the package's."""
    logger = logging.getLogger("transformer")
    previous = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [], False
    logger.setLevel(logging.NOTSET)
    try:
        yield logger
    finally:
        logger.handlers, logger.propagate = previous[:2]
        logger.setLevel(previous[2])


def raise_signal_in_method(patch, owner, method_name, signal_number):
    method = getattr(owner, method_name)

    def signal_then_call(*arguments):
        signal.raise_signal(signal_number)
        return method(*arguments)

    patch.setattr(owner, method_name, signal_then_call)


def test_result_reports_the_best_validation_and_is_a_path(result):
    validations = read_metrics(result.path, "valid_bleu")
    best = max(validations, key=lambda record: (record["valid_bleu"], -record["valid_loss"]))
    assert [record["step"] for record in validations] == [2, 4] and result.steps == 4
    assert (result.best_step, result.best_bleu, result.best_loss) == (
        best["step"],
        best["valid_bleu"],
        best["valid_loss"],
    )
    assert result.metrics == read_metrics(result.path, "step")
    sources = [source for source, _ in generate_demo_pairs("test")[:4]]
    [score] = evaluate(result, precision="fp32", beam=1)
    assert score.hypotheses == Translator.load(result, "fp32").translate(sources, beam=1)


def test_finished_run_returns_its_result_for_a_dict_and_for_a_file(result, overrides, tmp_path):
    values = make_small_config(result.path, *overrides).model_dump(mode="json", exclude_unset=True)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
    snapshot, serialized = snapshot_directory(result.path), json.dumps(values)
    assert train(values, {"train.valid_every": 2}) == result
    assert train(tmp_path / "config.yaml", ["train.valid_every=2"]) == result
    assert snapshot_directory(result.path) == snapshot and json.dumps(values) == serialized


def test_training_in_a_thread_shows_progress_and_restores_the_process_state(result, overrides, tmp_path, capsys):
    def train_without_gradients():
        thread_count = torch.get_num_threads()
        with torch.no_grad():
            second = train("demo", make_small_overrides(tmp_path / "run", *overrides, "train.threads=2"))
        assert torch.get_num_threads() == thread_count
        return second

    rng_state = torch.get_rng_state()
    with use_unconfigured_logger() as logger, ThreadPoolExecutor(1) as executor:
        second = executor.submit(train_without_gradients).result()
        assert (logger.handlers, logger.level) == ([], logging.NOTSET)
    assert second.steps == 4 and torch.equal(torch.get_rng_state(), rng_state)
    assert capsys.readouterr().err.count("Step 4: validation loss") == 1


def test_ctrl_c_saves_and_raises_and_the_next_call_resumes(result, overrides, tmp_path, monkeypatch):
    arguments = "demo", make_small_overrides(tmp_path / "run", *overrides)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_signal_in_method(patch, StepCollator, "collate_step", signal.SIGINT)
        train(*arguments)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == ["step-000000001.safetensors"]

    # A signal during the final validation lets the run finish, and then reaches the program's own handler.
    received = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            raise_signal_in_method(patch, Validator, "compute_bleu", signal.SIGTERM)
            train(*arguments)
    finally:
        signal.signal(signal.SIGTERM, handlers[1])
    assert received == [signal.SIGTERM] and json.loads((tmp_path / "run/run.json").read_text())["finished"]
    assert_identical(load_final_weights(tmp_path / "run"), load_final_weights(result.path))


def test_level_that_the_program_set_silences_progress(result, capsys):
    with use_unconfigured_logger() as logger:
        logger.setLevel(logging.ERROR)
        evaluate(result, precision="fp32", beam=1)
        assert logger.level == logging.ERROR and capsys.readouterr().err == ""


def test_invalid_config_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'max_steps'"):
        train("demo", {"output": tmp_path / "run", "train.max_step": 5})
    assert not list(tmp_path.iterdir())
