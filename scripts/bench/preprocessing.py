"""Time and peak memory from raw text to the first training step, for corpora up to the size of WMT14 en-de.

Each corpus is synthesized from a smaller one, by joining the first half of one pair to the second half of another.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformer.config import load_config
from transformer.data.corpora import open_corpus

MIN_WORD_COUNT = 6


def write_synthetic_corpus(seed_corpus: str, pair_count: int, output_prefix: Path) -> None:
    data_config = load_config("base", [f"data.train={seed_corpus}"]).data
    unique_heads, unique_tails = set(), set()
    for pair in open_corpus(data_config.train[0], data_config, "train").read_pairs():
        word_lists = [sentence.split() for sentence in pair]
        if min(map(len, word_lists)) >= MIN_WORD_COUNT:
            unique_heads.add(tuple(" ".join(words[: len(words) // 2 + 1]) for words in word_lists))
            unique_tails.add(tuple(" ".join(words[len(words) // 2 - 1 :]) for words in word_lists))
    heads, tails = sorted(unique_heads), sorted(unique_tails)
    with (
        Path(f"{output_prefix}.en").open("w", encoding="utf-8") as source_file,
        Path(f"{output_prefix}.de").open("w", encoding="utf-8") as target_file,
    ):
        for combination_index in random.Random(0).sample(range(len(heads) * len(tails)), pair_count):
            head_index, tail_index = divmod(combination_index, len(tails))
            (source_head, target_head), (source_tail, target_tail) = heads[head_index], tails[tail_index]
            source_file.write(f"{source_head} {source_tail}\n")
            target_file.write(f"{target_head} {target_tail}\n")


def measure_startup(corpus_prefix: Path, run_directory: Path) -> dict[str, float]:
    """Return the time until the base recipe logs its first step, and the peak RSS up to then."""
    overrides = [
        f"output={run_directory}",
        f"data.train={corpus_prefix}",
        "data.valid=null",
        "data.test=null",
        "train.batch_tokens=500",
        "train.log_every=1",
    ]
    command = [sys.executable, "-m", "transformer", "train", "base", *overrides]
    metrics_path = run_directory / "metrics.jsonl"
    start_time = time.monotonic()
    process = subprocess.Popen(command, env=os.environ | {"TRANSFORMER_CACHE": str(corpus_prefix.parent / "cache")})
    while not (metrics_path.exists() and metrics_path.stat().st_size):
        if process.poll() is not None:
            sys.exit(f"Training exited with code {process.returncode} before it logged a step.")
        time.sleep(0.1)
    seconds = time.monotonic() - start_time
    process.kill()
    _, _, resource_usage = os.wait4(process.pid, 0)
    peak_bytes = resource_usage.ru_maxrss * 1024  # Linux reports KiB
    return {"seconds": round(seconds, 1), "peak GB": round(peak_bytes / 1e9, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="an en-de corpus, in the format of data.train")
    parser.add_argument("--sizes", type=int, nargs="+", default=[450_000, 4_500_000], help="in sentence pairs")
    args = parser.parse_args()
    for pair_count in args.sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            corpus_prefix = Path(temporary_directory, "corpus")
            write_synthetic_corpus(args.corpus, pair_count, corpus_prefix)
            corpus_megabytes = sum(path.stat().st_size for path in corpus_prefix.parent.iterdir()) // 10**6
            startups = {
                label: measure_startup(corpus_prefix, Path(temporary_directory, label))
                for label in ("cold cache", "warm cache")
            }
            print(json.dumps({"pairs": pair_count, "corpus MB": corpus_megabytes} | startups), flush=True)


if __name__ == "__main__":
    main()
