"""Line-by-line translation of plain text from command-line arguments, files, pipes or a terminal."""

import io
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from transformer.data.lines import decode_lines
from transformer.data.readers.markup import read_segments
from transformer.documents.pipe import PipeLines
from transformer.documents.streams import check_output_is_not_input, get_stdin, open_output, resolve_stream_path

logger = logging.getLogger(__name__)


def translate_stream(
    translate: Callable[[Iterable[str]], Iterator[str]],
    texts: list[str] | None,
    input_path: Path | None,
    output_path: Path | None,
) -> None:
    """Translate `texts`, else `input_path`, else stdin, and write to `output_path`, else stdout.

    A path of "-" is equivalent to None.
    """
    input_path, output_path = resolve_stream_path(input_path), resolve_stream_path(output_path)
    if texts and os.path.isfile(texts[0]):  # noqa: PTH113 - pathlib raises if the text is too long for a filename
        logger.warning(f"Translating the literal text {texts[0]!r}. To translate the file of that name, use --input.")
    lines: Iterable[str]
    if texts:
        argument_bytes = b"".join(os.fsencode(text) + b"\n" for text in texts)
        lines = list(decode_lines(io.BytesIO(argument_bytes), "The text"))
    else:
        check_output_is_not_input(input_path, output_path)
        lines = _read_file(input_path) if input_path else _read_stdin()
    translations: Iterable[str] = translate(lines)
    if output_path:
        translations = tqdm(translations, "Translating", unit=" lines", delay=2, disable=None)
    with open_output(output_path) as output:
        for translation in translations:
            output.write(translation.encode() + b"\n")
            if not output_path:
                output.flush()


def _read_file(path: Path) -> Iterable[str]:
    """A regular file is read twice, so that an invalid line is reported before any line is translated."""
    if path.is_file():
        deque(read_segments(path), maxlen=0)
    return read_segments(path)


def _read_stdin() -> Iterable[str]:
    stream = get_stdin()
    if stream.isatty():
        logger.info("Type a line and press Enter. Press Ctrl-D to exit.")
    if stream.isatty() or not stream.seekable():
        return PipeLines(stream.fileno(), "stdin")
    offset = stream.tell()
    deque(decode_lines(stream, "stdin"), maxlen=0)
    stream.seek(offset)
    return decode_lines(stream, "stdin")
