"""Shows the package's log messages on stderr."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock = threading.Lock()
_logger_changes = ExitStack()
_caller_count = 0


class TqdmLoggingHandler(logging.Handler):
    """Logs to stderr through tqdm, so that records do not overwrite an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def show_progress() -> Iterator[None]:
    """Enables INFO messages, unless the program has set a level, and prints them, unless it has a handler.

    The last of several concurrent callers restores the logger.
    """
    global _caller_count
    logger = logging.getLogger("transformer")
    with _lock:
        _caller_count += 1
        if _caller_count == 1:
            _logger_changes.callback(logger.setLevel, logger.level)
            if logger.level == logging.NOTSET and logger.getEffectiveLevel() == logging.WARNING:
                logger.setLevel(logging.INFO)
            if not logger.hasHandlers():
                logger.addHandler(handler := TqdmLoggingHandler())
                _logger_changes.callback(logger.removeHandler, handler)
    try:
        yield
    finally:
        with _lock:
            _caller_count -= 1
            if _caller_count == 0:
                _logger_changes.close()
