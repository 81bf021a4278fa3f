"""Reports a run's metrics: a progress bar, metrics.jsonl, TensorBoard and a learning curve."""

import json
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from transformer import files
from transformer.config import LanguagePair
from transformer.training.state import ValidationScore

logger = logging.getLogger(__name__)

METRICS_FILE, CURVE_FILE, TENSORBOARD_DIRECTORY = "metrics.jsonl", "curve.png", "tensorboard"
_PROGRESS_BAR_TOTAL = 1000
_SCALAR_NAMES = ("loss", "learning_rate", "tokens_per_second", "valid_loss", "valid_bleu")


def read_records(path: Path) -> list[dict[str, Any]]:
    """The valid records in `path`. An unterminated last line is the result of a kill, and is ignored."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for line in lines:
        with suppress(ValueError, AttributeError, KeyError):
            record = json.loads(line)
            has_valid_scalars = all(isinstance(record.get(name), int | float | None) for name in _SCALAR_NAMES)
            if isinstance(record["step"], int) and has_valid_scalars:
                records.append(record)
    if not records or len(records) < len(lines):
        logger.warning(f"{path} is corrupt or missing: {len(records)} valid records remain. Training is not affected.")
    return records


class MetricsLogger:
    def __init__(self, directory: Path, step: int) -> None:
        """Drops the records after `step`, because a resumed run repeats those steps."""
        self.directory, self.path = directory, directory / METRICS_FILE
        self.records = [record for record in read_records(self.path) if record["step"] <= step] if step else []
        files.write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))
        self.summary_writer = SummaryWriter(str(directory / TENSORBOARD_DIRECTORY), purge_step=step + 1 if step else 0)
        self.progress_bar = tqdm(
            total=_PROGRESS_BAR_TOTAL,
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
            mininterval=0.5 if sys.stderr.isatty() else 15,
            miniters=0,
        )

    def _append_record(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for name in _SCALAR_NAMES:
            if record.get(name) is not None:
                self.summary_writer.add_scalar(name, record[name], record["step"])

    def log_training(self, record: dict[str, Any], budget_fraction: float, remaining_seconds: float) -> None:
        self._append_record(record)
        loss = "not finite" if record["loss"] is None else f"{record['loss']:.3f}"
        speed, remaining = record["tokens_per_second"], tqdm.format_interval(remaining_seconds)
        description = f"step {record['step']}, loss {loss}, {speed:,.0f} tokens/s, {remaining} left"
        self.progress_bar.set_description_str(description, refresh=False)
        self.progress_bar.update(int(min(1, budget_fraction) * _PROGRESS_BAR_TOTAL) - self.progress_bar.n)

    def log_validation(
        self,
        step: int,
        seconds: float,
        score: ValidationScore,
        bleu_scores: dict[LanguagePair, float],
        is_averaged: bool,
        samples: list[dict[str, str]],
    ) -> None:
        record: dict[str, Any] = {"step": step, "seconds": seconds, "valid_loss": score.loss, "valid_bleu": score.bleu}
        details = ""
        if len(bleu_scores) > 1:
            record["directions"] = [direction._asdict() | {"valid_bleu": x} for direction, x in bleu_scores.items()]
            details = f" ({', '.join(f'{direction} {x:.2f}' for direction, x in bleu_scores.items())})"
        self._append_record(record | {"averaged": is_averaged, "samples": samples})
        # TensorBoard renders indented lines as a code block, so it does not interpret users' text as Markdown.
        sample_lines = [f"    {sample[key]}" for sample in samples for key in ("source", "translation")]
        self.summary_writer.add_text("samples", "\n".join(sample_lines), step)
        label = "Average of the last checkpoints" if is_averaged else f"Step {step}"
        summary = f"{label}: validation loss {score.loss:.3f}, BLEU {score.bleu:.2f}{details}"
        logger.info("\n".join([summary, *sample_lines]))
        self._plot_learning_curve()

    def log_summary(self, best_step: int, best_score: ValidationScore) -> None:
        self.progress_bar.close()
        initial_bleu = self.records[0].get("valid_bleu") if self.records and self.records[0]["step"] == 0 else None
        initial = "" if initial_bleu is None else f"{initial_bleu:.2f} before training, "
        logger.info(f"Validation BLEU: {initial}{best_score.bleu:.2f} for the best model (step {best_step}).")

    def _plot_learning_curve(self) -> None:
        figure = Figure(figsize=(10, 4))
        figure.subplots_adjust(left=0.07, right=0.98, bottom=0.13, top=0.95)
        loss_axes, bleu_axes = figure.subplots(1, 2)
        for axes, name, label, style in [
            (loss_axes, "loss", "training (label-smoothed)", "-"),
            (loss_axes, "valid_loss", "validation", "o-"),
            (bleu_axes, "valid_bleu", "validation, greedy search", "o-"),
        ]:
            records = [record for record in self.records if record.get(name) is not None]
            axes.plot([record["step"] for record in records], [record[name] for record in records], style, label=label)
        for axes, label, location in [(loss_axes, "loss per token", "upper right"), (bleu_axes, "BLEU", "lower right")]:
            axes.set(xlabel="step", ylabel=label)
            axes.grid(alpha=0.3)
            axes.legend(loc=location)
        with files.write_atomically(self.directory / CURVE_FILE) as temporary_path:
            figure.savefig(temporary_path, format="png")

    def close(self) -> None:
        self.progress_bar.close()
        self.summary_writer.close()
