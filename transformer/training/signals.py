"""Graceful shutdown between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Interrupted(Exception):
    """A signal stopped the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields a list that records SIGINT and SIGTERM, for the caller to handle. A second SIGINT raises at once.

    If the block ends normally after a signal, as during a run's final validation, this raises Interrupted.
    """
    received: list[int] = []

    def record_signal(number: int, frame: object) -> None:
        # Under torchrun one Ctrl-C can arrive twice: from the terminal, and forwarded by the launcher.
        if number == signal.SIGINT and number in received and not torch.distributed.is_initialized():
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    numbers = [number for number in numbers if signal.getsignal(number) is not None]  # set outside Python: unrestorable
    previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(max(received))
