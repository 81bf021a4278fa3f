"""Kills and resumes a run at random times, including during saves, and compares it with an uninterrupted run."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.numpy

CONFIG_OVERRIDES = [
    "model.d_model=32",
    "model.d_ff=64",
    "model.dropout=0.1",
    "train.batch_tokens=200",
    "train.save_every=2",
    "train.valid_every=25",
    "train.log_every=1",
    "train.average_last=3",
    "train.device=cpu",
    "train.threads=1",
]
MAX_STEPS_PER_KILL = 12


def start_training(run_directory: Path, max_steps: int) -> subprocess.Popen[bytes]:
    overrides = [f"output={run_directory}", f"train.max_steps={max_steps}", *CONFIG_OVERRIDES]
    with run_directory.with_suffix(".log").open("ab") as log_file:
        return subprocess.Popen([sys.executable, "-m", "transformer", "train", "demo", *overrides], stderr=log_file)


def read_log_tail(run_directory: Path) -> str:
    return run_directory.with_suffix(".log").read_text()[-2000:]


def has_partial_file(run_directory: Path, pid: int) -> bool:
    """Return whether process `pid` has an unfinished atomic write of a checkpoint or a model."""
    directories = (run_directory / name for name in ("checkpoints", "last", "best"))
    return any(any(directory.glob(f".*.{pid}.partial")) for directory in directories)


def read_losses(run_directory: Path) -> list[tuple[int, float]]:
    """Return the (step, loss) of each logged training step."""
    path = run_directory / "metrics.jsonl"
    complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(record["step"], record["loss"]) for record in map(json.loads, complete_lines) if "loss" in record]


def read_weight_bytes(run_directory: Path) -> dict[tuple[str, str], bytes]:
    """Return the bytes of each saved tensor, by (model name, tensor name)."""
    weight_bytes: dict[tuple[str, str], bytes] = {}
    for model_name in ("last", "best", "average"):
        tensors = safetensors.numpy.load_file(run_directory / model_name / "model.safetensors")
        weight_bytes |= {(model_name, name): tensor.tobytes() for name, tensor in tensors.items()}
    return weight_bytes


def start_and_kill_training(run_directory: Path, max_steps: int, rng: random.Random) -> bool:
    """Return whether the kill interrupted a save."""
    process = start_training(run_directory, max_steps)
    [phase] = rng.choices(["startup", "training", "saving"], weights=[1, 5, 4])
    if phase == "startup":
        time.sleep(rng.uniform(0, 3))
    else:
        kill_step = min(max_steps - 5, len(read_losses(run_directory)) + rng.randint(1, MAX_STEPS_PER_KILL))
        while process.poll() is None and len(read_losses(run_directory)) < kill_step:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.05))
        while phase == "saving" and process.poll() is None and not has_partial_file(run_directory, process.pid):
            pass
    if process.poll() is not None:
        sys.exit(f"Training exited with code {process.returncode} before the kill:\n{read_log_tail(run_directory)}")
    process.kill()
    process.wait()
    return has_partial_file(run_directory, process.pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    max_steps = MAX_STEPS_PER_KILL * (args.kills + 2)
    with tempfile.TemporaryDirectory() as temporary_directory:
        killed_run, reference_run = Path(temporary_directory, "killed"), Path(temporary_directory, "uninterrupted")
        interrupted_save_count = sum(start_and_kill_training(killed_run, max_steps, rng) for _ in range(args.kills))
        for run_directory in (killed_run, reference_run):
            if start_training(run_directory, max_steps).wait():
                sys.exit(read_log_tail(run_directory))
        if read_losses(killed_run) != read_losses(reference_run):
            sys.exit("The losses of the killed run differ from those of the uninterrupted run.")
        if read_weight_bytes(killed_run) != read_weight_bytes(reference_run):
            sys.exit("The weights of the killed run differ from those of the uninterrupted run.")
    print(
        f"{args.kills} kills, {interrupted_save_count} of them during a save: "
        f"all {max_steps} losses and the weights are identical."
    )


if __name__ == "__main__":
    main()
