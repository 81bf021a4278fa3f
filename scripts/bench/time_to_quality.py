"""BLEU as a function of training time, against Eole: the same corpus and cores, sequential runs, and greedy search.

transformer is configured with only the languages, the corpus and a time budget, and is timed end to end from an empty
cache. Eole's time excludes vocabulary training and tokenization. To tune Eole, pass the validation set as TEST.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from eole_peer import EoleRunner, EoleSettings, parse_throughput_reports
from matplotlib.figure import Figure
from measure import measure_command

from transformer import Translator
from transformer.config import load_config
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.evaluation.metrics import create_bleu_metric
from transformer.runtime.devices import has_bf16

# The best hyperparameters found for Eole on Multi30k's validation set.
EOLE_SETTINGS = EoleSettings(
    encoder_layers=3,
    decoder_layers=2,
    d_model=192,
    num_heads=4,
    d_ff=576,
    batch_tokens=1024,
    learning_rate=0.002,
    init_deviation=0.035,
)
EOLE_PRECISION = "bf16" if has_bf16(torch.device("cpu")) else "fp32"
CALIBRATION_STEPS = 120


class CorpusArguments(NamedTuple):
    """The values of one --corpus flag. The field names are keys of the config's `data` section."""

    source_lang: str
    target_lang: str
    train: str
    valid: str
    test: str


class TrainingResult(NamedTuple):
    seconds: float
    bleu: float


def estimate_step_count(budget_seconds: float, eole: EoleRunner, settings: EoleSettings) -> int:
    """Eole has no time budget option, and its learning rate schedule requires the total step count in advance."""
    calibration = eole.train_model(settings, CALIBRATION_STEPS, report_every=CALIBRATION_STEPS // 3)
    reports = parse_throughput_reports(calibration.log)[1:]  # the first of the three includes the warm-up
    seconds_per_step = sum(report.tokens_per_step / report.tokens_per_second for report in reports) / 2
    return round(CALIBRATION_STEPS + (budget_seconds - calibration.seconds) / seconds_per_step)


def compare_systems(corpus: CorpusArguments, args: argparse.Namespace, working_directory: Path) -> list[TrainingResult]:
    """Return Eole's result, followed by transformer's for each of `args.time_fractions`."""
    config_path = working_directory / "config.yaml"
    config_path.write_text(yaml.safe_dump({"data": corpus._asdict(), "train": {"max_minutes": 1}}))
    corpora = CorpusSet(load_config(str(config_path)).data)
    sources, references = map(list, zip(*corpora.test[corpora.config.directions[0]], strict=True))
    results = []

    def record_result(system: str, seconds: float, translations: list[str]) -> None:
        bleu = create_bleu_metric(corpus.target_lang, args.tokenize).corpus_score(translations, [references]).score
        results.append(TrainingResult(seconds, bleu))
        print(f"{corpus.train}, {system}: {seconds:.0f} s, BLEU {bleu:.2f}", flush=True)

    eole = EoleRunner(args.eole, prepare_data(corpora), working_directory)
    overrides = {"precision": EOLE_PRECISION} | args.settings
    settings = replace(EOLE_SETTINGS, **overrides)
    step_count = estimate_step_count(60 * args.minutes, eole, settings)
    eole_seconds = eole.train_model(settings, step_count).seconds
    record_result(f"Eole, {step_count} steps", eole_seconds, eole.translate_lines(sources))
    for fraction in args.time_fractions:
        run_directory = working_directory / f"run-{fraction}"
        budget = f"train.max_minutes={fraction * eole_seconds / 60}"
        command = [sys.executable, "-m", "transformer", "train", config_path, budget, f"output={run_directory}"]
        seconds = measure_command(command, env=os.environ | {"TRANSFORMER_CACHE": f"{run_directory}-cache"}).seconds
        record_result("transformer", seconds, Translator.load(run_directory, "fp32").translate(sources, beam=1))
    return results


def plot_results(results_by_corpus: dict[str, list[TrainingResult]], path: Path) -> None:
    corpus_count = len(results_by_corpus)
    figure = Figure(figsize=(3.6 * corpus_count, 3.2), layout="constrained")
    [subplots] = figure.subplots(1, corpus_count, squeeze=False)
    for axes, (corpus_name, results) in zip(subplots, results_by_corpus.items(), strict=True):
        eole_result, *transformer_results = results
        minutes = [result.seconds / 60 for result in transformer_results]
        axes.plot(minutes, [result.bleu for result in transformer_results], "o-", label="transformer")
        axes.plot(eole_result.seconds / 60, eole_result.bleu, "s", color="C1", label="Eole")
        axes.axhline(eole_result.bleu, color="C1", linestyle=":")
        axes.set_title(corpus_name, parse_math=False)
        axes.set(xlabel="minutes of training", ylabel="test BLEU", xlim=(0, None))
        axes.margins(y=0.2)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("eole", help="the path of the eole executable")
    parser.add_argument(
        "--corpus",
        nargs=5,
        action="append",
        required=True,
        metavar=("SOURCE_LANG", "TARGET_LANG", "TRAIN", "VALID", "TEST"),
        help="repeat the flag for multiple corpora",
    )
    parser.add_argument("--minutes", type=float, default=10, help="Eole's training time")
    parser.add_argument(
        "--shares",
        dest="time_fractions",
        type=float,
        nargs="*",
        default=[0.125, 0.25],
        help="transformer's time budgets, as fractions of Eole's training time",
    )
    parser.add_argument(
        "--settings", type=yaml.safe_load, default={}, help="EoleSettings overrides, such as '{learning_rate: 0.004}'"
    )
    parser.add_argument("--tokenize", help="the sacreBLEU tokenizer; none for a tokenized corpus such as IWSLT14")
    parser.add_argument("--plot", type=Path, default="race.png")
    args = parser.parse_args()
    results_by_corpus = {}
    for corpus in map(CorpusArguments._make, args.corpus):
        corpus_name = Path(corpus.train).parent.name
        with tempfile.TemporaryDirectory() as temporary_directory:
            results_by_corpus[corpus_name] = compare_systems(corpus, args, Path(temporary_directory))
        plot_results(results_by_corpus, args.plot)


if __name__ == "__main__":
    main()
