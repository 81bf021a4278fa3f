"""Data-parallel training with one subprocess per rank on localhost. CPU ranks use the gloo backend."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    CLI_COMMAND,
    TORCHRUN,
    load_final_weights,
    make_small_config,
    make_small_overrides,
    read_metrics,
    run_cli,
    start_process,
    wait_until,
)
from tests.training.steps import compute_losses_and_gradients
from transformer.runtime.distributed import DistributedContext
from transformer.training.trainer import train

OVERRIDES = ["model.dropout=0", "train.max_steps=60", "train.save_every=5", "train.log_every=1"]


@pytest.mark.parametrize(
    ("device", "step_name"), [("cpu", "eager"), ("cpu", "graph"), pytest.param("cuda", "eager", marks=pytest.mark.gpu)]
)
def test_two_rank_gradients_match_single_process(tmp_path, device, step_name):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("requires two GPUs")
    command = [*TORCHRUN, "-m", "tests.training.steps", tmp_path / "result", device, step_name]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=120)
    expected = compute_losses_and_gradients(DistributedContext(torch.device("cpu")))
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"result.{rank}"), expected, rtol=1e-4, atol=1e-5)


def start_ranks(run_directory):
    """Does not use torchrun, which would itself terminate the remaining rank when one exits."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    environment = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}
    command = [*CLI_COMMAND, "train", "demo", *make_small_overrides(run_directory, *OVERRIDES)]
    return [
        start_process(command, run_directory.with_name(f"log{rank}"), env=environment | {"RANK": str(rank)})
        for rank in (0, 1)
    ]


def test_run_resumes_after_rank_failure_sigterm_and_world_size_change(tmp_path):
    run_directory, reference_directory = tmp_path / "run", tmp_path / "reference"
    for step, signal_number, expected_codes in [(5, signal.SIGKILL, [1, -9]), (25, signal.SIGTERM, [143, 143])]:
        checkpoint_pattern = f"checkpoints/step-*{step:03d}.*"
        processes = start_ranks(run_directory)
        try:
            wait_until(lambda pattern=checkpoint_pattern: any(run_directory.glob(pattern)), processes[0])
            processes[1].send_signal(signal_number)
            assert [process.wait(timeout=30) for process in processes] == expected_codes
        finally:
            for process in processes:
                process.kill()
    log = (tmp_path / "log0").read_text()
    assert "Communication with another rank failed" in log and "Resuming from step" in log and "Traceback" not in log

    assert "Resuming from step" in run_cli("train", "demo", *make_small_overrides(run_directory, *OVERRIDES)).stderr
    train(make_small_config(reference_directory, *OVERRIDES))
    actual_losses = [record["loss"] for record in read_metrics(run_directory)]
    expected_losses = [record["loss"] for record in read_metrics(reference_directory)]
    assert actual_losses == pytest.approx(expected_losses, rel=2e-3)


def test_run_completes_with_fewer_pairs_per_batch_than_ranks(tmp_path):
    run_directory = tmp_path / "run"
    overrides = make_small_overrides(run_directory, "train.max_steps=3", "train.batch_tokens=1", "train.average_last=2")
    subprocess.run([*TORCHRUN, "-m", "transformer", "train", "demo", *overrides], check=True, timeout=120)
    assert read_metrics(run_directory)[-1]["step"] == 3
    assert load_final_weights(run_directory, "best")


def test_two_ranks_distil_the_same_pairs_as_one(tmp_path, demo_run, monkeypatch):
    overrides = [f"train.teacher={demo_run}", "train.max_steps=1"]
    (tmp_path / "launch.py").write_text(
        "from transformer.training.setup import distillation\n"
        "distillation._CHUNK_LINE_COUNT = 32\n"
        "import transformer.__main__\n"
    )
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path / "two"))
    command = [*TORCHRUN, tmp_path / "launch.py", "train", "demo", *make_small_overrides(tmp_path / "a", *overrides)]
    subprocess.run(command, check=True, timeout=120)
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path / "one"))
    train(make_small_config(tmp_path / "b", *overrides))
    two, one = (sorted(path.read_bytes() for path in tmp_path.glob(f"{x}/*/tokens.bin")) for x in ("two", "one"))
    assert two == one and len(list(tmp_path.glob("two/teacher-*/*.gz"))) == 5
