import gzip
import json
import os
import pty
import select
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tests.helpers import CLI_COMMAND, run_cli, write_corpus
from transformer.data.demo import generate_demo_pairs
from transformer.storage import load_tensors, save_tensors

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "scripts"


@pytest.mark.parametrize(
    "command",
    [["-m", "transformer"], *([str(SCRIPTS_DIRECTORY / f"{name}.py")] for name in ("train", "evaluate", "translate"))],
)
def test_help_does_not_import_torch(command):
    result = subprocess.run([sys.executable, "-X", "importtime", *command, "--help"], capture_output=True, text=True)
    assert "Usage: transformer" in result.stdout
    assert "typer" in result.stderr and "torch" not in result.stderr


def test_version_is_that_of_the_project_file():
    project = tomllib.loads((SCRIPTS_DIRECTORY.parent / "pyproject.toml").read_text())["project"]
    result = run_cli("--version")
    assert (result.exit_code, result.stdout) == (0, f"transformer {project['version']}\n")


def test_translate_output_is_identical_for_arguments_stdin_and_files(demo_run, translator, tmp_path):
    lines = ["A dog runs.", "", "The cat sleeps."]
    expected = "".join(f"{line}\n" for line in translator.translate(lines))
    input_bytes = b"\xef\xbb\xbf" + "\r\n".join(lines).encode()
    (tmp_path / "in.gz").write_bytes(gzip.compress(input_bytes))
    assert run_cli("translate", demo_run, *lines).stdout == expected
    assert run_cli("translate", demo_run / "best", stdin=input_bytes).stdout == expected
    assert run_cli("translate", demo_run, "--input", "-", "--output", "-", stdin=input_bytes).stdout == expected
    assert run_cli("translate", demo_run, stdin=b"").stdout == ""
    assert run_cli("translate", demo_run, "--input", tmp_path / "in.gz", "--output", tmp_path / "out").stdout == ""
    assert (tmp_path / "out").read_text() == expected


def test_document_format_is_selected_by_suffix_or_option(demo_run, tmp_path):
    source, expected = b"The dog sees\na red ball.\n", "Der Hund sieht einen roten Ball.\n"
    for name in ("en.md", "en.yaml"):
        (tmp_path / name).write_bytes(source)
    assert run_cli("translate", demo_run, "--input", tmp_path / "en.md", "--output", tmp_path / "de.md").exit_code == 0
    assert (tmp_path / "de.md").read_text() == expected
    assert run_cli("translate", demo_run, "--format", "markdown", stdin=source).stdout == expected
    for name in ("en.md", "en.yaml"):
        assert run_cli("translate", demo_run, "--input", tmp_path / name, "--format", "text").stdout.count("\n") == 2


def test_n_best_sample_and_score_print_one_line_per_input_line(demo_run, tmp_path):
    write_corpus(tmp_path / "c", [("A dog runs.", "Ein Hund läuft."), ("", ""), ("A dog runs.", "Die Katze singt.")])
    source, target = tmp_path / "c.en", tmp_path / "c.de"
    output = run_cli("translate", demo_run, "--input", source, "--n-best", 3, "--beam", 9).stdout
    n_best_lists = [json.loads(line) for line in output.splitlines()]
    assert list(map(len, n_best_lists)) == [3, 1, 3] and set(n_best_lists[0][0]) == {"text", "score"}
    assert run_cli("translate", demo_run, "--input", source, "--sample", 0).stdout.count("\n") == 3
    output = run_cli("score", demo_run, "--source", source, "--target", target).stdout
    correct_score, _, incorrect_score = map(float, output.split())
    assert correct_score > incorrect_score


def test_translate_exits_with_empty_stderr(demo_run):
    result = subprocess.run([*CLI_COMMAND, "translate", demo_run, "The dog sees a red ball."], capture_output=True)
    assert (result.stdout, result.stderr) == (b"Der Hund sieht einen roten Ball.\n", b"")


def test_tty_input_is_translated_before_eof(demo_run):
    master_fd, slave_fd = pty.openpty()
    with subprocess.Popen([*CLI_COMMAND, "translate", demo_run], stdin=slave_fd, stdout=subprocess.PIPE) as process:
        os.write(master_fd, b"The dog sees a red ball.\n")
        readable_streams = select.select([process.stdout], [], [], 60)[0]
        os.write(master_fd, b"\x04")
        assert readable_streams
        assert process.stdout.read() == b"Der Hund sieht einen roten Ball.\n"
    assert process.returncode == 0


def test_failed_translate_preserves_input_and_existing_output(demo_run, tmp_path):
    source, link, existing_output = tmp_path / "in", tmp_path / "link", tmp_path / "out"
    source.write_text("A dog runs.\n")
    link.symlink_to(source)
    for target in (source, link):
        assert "also the input" in run_cli("translate", demo_run, "--input", source, "--output", target).stderr
    assert source.read_text() == "A dog runs.\n"

    existing_output.write_text("previous result")
    source.write_bytes(b"5\n" * 10_000 + b"\xff\n")
    result = run_cli("translate", demo_run, "--input", source, "--output", existing_output)
    assert result.exit_code and "line 10001" in result.stderr
    assert existing_output.read_text() == "previous result"
    assert sorted(tmp_path.iterdir()) == [source, link, existing_output]


def test_evaluate_model_matches_evaluate_on_translate_output(demo_run, tmp_path):
    write_corpus(tmp_path / "test", generate_demo_pairs("test"))
    source, reference, output = tmp_path / "test.en", tmp_path / "test.de", tmp_path / "out.de"
    run_cli("translate", demo_run, "--input", source, "--output", output)
    argument_lists = [
        ["--hypothesis", output, "--reference", reference, "--lang", "de"],
        [demo_run, "--source", source, "--reference", reference],
        [demo_run],
    ]
    results = [json.loads(run_cli("evaluate", *arguments, "--json").stdout) for arguments in argument_lists]
    first, *others = (result | {"system": ""} for result in results)
    assert others == [first, first]
    assert first["lines"] == 200 and 50 < first["bleu"] < 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nope"], "The recipes are auto, base, base-fast, big"),
        (["train", "demo", "data.train=missing", "output=NEW"], "missing.en and missing.de"),
        (["train", "demo", "train.device=tpu", "output=NEW"], "no device 'tpu'"),
        (["train", "demo", "decode.tokenize=14a", "output=NEW"], "Unknown tokenizer"),
        (["train", "demo", "model.num_heads=7", "output=NEW"], "multiple of num_heads"),
        (["translate", "nope", "Hi."], "nope does not exist"),
        (["translate", "RUN", "--input", "missing"], "missing: No such file"),
        (["translate", "RUN", "Hi.", "--output", "missing/out"], "missing/out: No such file"),
        (["translate", "RUN", "Hi.", "--input", "x"], "not both"),
        (["translate", "RUN", "Hi.", "--device", "cuda:99"], "no device"),
        (["translate", "RUN", "caf\udce9"], "not UTF-8"),
        (["translate", "RUN", "--input", "en.yaml", "--output", "de.yaml"], ".yaml files are not supported"),
        (["translate", "RUN", "--input", "missing.po", "--output", "de.po"], "missing.po: No such file"),
        (["translate", "RUN", "--input", "en.md", "--n-best", "2"], "require plain text, but the format is markdown"),
        (["translate", "RUN", "Hi.", "--format", "html"], "require plain text"),
        (["translate", "RUN", "--format", "json", "--output", "de.json"], "stdin, line 1: invalid JSON"),
        (["translate", "RUN", "Hi.", "--length-penalty", "-1"], "length_penalty: Input should be greater"),
        (["translate", "RUN", "Hi.", "--ensemble", "nope"], "nope does not exist"),
        (["info", "nope"], "nope does not exist"),
        (["evaluate", "RUN", "nope"], "nope does not exist"),
        (["evaluate", "--hypothesis", "x", "--reference", "x", "--ensemble", "RUN"], "require a MODEL"),
        (["evaluate"], "Pass a MODEL"),
        (["evaluate", "RUN", "--source", "x"], "together"),
    ],
)
def test_invalid_arguments_exit_with_error_message_and_create_no_files(
    demo_run, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    result = run_cli(*(demo_run if argument == "RUN" else argument for argument in arguments))
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_n_best_above_maximum_is_rejected(demo_run):
    assert "n-best list holds up to 100" in run_cli("translate", demo_run, "--n-best", "101", "Hi.").stderr


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.model", "config.json"])
def test_truncated_model_file_is_reported_as_corrupt(demo_run, tmp_path, name):
    path = shutil.copytree(demo_run / "best", tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:100])
    assert "is corrupt" in run_cli("translate", path.parent, "Hi.").stderr


@pytest.mark.parametrize(
    ("removed_names", "new_shapes", "message"),
    [
        (["embedding.weight"], {}, "embedding.weight is missing"),
        ([], {"extra.weight": (2,)}, "extra.weight is unexpected"),
        ([], {"embedding.weight": (3, 2)}, "embedding.weight has shape (3, 2), expected {embedding_shape}"),
        (["decoder.layers.0.feed_forward.w_1.bias", "embedding.weight"], {"a": (2,)}, "embedding.weight is missing"),
    ],
)
def test_state_dict_mismatch_names_the_first_offending_tensor(demo_run, tmp_path, removed_names, new_shapes, message):
    path = shutil.copytree(demo_run / "best", tmp_path / "model") / "model.safetensors"
    weights = load_tensors(path)
    expected_message = message.format(embedding_shape=tuple(weights["embedding.weight"].shape))
    for name in removed_names:
        del weights[name]
    save_tensors(path, weights | {name: torch.zeros(shape) for name, shape in new_shapes.items()})
    assert f"is corrupt (state dict mismatch: {expected_message})" in run_cli("translate", path.parent, "Hi.").stderr
