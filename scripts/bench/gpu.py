"""Runs the GPU tests and benchmarks, prints one table and writes it as JSON. `make gpu` runs this script.

The parts run in the order of --parts, and each is sized for under three minutes on an H100. A part that fails is
reported, and the others still run. Without --corpus and --test, the data is synthetic, with the lengths of news text.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from decoding import BenchmarkCase, compare_systems
from eole_peer import EoleRunner, EoleSettings
from measure import measure_command
from throughput import measure_matmul_flops, parse_eole_throughput, read_transformer_throughput

from transformer import Translator
from transformer.config import load_config
from transformer.data.lines import read_lines
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.data.token_store import PreparedData
from transformer.interop.ct2 import save_ctranslate2
from transformer.storage import load_model
from transformer.training.auto_config import ModelShape

REPOSITORY = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "transformer"]
STEP_COUNT = 90  # the first third is an untimed warm-up
SINGLE_SENTENCE_COUNT = 100
TRAINING_UNIT = "target tokens/s"
# The model for the decoding benchmark has the base size, and trains briefly with these settings.
DECODING_MODEL_OVERRIDES = ["train.max_minutes=1.25", "train.batch_tokens=8000", "train.warmup_steps=400"]


@dataclass
class Row:
    benchmark: str
    system: str
    value: float
    unit: str
    is_peer: bool = False
    bleu: float | None = None
    ratio: float | None = None  # to the benchmark's fastest peer
    utilization: float | None = None  # of the measured matmul rate


def write_synthetic_corpus(prefix: Path, pair_count: int, seed: int) -> Path:
    """Words have Zipf frequencies, and each has one translation."""
    letters = np.random.default_rng(0).choice(list("aeioubdgklmnprst"), (2, 20_000, 6))
    lexicons = np.array([["".join(word) for word in language] for language in letters])
    rng = np.random.default_rng(seed)
    lengths = rng.gamma(3, 7.5, pair_count).astype(int) + 2
    word_ids = (lexicons.shape[1] ** rng.random(lengths.sum())).astype(int)
    for language, lexicon in zip(("en", "de"), lexicons, strict=True):
        sentences = np.split(lexicon[word_ids], lengths.cumsum()[:-1])
        Path(f"{prefix}.{language}").write_text("".join(" ".join(words) + ".\n" for words in sentences))
    return prefix


class Benchmarks:
    """Each `measure_` method is a part."""

    def __init__(self, args: argparse.Namespace, working_directory: Path) -> None:
        self.device, self.eole_path, self.directory = args.device, args.eole, working_directory
        corpus = args.corpus or write_synthetic_corpus(working_directory / "train", 100_000, seed=1)
        test_prefix = args.test or write_synthetic_corpus(working_directory / "test", 3000, seed=2)
        self.sources, self.references = (list(read_lines(Path(f"{test_prefix}.{side}"))) for side in ("en", "de"))
        valid_path = working_directory / "valid.tsv"
        valid_path.write_text("One pair is enough here.\tEin Paar reicht hier.\n")
        self.overrides = [f"data.train={corpus}", f"data.valid={valid_path}", "data.test=null"]
        self.overrides += [f"train.device={self.device}", *args.overrides]
        self.config = load_config("base", self.overrides)
        self.shape = ModelShape(**self.config.model.model_dump(include=set(ModelShape._fields)))

    @cached_property
    def data(self) -> PreparedData:
        return prepare_data(CorpusSet(self.config.data))

    @cached_property
    def matmul_flops(self) -> float:
        return measure_matmul_flops(torch.device(self.device), "bf16")

    @cached_property
    def model_path(self) -> Path:
        path = self.directory / "model"
        measure_command([*COMMAND, "train", "base-fast", *DECODING_MODEL_OVERRIDES, *self.overrides, f"output={path}"])
        return path

    def _make_training_row(self, system: str, tokens_per_second: float, is_peer: bool = False) -> Row:
        source_tokens, target_tokens = (self.data.train.lengths + 1).sum(axis=0).tolist()
        flops = tokens_per_second * self.shape.count_training_flops(
            len(self.data.tokenizer), source_tokens / target_tokens
        )
        return Row(
            "train base", system, tokens_per_second, TRAINING_UNIT, is_peer, utilization=flops / self.matmul_flops
        )

    def _train_base(self, system: str, is_compiled: bool) -> Iterator[Row]:
        output = self.directory / f"compiled-{is_compiled}"
        overrides = [f"train.max_steps={STEP_COUNT}", "train.log_every=10", "train.average_last=1", f"output={output}"]
        result = measure_command(
            [*COMMAND, "train", "base", *self.overrides, *overrides, f"train.compile={is_compiled}"]
        )
        if "continues without" in result.log:
            system += " (fell back: see the log)"
            print(result.log)
        yield self._make_training_row(system, read_transformer_throughput(output, STEP_COUNT // 3))
        yield Row(f"train base, {STEP_COUNT} steps", system, result.seconds, "s")

    def measure_tests(self) -> Iterator[Row]:
        """Collects only the files with GPU tests: a CUDA image may lack the packages that the others import."""
        paths = [
            path for path in sorted(REPOSITORY.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8")
        ]
        start_time = time.monotonic()
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-n", "4", "-m", "gpu"]
        subprocess.run([*command, *paths], cwd=REPOSITORY, check=True)
        yield Row("GPU tests", "all passed", time.monotonic() - start_time, "s")

    def measure_training(self) -> Iterator[Row]:
        yield Row("bf16 matmul", "torch.mm", self.matmul_flops / 1e12, "TFLOP/s")
        yield from self._train_base("transformer, uncompiled", is_compiled=False)
        script_path = Path(__file__).with_name("torch_baseline.py")
        overrides = [*self.overrides, f"train.max_steps={STEP_COUNT}", "train.precision=bf16"]
        result = measure_command([sys.executable, script_path, "base", *overrides])
        yield self._make_training_row("nn.Transformer, bf16", float(result.log.split()[-1]), is_peer=True)

    def measure_compiled(self) -> Iterator[Row]:
        yield from self._train_base("transformer", is_compiled=True)

    def measure_decoding(self) -> Iterator[Row]:
        yield from self._compare_decoding("decode a file", len(self.sources), single_sentence=False)

    def measure_sentences(self) -> Iterator[Row]:
        yield from self._compare_decoding("decode single sentences", SINGLE_SENTENCE_COUNT, single_sentence=True)
        translator = Translator.load(self.model_path, device=self.device)
        batched = translator.translate(self.sources)[:SINGLE_SENTENCE_COUNT]
        match_count = sum(translator.translate([x]) == [y] for x, y in zip(self.sources, batched, strict=False))
        yield Row("same output alone as in a batch", "transformer", 100 * match_count / len(batched), "%")

    def _compare_decoding(self, benchmark: str, line_count: int, single_sentence: bool) -> Iterator[Row]:
        export_directory, has_ctranslate2 = self.directory / "exported", bool(find_spec("ctranslate2"))
        if has_ctranslate2 and not export_directory.exists():
            save_ctranslate2(load_model(self.model_path), export_directory)
        precision, thread_count = "fp16" if self.device == "cuda" else "int8", torch.get_num_threads()
        case = BenchmarkCase(
            self.model_path,
            export_directory,
            self.device,
            thread_count,
            precision,
            4,
            single_sentence,
            force_length=False,
        )
        lines, references = self.sources[:line_count], self.references[:line_count]
        for system, metrics in compare_systems(case, lines, references, 2, has_ctranslate2).items():
            is_peer = system.startswith("ctranslate2")
            yield Row(benchmark, system, metrics["lines/s"], "lines/s", is_peer, metrics["BLEU"])

    def measure_eole(self) -> Iterator[Row]:
        if not self.eole_path:
            print("Eole is skipped: it requires --eole.")
            return
        eole = EoleRunner(self.eole_path, self.data, self.directory)
        for system, use_amp in (("Eole, mixed bf16", True), ("Eole, pure bf16", False)):
            settings = EoleSettings(
                **self.shape._asdict(),
                batch_tokens=self.config.train.batch_tokens,
                learning_rate=1e-4,
                precision="bf16",
                use_amp=use_amp,
                use_gpu=self.device == "cuda",
            )
            log = eole.train_model(settings, STEP_COUNT, report_every=STEP_COUNT // 3).log
            yield self._make_training_row(system, parse_eole_throughput(log), is_peer=True)

    def measure_demo(self) -> Iterator[Row]:
        """The three commands of `make demo`, with its corpus already prepared."""
        prepare_data(CorpusSet(load_config("demo").data))
        for device in dict.fromkeys([self.device, "cpu"]):
            output = self.directory / f"demo-{device}"
            commands = [
                ["train", "demo", f"train.device={device}", f"output={output}"],
                ["evaluate", output, "--device", device],
                ["translate", output, "The old dog sleeps.", "--device", device],
            ]
            yield Row("make demo", device, sum(measure_command([*COMMAND, *x]).seconds for x in commands), "s")


def set_ratios(rows: list[Row]) -> None:
    for row in rows:
        if peer_values := [peer.value for peer in rows if peer.is_peer and peer.benchmark == row.benchmark]:
            row.ratio = row.value / max(peer_values)


def format_table(rows: list[Row]) -> str:
    benchmarks = list(dict.fromkeys(row.benchmark for row in rows))
    lines = ["| benchmark | system | result | ratio to the best peer | of the matmul rate | BLEU |", "|---" * 6 + "|"]
    for row in sorted(rows, key=lambda row: benchmarks.index(row.benchmark)):
        figures = (row.ratio, ".2f"), (row.utilization, ".0%"), (row.bleu, ".2f")
        cells = ["" if value is None else format(value, specification) for value, specification in figures]
        lines.append(f"| {row.benchmark} | {row.system} | {row.value:,.1f} {row.unit} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parts = ["tests", "training", "decoding", "sentences", "compiled", "eole", "demo"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--corpus", help="an en-de corpus, in the format of data.train")
    parser.add_argument("--test", help="the common prefix of a test set's .en and .de files")
    parser.add_argument("--eole", help="the path of the eole executable")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.json"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    parser.add_argument("--overrides", nargs="+", default=[], help="KEY=VALUE overrides for the recipes")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("No CUDA GPU is available.")
    environment = {
        "device": torch.cuda.get_device_name() if args.device == "cuda" else "cpu",
        "torch": torch.__version__,
        "python": platform.python_version(),
        "data": "user-supplied" if args.corpus else "synthetic",
        "overrides": args.overrides,
    }
    rows: list[Row] = []
    failures = {}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmarks = Benchmarks(args, Path(temporary_directory))
        for part in args.parts:
            print(f"Running {part}.", flush=True)
            try:
                rows.extend(getattr(benchmarks, f"measure_{part}")())
            except (Exception, SystemExit) as error:
                failures[part] = f"{type(error).__name__}: {error}"
                print(failures[part], flush=True)
            set_ratios(rows)
            report = environment | {"rows": list(map(vars, rows)), "failures": failures}
            args.output.write_text(json.dumps(report, indent=2) + "\n")
    print(f"\n{json.dumps(environment)}\n{format_table(rows)}\nWritten to {args.output}.")
    if failures:
        raise SystemExit(f"Failed parts: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
