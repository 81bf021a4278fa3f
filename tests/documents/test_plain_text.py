import io
import os
import select
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import CLI_COMMAND, run_cli, wait_until
from transformer import UserError
from transformer.data.lines import MAX_LINE_BYTES, decode_lines
from transformer.documents.pipe import PipeLines
from transformer.documents.plain_text import translate_stream

SOURCE, TRANSLATION = b"The dog sees a red ball.\n", b"Der Hund sieht einen roten Ball.\n"


def read_through_pipe(blocks):
    read_descriptor, write_descriptor = os.pipe()

    def write_blocks():
        with os.fdopen(write_descriptor, "wb", buffering=0) as pipe:
            for block in blocks:
                pipe.write(block)

    writer = threading.Thread(target=write_blocks)
    writer.start()
    try:
        return list(PipeLines(read_descriptor, "pipe"))
    finally:
        writer.join()


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r\n", "é".encode(), b"b" * 70_000, b"c\nd"]), max_size=12))
def test_pipe_gives_the_same_lines_as_a_file(blocks):
    assert read_through_pipe(blocks) == list(decode_lines(io.BytesIO(b"".join(blocks)), "file"))


def test_pipe_refuses_an_overlong_line():
    with pytest.raises(UserError, match="pipe, line 2, exceeds"):
        read_through_pipe([b"a\n", b"b" * (MAX_LINE_BYTES + 200_000)])


def test_piped_lines_are_answered_at_each_pause_and_before_an_invalid_line(demo_run):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*CLI_COMMAND, "translate", demo_run], bufsize=0, **pipes) as process:
        try:
            for request in (SOURCE + SOURCE[:7], SOURCE[7:]):  # the first pause is in the middle of a line
                process.stdin.write(request)
                assert select.select([process.stdout], [], [], 60)[0]
                assert process.stdout.readline() == TRANSLATION
            stdout, stderr = process.communicate(SOURCE * 3 + b"\xff\n" + SOURCE, timeout=60)
        finally:
            process.kill()
    assert (process.returncode, stdout) == (1, TRANSLATION * 3)
    assert b"stdin, line 6, byte 1, is not UTF-8" in stderr


@pytest.mark.parametrize("use_stdin", [False, True])
def test_invalid_line_in_a_file_is_reported_before_any_translation(tmp_path, monkeypatch, use_stdin):
    path = tmp_path / "input"
    path.write_bytes(SOURCE * 9000 + b"\xff\n")
    with path.open() as file, pytest.raises(UserError, match="line 9001"):
        monkeypatch.setattr("sys.stdin", file)
        translate_stream(lambda lines: pytest.fail("translation began"), None, None if use_stdin else path, None)


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="requires /dev/shm")
def test_output_file_under_dev_shm_is_replaced(demo_run):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        Path(file.name).write_text("previous result\n")
        assert run_cli("translate", demo_run, "--output", file.name, SOURCE.decode().strip()).exit_code == 0
        assert Path(file.name).read_bytes() == TRANSLATION


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="requires /dev/fd")
def test_output_to_a_descriptor_is_appended(demo_run, tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"before\n")
        run_cli("translate", demo_run, "--output", f"/dev/fd/{log.fileno()}", SOURCE.decode().strip())
        log.write(b"after\n")
    assert (tmp_path / "log").read_bytes() == b"before\n" + TRANSLATION + b"after\n"


def test_sigterm_leaves_no_partial_file_and_keeps_the_previous_output(demo_run, tmp_path):
    output_path = tmp_path / "output"
    output_path.write_text("previous result\n")
    command = [*CLI_COMMAND, "translate", demo_run, "--output", output_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: any(tmp_path.glob(".*.partial")), process)
            process.terminate()
            assert (process.wait(timeout=30), process.stderr.read()) == (143, b"")
        finally:
            process.kill()
    assert list(tmp_path.iterdir()) == [output_path] and output_path.read_text() == "previous result\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires a POSIX shell and /dev/full")
@pytest.mark.parametrize(
    ("arguments", "redirection", "expected_error"),
    [
        ("translate RUN Hello.", ">&-", "Standard output is closed"),
        ("evaluate RUN", ">&-", "Standard output is closed"),
        ("translate RUN", "<&-", "Standard input is closed"),
        ("translate RUN Hello.", ">/dev/full", "No space left"),
        ("translate RUN Hello. --output out", ">&-", None),
    ],
)
def test_unusable_standard_stream_gives_one_message(demo_run, tmp_path, arguments, redirection, expected_error):
    command = [*CLI_COMMAND, *(demo_run if word == "RUN" else word for word in arguments.split())]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *command],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=environment,
    )
    if expected_error:
        [message] = result.stderr.splitlines()
        assert result.returncode == 1 and expected_error in message
    else:
        assert result.returncode == 0 and (tmp_path / "out").read_text().count("\n") == 1
