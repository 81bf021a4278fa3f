"""The commands that describe and convert saved models."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from transformer.cli.options import MODEL_HELP
from transformer.cli.process import check_stdout_is_open


def describe_model(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print a model's shape, languages, scores and decoding defaults."""
    check_stdout_is_open()
    from transformer.inspection.summary import describe_summary, format_rows, summarize_model
    from transformer.interop.hub import open_model

    summary = summarize_model(open_model(model), model)
    print(json.dumps(summary) if as_json else format_rows(describe_summary(summary)))


def import_model(
    name: Annotated[str, Argument(help="A MarianMTModel directory, or a Hub ID such as Helsinki-NLP/opus-mt-en-de.")],
    output: Annotated[Path, Argument(help="A new directory for the converted model.")],
    source_lang: Annotated[str | None, Option(help="[default: from the model's config]")] = None,
    target_lang: Annotated[str | None, Option(help="[default: from the model's config]")] = None,
) -> None:
    """Convert an OPUS-MT model to this toolkit's format."""
    from transformer.interop import hub, marian
    from transformer.storage import save_model

    save_model(marian.load_marian(hub.fetch_model_directory(name), source_lang, target_lang), output)


class ExportFormat(StrEnum):
    ctranslate2 = "ctranslate2"
    marian = "marian"


def export_model(
    model: Annotated[Path, Argument(help=MODEL_HELP)],
    output: Annotated[Path, Argument(help="A new directory for the exported model.")],
    format: Annotated[ExportFormat, Option(help="marian is the format of transformers' MarianMTModel.")],
) -> None:
    """Export a model for CTranslate2 or transformers."""
    from transformer.inspection.model_card import render_model_card
    from transformer.inspection.summary import summarize_model
    from transformer.interop import ct2, hub, marian

    loaded_model = hub.open_model(model)
    if format == ExportFormat.marian:
        marian.save_marian(loaded_model, output, render_model_card(summarize_model(loaded_model, model)))
    else:
        ct2.save_ctranslate2(loaded_model, output)
