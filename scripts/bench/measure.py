"""Measures the wall-clock time and peak memory of a subprocess."""

import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    peak_megabytes: float
    log: str  # stdout and stderr


def read_peak_megabytes(pid: int | str = "self") -> float:
    """Return the peak RSS from Linux's VmHWM. ru_maxrss would include the memory of the parent process."""
    status = Path(f"/proc/{pid}/status").read_text()
    kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return kilobytes / 1024


def measure_command(command: list[Any], **popen_options: Any) -> CommandResult:
    """Run `command` to completion. If it fails, exit with the tail of its log."""
    start_time, peak_megabytes = time.monotonic(), 0.0
    with tempfile.TemporaryFile("w+") as log_file:
        with subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file, **popen_options) as process:
            while process.poll() is None:
                with suppress(IndexError):  # a process that has exited since poll() has no VmHWM
                    peak_megabytes = read_peak_megabytes(process.pid)
                time.sleep(0.02)
        seconds = time.monotonic() - start_time
        log_file.seek(0)
        log = log_file.read()
    if process.returncode:
        raise SystemExit(f"{command} failed with exit code {process.returncode}:\n{log[-3000:]}")
    return CommandResult(seconds, peak_megabytes, log)
