"""The translate command."""

import gc
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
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
    MemoryOption,
    PrecisionOption,
    TargetLangOption,
    ThreadsOption,
)
from transformer.cli.process import check_stdout_is_open
from transformer.documents.formats import DocumentFormat, select_format
from transformer.errors import UserError

logger = logging.getLogger(__name__)


def translate_text(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    text: Annotated[list[str] | None, Argument(help="Text to translate, instead of a file or stdin.")] = None,
    input: Annotated[Path | None, Option(help="A text file or a document. [default: stdin]")] = None,
    output: Annotated[Path | None, Option(help="The output file, written atomically. [default: stdout]")] = None,
    format: Annotated[
        DocumentFormat, Option(help="The format of the input and the output; auto selects it by the suffix of --input.")
    ] = DocumentFormat.auto,
    n_best: Annotated[int | None, Option(min=1, help="Print each line's N-best list, with scores, as JSON.")] = None,
    sample: Annotated[
        int | None, Option(min=0, metavar="SEED", help="Sample translations with this random seed.")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="Softmax temperature for --sample; lower is closer to greedy. [default: 1]")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print one JSON object per line: text, score, warnings and alignment.")
    ] = False,
    glossary: GlossaryOption = None,
    memory: MemoryOption = None,
    ensemble: EnsembleOption = None,
    beam: BeamOption = None,
    batch_size: BatchSizeOption = None,
    length_penalty: LengthPenaltyOption = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    target_lang: TargetLangOption = None,
) -> None:
    """Translate text line by line, or a document into the same format."""
    if text and input:
        raise UserError("Pass either TEXT arguments or --input, not both.")
    if sample is not None and (n_best or beam):
        raise UserError("--sample generates one translation, so it cannot be combined with --n-best or --beam.")
    if as_json and (n_best or sample is not None):
        raise UserError("--json describes the best translation, so it cannot be combined with --n-best or --sample.")
    if sample is None and temperature is not None:
        raise UserError("--temperature requires --sample SEED.")
    format = select_format(input, format)
    if format is not DocumentFormat.text and (text or n_best or as_json or sample is not None):
        raise UserError(
            f"TEXT arguments, --n-best, --sample and --json require plain text, but the format is {format}. "
            "Omit them, or pass --format text."
        )
    if output in (None, Path("-")):
        check_stdout_is_open()
        if format is DocumentFormat.docx and sys.stdout.isatty():
            raise UserError("A DOCX file is binary, so it cannot be printed. Pass --output.")
    for path in filter(os.path.isdir, text or ()):
        logger.warning(
            f"Translating the literal text {path!r}. To decode with another model, put --ensemble before it."
        )
    import torch  # noqa: F401

    # Without gc.freeze(), the interpreter spends half a second at shutdown garbage-collecting torch's objects.
    # Freezing at exit instead would also freeze Triton's objects, if it is loaded, and it would report them as leaks.
    gc.freeze()
    from transformer.documents.plain_text import translate_stream
    from transformer.runtime.distributed import initialize_distributed
    from transformer.translation.distributed import run_sharded
    from transformer.translation.documents import translate_document
    from transformer.translation.translator import Translator

    def translate_lines(lines: Iterable[str]) -> Iterator[str]:
        if as_json:
            return (result.to_json() for result in translator.stream_results(lines, beam, batch_size, align=True))
        if sample is not None:
            return translator.sample(lines, sample, 1 if temperature is None else temperature, batch_size)
        if n_best:
            return (
                json.dumps([{"text": entry.text, "score": entry.score} for entry in n_best_list], ensure_ascii=False)
                for n_best_list in translator.n_best(lines, n_best, beam, batch_size)
            )
        return translator.stream(lines, beam, batch_size)

    def translate_input() -> None:
        if format is DocumentFormat.text:
            translate_stream(translate_lines, text, input, output)
        else:
            translate_document(translator, input or "-", output or "-", format, beam, batch_size)

    with initialize_distributed(device) as context:
        translator = Translator.load(
            model,
            precision,
            device if context.world_size == 1 else str(context.device),
            threads,
            target_lang=target_lang,
            glossary=glossary,
            memory=memory,
            ensemble=ensemble or (),
            length_penalty=length_penalty,
        )
        run_sharded(translator, context, translate_input)
