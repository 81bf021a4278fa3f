"""The command-line interface: argument parsing and error reporting.

Heavy modules are imported inside the commands, so that --help is fast.
"""

import logging
import os
import sys
from typing import Annotated

import typer

from transformer.api.progress import TqdmLoggingHandler
from transformer.cli import attention, evaluate, models, score, serve, train, translate
from transformer.cli.process import discard_unwritable_stdout, exit_on_termination
from transformer.errors import UserError

app = typer.Typer(
    help="Train, run and score Transformer translation models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(train.train_model)
app.command("translate")(translate.translate_text)
app.command("serve")(serve.serve_models)
app.command("score")(score.score_corpus)
app.command("evaluate")(evaluate.evaluate_systems)
app.command("attention")(attention.plot_attention)
app.command("info")(models.describe_model)
app.command("import")(models.import_model)
app.command("export")(models.export_model)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from transformer.version import get_package_version

        print(f"transformer {get_package_version()}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    logger = logging.getLogger("transformer")
    logger.handlers, logger.propagate = [TqdmLoggingHandler()], False
    logger.setLevel(logging.INFO)
    if sys.stdout:
        # Line buffering reports a failed write where it happens, instead of during interpreter shutdown.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        with exit_on_termination():
            app(arguments, prog_name="transformer")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        discard_unwritable_stdout()
        reason = error.strerror or str(error)
        sys.exit(f"Error: {os.fsdecode(error.filename)}: {reason}." if error.filename else f"Error: {reason}.")
