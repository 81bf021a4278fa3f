"""The score command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from transformer.cli.options import (
    MODEL_HELP,
    DeviceOption,
    EnsembleOption,
    PrecisionOption,
    TargetLangOption,
    ThreadsOption,
)
from transformer.cli.process import check_stdout_is_open


def score_corpus(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    source: Annotated[Path, Option(help="A file of source sentences.")],
    target: Annotated[Path, Option(help="A file of target sentences, line-aligned with --source.")],
    ensemble: EnsembleOption = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    target_lang: TargetLangOption = None,
) -> None:
    """Score sentence pairs, for corpus filtering.

    Prints the length-normalized log-probability of each target line given its source line.
    """
    check_stdout_is_open()
    from transformer.data.readers.columns import ColumnSelector
    from transformer.data.readers.parallel import open_parallel_corpus
    from transformer.translation.translator import Translator

    translator = Translator.load(model, precision, device, threads, target_lang=target_lang, ensemble=ensemble or ())
    selector = ColumnSelector(translator.model.info.source_lang, translator.model.info.target_lang)
    for score in translator.score(open_parallel_corpus(source, target, selector, keep_metadata=True).read_pairs()):
        print(f"{score:.4f}")
