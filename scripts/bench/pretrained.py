"""Synthetic substitutes for OPUS-MT models, built with transformers.

Run from the repository root: python -m scripts.bench.pretrained

`speed` times a randomly initialized model of the OPUS-MT architecture against transformers' `generate`, with the same
forced output length. `train` trains a small MarianMTModel on `corpus`, and writes pairs from `domain` as TMX for
fine-tuning.
"""

import argparse
import random
import tempfile
import time
from itertools import islice
from pathlib import Path
from xml.sax.saxutils import escape

import torch

from tests.helpers import read_pairs
from tests.interop.marian_models import create_marian_model, save_random_marian_model, write_tokenizer
from transformer import Translator
from transformer.data.demo import generate_demo_pairs
from transformer.decoding.backend import SearchOptions

FORCED_LENGTH = 28
BATCH_SIZE = 64
TMX_PAIR_COUNT = 2000
TMX_UNIT_TEMPLATE = '<tu><tuv xml:lang="en-US"><seg>{}</seg></tuv><tuv xml:lang="de-DE"><seg>{}</seg></tuv></tu>\n'


def compare_decoding_speed() -> None:
    sources = [source for source, _ in generate_demo_pairs("test")[:32]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory, "marian")
        marian_model, marian_tokenizer = save_random_marian_model(
            model_directory, vocab_size=58_101, d_model=512, layers=6, heads=8
        )
        translator = Translator.load(model_directory, device="cpu")
    # Beam pruning is disabled, because a random model's scores do not predict how much it prunes for a trained one.
    options = SearchOptions(beam=4, prune=None, max_length=FORCED_LENGTH - 1)

    def run_search(lines: list[str]) -> None:
        n_best_lists = translator.backend.search_batch(translator.tokenizer.encode_batch(lines), options)
        assert all(best.hit_limit for best, *_ in n_best_lists)

    def run_generate(lines: list[str]) -> None:
        batch = marian_tokenizer(lines, padding=True, return_tensors="pt")
        marian_model.generate(**batch, num_beams=4, min_new_tokens=FORCED_LENGTH, max_new_tokens=FORCED_LENGTH)

    for lines in (sources, sources[:1]):
        best_seconds = {run_search: torch.inf, run_generate: torch.inf}
        for decode_lines in [run_search, run_generate] * 3:
            start_time = time.perf_counter()
            decode_lines(lines)
            best_seconds[decode_lines] = min(best_seconds[decode_lines], time.perf_counter() - start_time)
        token_count = len(lines) * FORCED_LENGTH
        throughput = token_count / best_seconds[run_search]
        baseline_throughput = token_count / best_seconds[run_generate]
        print(
            f"batch size {len(lines)}: {throughput:.0f} tokens/s against {baseline_throughput:.0f} for generate, "
            f"{throughput / baseline_throughput:.2f}x"
        )


def train_marian_model(corpus: str, model_directory: Path, step_count: int) -> None:
    pairs, rng = read_pairs(corpus), random.Random(0)
    torch.manual_seed(0)
    tokenizer = write_tokenizer(model_directory, rng.sample(pairs, 50_000), pieces_per_side=2000)
    model = create_marian_model(tokenizer, d_model=128, dropout=0.0, init_std=0.04).train()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    pairs.sort(key=lambda pair: len(pair[1]) * rng.uniform(0.9, 1.1))  # length bucketing reduces padding
    for step in range(step_count):
        offset = rng.randrange(len(pairs) - BATCH_SIZE)
        sources, targets = map(list, zip(*pairs[offset : offset + BATCH_SIZE], strict=True))
        batch = tokenizer(
            sources, text_target=targets, padding=True, truncation=True, max_length=48, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100  # the ignore_index of the loss
        warmup_factor, decay_factor = 10 * (step + 1) / step_count, 1 - step / step_count
        optimizer.param_groups[0]["lr"] = 2.5e-3 * min(warmup_factor, decay_factor)
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.save_pretrained(model_directory)


def write_tmx(corpus: str, path: Path) -> None:
    pairs = islice(read_pairs(corpus), TMX_PAIR_COUNT)
    units = "".join(TMX_UNIT_TEMPLATE.format(escape(source), escape(target)) for source, target in pairs)
    path.write_text(f'<tmx version="1.4"><header/><body>\n{units}</body></tmx>\n', encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    subparsers.add_parser("speed")
    train_parser = subparsers.add_parser("train")
    train_parser.add_argument("corpus")
    train_parser.add_argument("domain")
    train_parser.add_argument("output", type=Path)
    train_parser.add_argument("--steps", type=int, default=2500)
    args = parser.parse_args()
    if args.command == "speed":
        compare_decoding_speed()
    else:
        args.output.mkdir()
        train_marian_model(args.corpus, args.output / "marian", args.steps)
        write_tmx(args.domain, args.output / "memory.tmx")


if __name__ == "__main__":
    main()
