import gc
import io
import json
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from transformer import Transformer, cli
from transformer.config import DataConfig, DecodeConfig, load_config, validate_section
from transformer.data.corpora import open_corpus
from transformer.data.demo import generate_demo_pairs
from transformer.storage import ModelInfo, TranslationModel, load_tensors
from transformer.text.tokenizer import JointTokenizer

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
CLI_COMMAND = [sys.executable, "-m", "transformer"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
SMALL_RUN_OVERRIDES = [
    "data.vocab_size=500",
    "model.encoder_layers=1",
    "model.decoder_layers=1",
    "model.d_model=16",
    "model.num_heads=2",
    "model.d_ff=32",
    "model.dropout=0.1",
    "train.max_steps=20",
    "train.batch_tokens=200",
    "train.valid_every=1000",
    "train.device=cpu",
]


def write_corpus(prefix, pairs, languages=("en", "de")):
    for side, language in enumerate(languages):
        text = "".join(f"{pair[side]}\n" for pair in pairs)
        prefix.with_name(f"{prefix.name}.{language}").write_bytes(text.encode())
    return prefix


def make_small_overrides(output_directory, *overrides, use_demo_corpus=False):
    """Return config overrides for a run of about one second.

    Unless `demo`, it trains on 150 pairs that are written next to `output_directory`. An epoch is about ten steps.
    """
    data_overrides = []
    if not use_demo_corpus:
        corpus = output_directory.parent / "corpus"
        if not corpus.with_suffix(".en").exists():
            write_corpus(corpus, generate_demo_pairs("train")[:150])
        data_overrides = [f"data.train={corpus}", "data.valid=null", "data.test=null"]
    return [f"output={output_directory}", *SMALL_RUN_OVERRIDES, *data_overrides, *overrides]


def make_small_config(output_directory, *overrides, use_demo_corpus=False):
    return load_config("demo", make_small_overrides(output_directory, *overrides, use_demo_corpus=use_demo_corpus))


def make_data_config(train, **overrides):
    train = train if isinstance(train, list | dict) else str(train)
    return validate_section(DataConfig, {"source_lang": "en", "target_lang": "de", "train": train} | overrides, "test")


def read_pairs(corpus, **overrides):
    config = make_data_config(corpus, **overrides)
    return list(open_corpus(config.train[0], config, "train").read_pairs())


@cache
def get_demo_tokenizer():
    return JointTokenizer.train(generate_demo_pairs("train")[:500], 400)


def make_random_network(vocab_size=40, **arguments):
    """Biases and LayerNorm gains are also random, because their initial values of 0 and 1 would hide bugs."""
    defaults = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 16, "num_heads": 2, "d_ff": 24, "dropout": 0}
    return randomize_parameters(Transformer(vocab_size, **defaults | arguments)).eval()


def make_untrained_model(target_lang="de", **network_arguments):
    tokenizer = get_demo_tokenizer()
    info = ModelInfo(source_lang="en", target_lang=target_lang, max_source_length=32, decode=DecodeConfig())
    network = make_random_network(len(tokenizer), encoder_layers=1, decoder_layers=1, **network_arguments)
    return TranslationModel(network, tokenizer, info)


def randomize_parameters(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module


def load_final_weights(run_directory, model_name="last"):
    return load_tensors(run_directory / model_name / "model.safetensors")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def read_metrics(run_directory, required_key="loss"):
    lines = (run_directory / "metrics.jsonl").read_text().split("\n")[:-1]
    return [record for record in map(json.loads, lines) if required_key in record]


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*arguments, stdin=b""):
    """Run the CLI in this process. An exception that a user would see as a traceback propagates and fails the test."""
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    stdin_stream = io.TextIOWrapper(io.BytesIO(stdin))
    exit_code = 0
    with redirect_stdout(stdout), redirect_stderr(stderr), mock.patch("sys.stdin", stdin_stream):
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as system_exit:
            exit_code = system_exit.code
        finally:
            gc.unfreeze()  # the CLI calls gc.freeze(), because it assumes that its process exits
    if isinstance(exit_code, str):
        stderr.write(exit_code)
        exit_code = 1
    return CliResult(exit_code, stdout.buffer.getvalue().decode(), stderr.getvalue())


def start_process(command, log_path, **popen_options):
    with log_path.open("ab") as log_file:
        return subprocess.Popen(command, stdout=log_file, stderr=log_file, **popen_options)


def wait_until(condition, process, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert process.poll() is None, f"process exited with code {process.returncode} before the condition was true"
        assert time.monotonic() < deadline, f"condition is still false after timeout_seconds={timeout_seconds}"
        time.sleep(0.005)
