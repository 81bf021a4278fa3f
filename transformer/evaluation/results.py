"""The scores of one or several systems, and their text and JSON forms."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from transformer.evaluation.bootstrap import SAMPLE_COUNT

_METRIC_LABELS = {"bleu": "BLEU", "chrf": "chrF"}
_COMPOUND_SPLIT_NOTE = "as in the paper; not a sacreBLEU score"


@dataclass(frozen=True)
class SystemScore:
    """The fields other than `hypotheses` are the JSON keys in docs/scoring.md. One that was not computed is None."""

    system: str
    lines: int
    bleu: float
    chrf: float
    signature: str
    chrf_signature: str
    hypotheses: list[str] = field(repr=False)
    bleu_ci: float | None = None
    chrf_ci: float | None = None
    bleu_p_value: float | None = None
    chrf_p_value: float | None = None
    compound_split_bleu: float | None = None
    term_count: int | None = None
    terms_used: int | None = None
    term_use: float | None = None

    def to_json(self) -> str:
        values = {key: value for key, value in vars(self).items() if value is not None and key != "hypotheses"}
        return json.dumps(values if self.term_count is None else values | {"term_use": self.term_use})


@dataclass(frozen=True)
class Evaluation:
    """The systems that were scored on one test set. `str` gives the output of `transformer evaluate`."""

    systems: list[SystemScore]

    def __len__(self) -> int:
        return len(self.systems)

    def __iter__(self) -> Iterator[SystemScore]:
        return iter(self.systems)

    def __getitem__(self, index: int) -> SystemScore:
        return self.systems[index]

    def __str__(self) -> str:
        return _format_table(self) if len(self) > 1 else _format_system(self[0])

    @property
    def bleu(self) -> float:
        """The mean over the systems."""
        return statistics.fmean(system.bleu for system in self)

    @property
    def chrf(self) -> float:
        """The mean over the systems."""
        return statistics.fmean(system.chrf for system in self)

    @property
    def bleu_std(self) -> float | None:
        """The sample standard deviation over the systems, or None for one system."""
        return statistics.stdev(system.bleu for system in self) if len(self) > 1 else None

    @property
    def chrf_std(self) -> float | None:
        """The sample standard deviation over the systems, or None for one system."""
        return statistics.stdev(system.chrf for system in self) if len(self) > 1 else None


def _format_metric(score: SystemScore, name: str) -> str:
    interval = getattr(score, f"{name}_ci")
    return f"{getattr(score, name):.2f}" + ("" if interval is None else f" ± {interval:.2f}")


def _format_term_use(score: SystemScore) -> str:
    percentage = "" if score.term_use is None else f"{score.term_use:.1f}%  "
    return f"{percentage}{score.terms_used:,} of {score.term_count:,}"


def _format_system(score: SystemScore) -> str:
    lines = [
        f"{score.system} ({score.lines:,} lines)",
        f"  BLEU {_format_metric(score, 'bleu')}  {score.signature}",
        f"  chrF {_format_metric(score, 'chrf')}  {score.chrf_signature}",
    ]
    if score.compound_split_bleu is not None:
        lines.append(f"  Compound-split BLEU {score.compound_split_bleu:.2f}  {_COMPOUND_SPLIT_NOTE}")
    if score.term_count is not None:
        lines.append(f"  Term use {_format_term_use(score)} glossary terms")
    return "\n".join(lines)


def _format_table(evaluation: Evaluation) -> str:
    first, *others = evaluation
    columns = [["system", *(score.system for score in evaluation), "mean", "standard deviation"]]
    notes = [
        f"{first.lines:,} lines. p: paired bootstrap test against the first system, with {SAMPLE_COUNT:,} samples.",
        f"BLEU  {first.signature}",
        f"chrF  {first.chrf_signature}",
    ]
    for name, label in _METRIC_LABELS.items():
        aggregates = [f"{getattr(evaluation, key):.2f}" for key in (name, f"{name}_std")]
        cells = [*(_format_metric(score, name) for score in evaluation), *aggregates]
        score_width = max(cell.index(".") for cell in cells)
        columns.append([label, *(" " * (score_width - cell.index(".")) + cell for cell in cells)])
        columns.append(["p", "", *(f"{getattr(score, f'{name}_p_value'):.3f}" for score in others), "", ""])
    if first.compound_split_bleu is not None:
        columns.append(["compound-split BLEU", *(f"{score.compound_split_bleu:.2f}" for score in evaluation), "", ""])
        notes.append(f"Compound-split BLEU is {_COMPOUND_SPLIT_NOTE}.")
    if first.term_count is not None:
        columns.append(["term use", *map(_format_term_use, evaluation), "", ""])
    padded_columns = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    rows = ["  ".join(row).rstrip() for row in zip(*padded_columns, strict=True)]
    return "\n".join([*rows, "", *notes])
