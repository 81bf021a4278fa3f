"""CPU training throughput and memory against Eole and nn.Transformer, with the same architecture, batch and threads.

Each system runs as a subprocess, and the first third of its steps is an untimed warm-up. All use a full softmax and
dropout 0.1. The baselines run in each precision that suits the hardware, and ratios are relative to their fastest one.
Each figure is the best of --repeats interleaved runs.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from eole_peer import EoleRunner, EoleSettings, parse_throughput_reports
from measure import measure_command

from transformer.config import load_config
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.runtime.devices import DTYPES, has_bf16
from transformer.training.auto_config import ModelShape

SHAPES = {
    "tiny": ModelShape(encoder_layers=4, decoder_layers=4, d_model=128, num_heads=4, d_ff=256),
    "small": ModelShape(encoder_layers=3, decoder_layers=3, d_model=256, num_heads=4, d_ff=1024),
    "base": ModelShape(encoder_layers=6, decoder_layers=6, d_model=512, num_heads=8, d_ff=2048),
}
STEP_COUNTS = {"tiny": 45, "small": 24, "base": 9}
BATCH_TOKENS = 1800
EOLE_BATCH_TOKENS = 2048  # Eole's batch size includes padding
BASELINE_SYSTEMS = ("Eole", "nn.Transformer")


class Measurement(NamedTuple):
    system: str
    precision: str
    tokens_per_second: float
    peak_megabytes: float


def measure_matmul_flops(device: torch.device, precision: str) -> float:
    """Return the peak FLOP/s of a large matmul."""
    size = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(size, size, device=device, dtype=DTYPES[precision])
    best_seconds = torch.inf
    for _ in range(8):
        start_time = time.perf_counter()
        torch.mm(matrix, matrix)
        torch.get_device_module(device).synchronize()
        best_seconds = min(best_seconds, time.perf_counter() - start_time)
    return 2 * size**3 / best_seconds


def read_transformer_throughput(run_directory: Path, warmup_steps: int) -> float:
    """Return the harmonic mean of tokens/s over the log intervals after the warm-up, weighted by their step counts."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    training_records = [record for record in records if "loss" in record and record["step"] >= warmup_steps]
    intervals = [
        (record["step"] - previous["step"], record["tokens_per_second"])
        for previous, record in pairwise(training_records)
    ]
    total_steps = sum(step_count for step_count, _ in intervals)
    return total_steps / sum(step_count / tokens_per_second for step_count, tokens_per_second in intervals)


def parse_eole_throughput(log: str) -> float:
    reports = parse_throughput_reports(log)[1:]  # the first covers the warm-up
    token_count = sum(report.tokens_per_step for report in reports)
    return token_count / sum(report.tokens_per_step / report.tokens_per_second for report in reports)


def compare_systems(
    shape_name: str, args: argparse.Namespace, peak_flops: dict[str, float], working_directory: Path
) -> None:
    """`peak_flops` maps each precision to its matmul FLOP/s, with the fastest precision last."""
    shape = SHAPES[shape_name]
    step_count, batch_tokens = STEP_COUNTS[shape_name], BATCH_TOKENS
    warmup_steps = step_count // 3
    valid_path, config_path = working_directory / "valid.tsv", working_directory / "config.yaml"
    valid_path.write_text("One pair is enough here.\tEin Paar reicht hier.\n")
    config = {
        "data": {"source_lang": "en", "target_lang": "de", "train": args.corpus, "valid": str(valid_path)},
        "model": shape._asdict(),
        "train": {
            "max_steps": step_count,
            "log_every": warmup_steps,
            "copy_augmentation": 0,
            "device": "cpu",
            "batch_tokens": batch_tokens,
            "micro_batch_tokens": 2 * batch_tokens,
        },
    }
    config_path.write_text(yaml.safe_dump(config))
    data = prepare_data(CorpusSet(load_config(str(config_path)).data))
    source_tokens, target_tokens = (data.train.lengths + 1).sum(axis=0).tolist()
    flops_per_target_token = shape.count_training_flops(len(data.tokenizer), source_tokens / target_tokens)
    eole = args.eole and EoleRunner(args.eole, data, working_directory)
    fastest_precision = list(peak_flops)[-1]

    def measure_systems() -> Iterator[Measurement]:
        for precision in peak_flops:
            if eole:
                settings = EoleSettings(**shape._asdict(), batch_tokens=EOLE_BATCH_TOKENS, precision=precision)
                result = eole.train_model(settings, step_count, report_every=warmup_steps)
                yield Measurement("Eole", precision, parse_eole_throughput(result.log), result.peak_megabytes)
            script_path = Path(__file__).with_name("torch_baseline.py")
            result = measure_command([sys.executable, script_path, config_path, f"train.precision={precision}"])
            yield Measurement("nn.Transformer", precision, float(result.log.split()[-1]), result.peak_megabytes)
        for optimizer in ("adam", "muon"):
            run_directory = Path(tempfile.mkdtemp(dir=working_directory), "run")
            overrides = f"train.optimizer={optimizer}", f"output={run_directory}"
            result = measure_command([sys.executable, "-m", "transformer", "train", config_path, *overrides])
            tokens_per_second = read_transformer_throughput(run_directory, warmup_steps)
            yield Measurement(f"transformer, {optimizer}", fastest_precision, tokens_per_second, result.peak_megabytes)

    rounds = [list(measure_systems()) for _ in range(args.repeats)]
    best_runs = [max(runs, key=lambda run: run.tokens_per_second) for runs in zip(*rounds, strict=True)]
    baseline_throughputs = {
        system: max(run.tokens_per_second for run in best_runs if run.system == system)
        for system, *_ in best_runs
        if system in BASELINE_SYSTEMS
    }
    for system, precision, tokens_per_second, peak_megabytes in best_runs:
        ratios = ", ".join(
            f"{tokens_per_second / throughput:.2f}x {baseline}" for baseline, throughput in baseline_throughputs.items()
        )
        flops_utilization = tokens_per_second * flops_per_target_token / peak_flops[precision]
        print(
            f"{shape_name}, {system}: {tokens_per_second:,.0f} tokens/s, {ratios}, "
            f"{flops_utilization:.0%} of peak {precision} FLOP/s, {peak_megabytes:,.0f} MB peak host memory",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eole", help="the path of the eole executable")
    parser.add_argument(
        "--corpus", type=yaml.safe_load, default="{demo: train}", help="an en-de corpus, in the format of data.train"
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--precisions", nargs="+", choices=["fp32", "bf16"], help="the baselines' precisions; list the fastest last"
    )
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    device = torch.device("cpu")
    precisions = args.precisions or (["fp32", "bf16"] if has_bf16(device) else ["fp32"])
    peak_flops = {precision: measure_matmul_flops(device, precision) for precision in precisions}
    descriptions = (f"{flops / 1e9:,.0f} GFLOP/s in {precision}" for precision, flops in peak_flops.items())
    print("Peak matmul throughput:", ", ".join(descriptions))
    for shape_name in args.shapes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_systems(shape_name, args, peak_flops, Path(temporary_directory))


if __name__ == "__main__":
    main()
