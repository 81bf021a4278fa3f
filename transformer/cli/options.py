"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

MODEL_HELP = "A run directory (its best model is used), a model directory, a checkpoint file, or an OPUS-MT model name."
BeamOption = Annotated[int | None, Option(min=1, help="Beam size; 1 is greedy search. [default: the model's]")]
BatchSizeOption = Annotated[int | None, Option(min=1, help="Sentences per batch. [default: the model's]")]
LengthPenaltyOption = Annotated[
    float | None, Option(help="The length penalty's exponent; higher favors longer output. [default: the model's]")
]
EnsembleOption = Annotated[
    list[Path] | None,
    Option(metavar="MODEL", help="Decode together with this model, which shares the tokenizer. Repeatable."),
]
PrecisionOption = Annotated[str, Option(help="auto, fp32, bf16, fp16 or int8.")]
DeviceOption = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
ThreadsOption = Annotated[int | None, Option(min=1, max=4096, help="Number of CPU threads. [default: one per core]")]
TargetLangOption = Annotated[str | None, Option(help="The output language, for a model that has several.")]
GlossaryOption = Annotated[
    str | None,
    Option(metavar="FILE", help="Terms and their required translations: a table with a column per language."),
]
MemoryOption = Annotated[
    str | None, Option(metavar="CORPUS", help="A translation memory, such as a TMX file. Exact matches are reused.")
]
