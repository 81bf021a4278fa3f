"""Decoding speed against CTranslate2, with the same weights, input, beam size and thread count.

With --model, --source and --reference, it translates real text. Otherwise it times the base architecture with random
weights and a forced output length, so that both systems run the same search. Each system runs in its own process, and
each figure is the best of --repeats interleaved runs.

With --no-ctranslate2, the baseline for the ratios is transformer's eager backend.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from measure import read_peak_megabytes

FORCED_LENGTH = 28
CTRANSLATE2_COMPUTE_TYPES = {"fp32": ["float32"], "int8": ["int8"], "fp16": ["float16"], "auto": ["int8", "float32"]}
type TranslateFunction = Callable[[list[str]], list[str]]


@dataclass(frozen=True)
class BenchmarkCase:
    model_path: Path
    export_directory: Path  # the same model in CTranslate2's format
    device: str
    thread_count: int
    precision: str
    beam_size: int
    single_sentence: bool  # translate one sentence per call
    force_length: bool  # decode exactly FORCED_LENGTH tokens per sentence
    student_path: Path | None = None  # another system, which decodes with its own defaults
    bleu_tokenizer: str | None = None


@dataclass(frozen=True)
class System:
    label: str
    load_function: Callable[..., TranslateFunction]
    load_options: dict[str, Any]
    is_baseline: bool = False  # ratios are relative to the fastest baseline


class Measurement(NamedTuple):
    seconds: float
    outputs: list[str]
    peak_megabytes: float


def load_transformer(case: BenchmarkCase, enforce_eager: bool = False) -> TranslateFunction:
    from transformer import Translator
    from transformer.decoding.backend import SearchOptions

    translator = Translator.load(
        case.model_path, case.precision, case.device, case.thread_count, enforce_eager=enforce_eager
    )
    if not case.force_length:
        return lambda lines: translator.translate(lines, case.beam_size)
    # max_length excludes EOS, which takes the last decoding step.
    options = SearchOptions(beam=case.beam_size, prune=None, need_scores=False, max_length=FORCED_LENGTH - 1)

    def search_forced_length(lines: list[str]) -> list[str]:
        sources = [translator.tokenizer.encode(line)[:FORCED_LENGTH] for line in lines]
        n_best_lists = translator.backend.search_batch(sources, options)
        assert all(best.hit_limit for best, *_ in n_best_lists)
        return lines

    return search_forced_length


def load_student(case: BenchmarkCase) -> TranslateFunction:
    from transformer import Translator

    return Translator.load(case.student_path, case.precision, case.device, case.thread_count).translate


def load_ctranslate2(
    case: BenchmarkCase, compute_type: str, worker_count: int, batch_size: int, use_vmap: bool = False
) -> TranslateFunction:
    import ctranslate2
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(case.export_directory / "tokenizer.model"))
    translator = ctranslate2.Translator(
        str(case.export_directory),
        case.device,
        compute_type=compute_type,
        inter_threads=worker_count,
        intra_threads=max(1, case.thread_count // worker_count),
    )
    search_options = {"beam_size": case.beam_size, "max_batch_size": batch_size, "use_vmap": use_vmap}
    if case.force_length:
        search_options |= {"min_decoding_length": FORCED_LENGTH, "max_decoding_length": FORCED_LENGTH}
    max_source_length = FORCED_LENGTH if case.force_length else None

    def translate_lines(lines: list[str]) -> list[str]:
        sources = [tokens[:max_source_length] for tokens in tokenizer.encode(lines, out_type=str)]
        limit = {"max_decoding_length": 2 * max(map(len, sources)) + 10}  # as transformer's, for the longest source
        results = translator.translate_batch(sources, **limit | search_options)
        return [tokenizer.decode(result.hypotheses[0]) for result in results]

    return translate_lines


_translate_lines: TranslateFunction  # set in each worker process


def initialize_worker(system: System, case: BenchmarkCase, lines: list[str]) -> None:
    global _translate_lines
    _translate_lines = system.load_function(case, **system.load_options)
    _translate_lines(lines[:1])  # warm-up


def measure_translation(lines: list[str], single_sentence: bool) -> Measurement:
    start_time = time.perf_counter()
    outputs = [_translate_lines([line])[0] for line in lines] if single_sentence else _translate_lines(lines)
    seconds = time.perf_counter() - start_time
    return Measurement(seconds, outputs, read_peak_megabytes())


def list_ctranslate2_batching(case: BenchmarkCase) -> list[tuple[int, int]]:
    """Return the (worker count, batch size) combinations to time."""
    if case.single_sentence:
        return [(1, 1)]
    if case.device == "cuda":
        return [(1, 512), (4, 128), (4, 512)]
    if case.force_length:
        return [(1, 32), (case.thread_count, 16)]
    return [(case.thread_count, 16), (case.thread_count, 64)]


def list_systems(case: BenchmarkCase, use_ctranslate2: bool) -> list[System]:
    systems = [System("transformer", load_transformer, {})]
    systems += [System("transformer student", load_student, {})] if case.student_path else []
    if not use_ctranslate2:
        return [*systems, System("transformer eager", load_transformer, {"enforce_eager": True}, is_baseline=True)]

    baselines = [
        System(
            f"ctranslate2 {compute_type} workers={worker_count} batch_size={batch_size}",
            load_ctranslate2,
            {"compute_type": compute_type, "worker_count": worker_count, "batch_size": batch_size},
            is_baseline=True,
        )
        for compute_type in CTRANSLATE2_COMPUTE_TYPES[case.precision]
        for worker_count, batch_size in list_ctranslate2_batching(case)
    ]
    systems += baselines
    if (case.export_directory / "vmap.txt").exists():
        systems += [
            System(f"{system.label} vmap", load_ctranslate2, system.load_options | {"use_vmap": True})
            for system in baselines
            if system.load_options["compute_type"] == "int8"
        ]
    return systems


def measure_systems(systems: list[System], case: BenchmarkCase, lines: list[str], repeats: int) -> list[Measurement]:
    """Return each system's fastest run."""
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in systems]
        for pool, system in zip(pools, systems, strict=True):
            pool.submit(initialize_worker, system, case, lines).result()
        rounds = [
            [pool.submit(measure_translation, lines, case.single_sentence).result() for pool in pools]
            for _ in range(repeats)
        ]
    return [min(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True)]


def compare_systems(
    case: BenchmarkCase, lines: list[str], references: list[str] | None, repeats: int, use_ctranslate2: bool
) -> dict[str, dict[str, float]]:
    """Print and return each system's metrics."""
    import sacrebleu

    from transformer.storage import find_model_directory
    from transformer.text.tokenizer import load_tokenizer

    systems = list_systems(case, use_ctranslate2)
    results = list(zip(systems, measure_systems(systems, case, lines, repeats), strict=True))
    baseline = min((run for system, run in results if system.is_baseline), key=lambda run: run.seconds)
    tokenizer = load_tokenizer(find_model_directory(case.model_path))
    mode = "one per call" if case.single_sentence else "batched"
    print(f"{case.precision}, beam {case.beam_size}, {len(lines)} lines, {mode}")
    metrics_by_system = {}
    for system, (seconds, outputs, peak_megabytes) in results:
        if case.force_length:
            token_count = FORCED_LENGTH * len(lines)
        else:
            token_count = sum(len(tokenizer.encode(output)) + 1 for output in outputs)
        metrics = {
            "ratio": baseline.seconds / seconds,
            "tokens/s": token_count / seconds,
            "lines/s": len(lines) / seconds,
            "ms/line": 1000 * seconds / len(lines),
            "MB": peak_megabytes,
        }
        if references:
            match_count = sum(output == expected for output, expected in zip(outputs, baseline.outputs, strict=True))
            metrics["BLEU"] = sacrebleu.corpus_bleu(outputs, [references], tokenize=case.bleu_tokenizer).score
            metrics["% identical to baseline"] = 100 * match_count / len(lines)
        metrics_by_system[system.label] = {name: round(value, 2) for name, value in metrics.items()}
        print(f"  {system.label} {json.dumps(metrics_by_system[system.label])}", flush=True)
    return metrics_by_system


def save_random_base_model(model_directory: Path) -> list[str]:
    """Return the synthetic sentences that the model's tokenizer was trained on."""
    import torch

    from transformer import Transformer
    from transformer.config import DecodeConfig
    from transformer.storage import ModelInfo, TranslationModel, save_model
    from transformer.text.tokenizer import JointTokenizer

    rng = random.Random(0)

    def generate_word() -> str:
        return "".join(rng.choices("aeioubdgklmnprst", k=5))

    lines = [" ".join(generate_word() for _ in range(30)) for _ in range(4000)]
    tokenizer = JointTokenizer.train(list(zip(lines[::2], lines[1::2], strict=True)), 32_000)
    torch.manual_seed(0)
    network = Transformer(len(tokenizer))
    network.embedding.weight.data[tokenizer.eos_id] = 0  # so that EOS never has the highest logit
    info = ModelInfo(source_lang="en", target_lang="de", max_source_length=256, decode=DecodeConfig())
    save_model(TranslationModel(network, tokenizer, info), model_directory)
    return lines


def main() -> None:
    from transformer.data.lines import read_lines
    from transformer.interop.ct2 import save_ctranslate2
    from transformer.storage import load_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--student", type=Path, help="a model that was distilled from --model")
    parser.add_argument("--tokenize", help="the sacreBLEU tokenizer")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--reference", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--precisions", nargs="+", choices=["auto", "int8", "fp32", "fp16"])
    parser.add_argument("--beams", type=int, nargs="+", default=[4, 1])
    parser.add_argument("--modes", nargs="+", choices=["batch", "single"], default=["batch", "single"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--no-ctranslate2",
        dest="use_ctranslate2",
        action="store_false",
        help="skip CTranslate2, which requires CUDA 12 on a GPU",
    )
    args = parser.parse_args()
    if not args.use_ctranslate2 and args.device != "cuda":
        parser.error("--no-ctranslate2 requires --device cuda: on a CPU, CTranslate2 is the only baseline")
    force_length = args.model is None
    cpu_precisions = ["int8", "fp32"] if force_length else ["auto"]
    precisions = args.precisions or (["fp16"] if args.device == "cuda" else cpu_precisions)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = args.model or Path(temporary_directory, "model")
        export_directory = Path(temporary_directory, "exported")
        if force_length:
            lines, references = save_random_base_model(model_path), None
            line_counts = {"single": 3, "batch": 32}
        else:
            lines, references = list(read_lines(args.source)), list(read_lines(args.reference))
            line_counts = {"single": 100, "batch": len(lines)}
        if args.use_ctranslate2:
            save_ctranslate2(load_model(model_path), export_directory)
        for precision, beam_size, mode in itertools.product(precisions, args.beams, args.modes):
            case = BenchmarkCase(
                model_path,
                export_directory,
                args.device,
                args.threads,
                precision,
                beam_size,
                single_sentence=mode == "single",
                force_length=force_length,
                student_path=args.student,
                bleu_tokenizer=args.tokenize,
            )
            case_lines, case_references = lines[: line_counts[mode]], references and references[: line_counts[mode]]
            compare_systems(case, case_lines, case_references, args.repeats, args.use_ctranslate2)


if __name__ == "__main__":
    main()
