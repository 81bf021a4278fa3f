"""The serve command."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from transformer.cli.options import (
    MODEL_HELP,
    DeviceOption,
    GlossaryOption,
    MemoryOption,
    PrecisionOption,
    ThreadsOption,
)
from transformer.errors import UserError


def serve_models(
    models: Annotated[list[Path], Argument(help=f"{MODEL_HELP} Give one for each direction.")],
    host: Annotated[str, Option(help="The address to bind. Any but loopback requires an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 5000,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Serve anyone who can connect.")] = False,
    glossary: GlossaryOption = None,
    memory: MemoryOption = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
) -> None:
    """Serve models over HTTP, with LibreTranslate's API and a web page.

    If the environment variable TRANSFORMER_API_KEY is set, clients must send its value.
    """
    try:
        from transformer.server import runner
    except ModuleNotFoundError as error:
        raise UserError(f'serve requires {error.name}. Install the server extra: pip install ".[server]"') from None
    from transformer.decoding.factory import BackendOptions
    from transformer.runtime.threads import set_thread_count

    if threads:
        set_thread_count(threads)
    api_key, backend_options = os.environ.get("TRANSFORMER_API_KEY"), BackendOptions(precision, device)
    runner.serve_models(models, host, port, api_key, no_api_key, backend_options, glossary, memory)
