"""The standard output and the termination signals of a command's process."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from transformer.errors import UserError


def check_stdout_is_open() -> None:
    """Python discards what is printed if the process started without file descriptor 1."""
    if sys.stdout is None:
        raise UserError("Standard output is closed, so the result would be lost. Redirect it to a file.")


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into SystemExit, so that `finally` blocks remove temporary files."""
    names = ["SIGTERM", "SIGHUP"] if threading.current_thread() is threading.main_thread() else []
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]  # Windows has no SIGHUP
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores SIGHUP
    for number in numbers:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def discard_unwritable_stdout() -> None:
    """Otherwise the interpreter would flush it again at shutdown, and report the same error a second time."""
    try:
        print(end="", flush=True)
    except OSError:
        sys.stdout = None
