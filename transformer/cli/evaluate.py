"""The evaluate command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from transformer.cli.options import (
    MODEL_HELP,
    BatchSizeOption,
    BeamOption,
    DeviceOption,
    EnsembleOption,
    GlossaryOption,
    LengthPenaltyOption,
    PrecisionOption,
    TargetLangOption,
    ThreadsOption,
)
from transformer.cli.process import check_stdout_is_open


def evaluate_systems(
    models: Annotated[list[Path] | None, Argument(help=f"{MODEL_HELP} Give several to compare them.")] = None,
    corpus: Annotated[
        str | None, Option(help="The test set, in any format that data.test accepts. [default: the run's test set]")
    ] = None,
    source: Annotated[Path | None, Option(help="A source file for MODEL, instead of --corpus.")] = None,
    reference: Annotated[list[Path] | None, Option(help="A reference translation file. Repeatable.")] = None,
    hypothesis: Annotated[list[Path] | None, Option(help="A system output file. Repeatable.")] = None,
    lang: Annotated[str | None, Option(help="The target language; selects the BLEU tokenizer.")] = None,
    tokenize: Annotated[str | None, Option(help="The sacreBLEU tokenizer: 13a, intl, char, zh, none...")] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Score case-insensitively.")] = False,
    confidence: Annotated[
        bool,
        Option("--confidence", help="Add 95% confidence intervals."),
    ] = False,
    compound_split: Annotated[
        bool, Option("--compound-split", help="Add compound-split BLEU, as in the paper's en-de results.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per system.")] = False,
    glossary: GlossaryOption = None,
    ensemble: EnsembleOption = None,
    beam: BeamOption = None,
    batch_size: BatchSizeOption = None,
    length_penalty: LengthPenaltyOption = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    target_lang: TargetLangOption = None,
) -> None:
    """Score and compare models or hypotheses with BLEU and chrF."""
    check_stdout_is_open()
    from transformer.api.evaluation import evaluate

    evaluation = evaluate(
        models,
        corpus=corpus,
        source=source,
        reference=reference,
        hypothesis=hypothesis,
        lang=lang,
        tokenize=tokenize,
        lowercase=lowercase,
        confidence=confidence,
        compound_split=compound_split,
        glossary=glossary,
        ensemble=ensemble,
        beam=beam,
        batch_size=batch_size,
        length_penalty=length_penalty,
        precision=precision,
        device=device,
        threads=threads,
        target_lang=target_lang,
    )
    print("\n".join(score.to_json() for score in evaluation) if as_json else evaluation)
