"""Training from Python.

torch is imported inside the functions, so that an invalid config is reported at once and the import counts towards
train.max_minutes.
"""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformer.api.progress import show_progress
from transformer.config import ConfigSource, Overrides, load_config


@dataclass(frozen=True)
class TrainResult:
    """A finished run, which is also a path to its directory.

    A value is None if the model that records it is missing, as on a host that does not share rank 0's file system.
    """

    path: Path
    steps: int | None
    best_step: int | None
    best_bleu: float | None  # this and best_loss are the validation scores of best/
    best_loss: float | None
    metrics: list[dict[str, Any]] = field(repr=False)  # the records of metrics.jsonl

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def train(config: ConfigSource, overrides: Overrides = ()) -> TrainResult:
    """Start or resume a run, and return its result. A run that is already finished is only read.

    `config` is a YAML file, a recipe name or a dict. `overrides` is a list of "key=value", or a dict with dotted keys.
    In the main thread, Ctrl-C saves a checkpoint and raises KeyboardInterrupt.
    """
    start_time = time.monotonic()
    run_config = load_config(config, overrides or ())
    from transformer.training import signals, trainer

    with show_progress():
        try:
            with _isolate_torch_state():
                trainer.train(run_config, start_time)
        except signals.Interrupted as interruption:
            signal_number = interruption.signal_number
        else:
            return _read_result(Path(run_config.output).expanduser().absolute())
    # The trainer deferred the signal until it had saved. The program's own handler still has to receive it.
    signal.raise_signal(signal_number)
    raise KeyboardInterrupt


@contextmanager
def _isolate_torch_state() -> Iterator[None]:
    """Enables gradients, and afterwards restores the thread count and the random generators, which training sets."""
    import torch

    from transformer.runtime.threads import use_torch_threads

    # Reading a generator's state would initialize CUDA, even for a run on the CPU.
    device_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with use_torch_threads(torch.get_num_threads()), torch.random.fork_rng(device_indices), torch.enable_grad():
        yield


def _read_result(run_path: Path) -> TrainResult:
    from transformer.inspection.provenance import read_provenance
    from transformer.training.metrics_logger import METRICS_FILE, read_records

    best, metrics_path = read_provenance(run_path / "best"), run_path / METRICS_FILE
    metrics = read_records(metrics_path) if metrics_path.exists() else []
    steps = read_provenance(run_path / "last").step
    return TrainResult(run_path, steps, best.step, best.valid_bleu, best.valid_loss, metrics)
