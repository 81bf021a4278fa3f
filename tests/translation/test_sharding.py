"""`transformer translate` under torchrun."""

import subprocess

import pytest

from tests.helpers import TORCHRUN, run_cli
from transformer.data.demo import generate_demo_pairs

SOURCES = [source for source, _ in generate_demo_pairs("test")]
LINES = [*SOURCES[:60], "", f"<b>{SOURCES[0]}</b> {SOURCES[1]}", "The dog sees 4821-7730 cats.", SOURCES[0], " "]


@pytest.mark.parametrize(("name", "flags"), [("input.txt", ["--json"]), ("input.md", [])])
def test_two_ranks_write_the_file_and_the_warnings_of_one(tmp_path, demo_run, name, flags):
    (tmp_path / name).write_text("\n\n".join(LINES) + "\n")
    arguments = ["translate", demo_run, "--device", "cpu", *flags, "--input", tmp_path / name, "--output"]
    expected = run_cli(*arguments, tmp_path / "one")
    command = [*TORCHRUN, "-m", "transformer", *arguments, tmp_path / "two"]
    actual = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()
    assert "125: the model omitted" in expected.stderr and actual.stderr.count(expected.stderr) == 1
