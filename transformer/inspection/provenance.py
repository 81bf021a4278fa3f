"""What training recorded with a model's weights."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformer.errors import UserError
from transformer.storage import (
    CORRUPT_FILE_ERRORS,
    WEIGHTS_FILE,
    find_checkpoint_run,
    find_model_directory,
    load_metadata,
)


@dataclass(frozen=True)
class Provenance:
    """None is a value that was not recorded, as in an imported model or a file from an earlier release."""

    step: int | None  # of these weights
    run_steps: int | None  # of the latest checkpoint in the run directory that contains them
    valid_bleu: float | None  # the scores are saved only in best/
    valid_loss: float | None
    version: str | None  # of the release that saved them


def _read_metadata(weights_path: Path) -> dict[str, Any]:
    with suppress(*CORRUPT_FILE_ERRORS):
        return dict(load_metadata(weights_path))
    return {}


def read_provenance(model_path: str | os.PathLike[str]) -> Provenance:
    """`model_path` is anything that `open_model` accepts. Only file headers are read, and they are not verified."""
    path = Path(model_path).expanduser()
    if run_path := find_checkpoint_run(path):
        # A symbolic link to a checkpoint, or its target, may have another name.
        steps = [
            match[1] for x in (path, path.resolve()) if (match := re.search(r"^(?:step|weights)-([0-9]+)$", x.stem))
        ]
        metadata: dict[str, Any] = _read_metadata(path) | {"step": int(steps[0])}
    else:
        try:
            directory = find_model_directory(path).resolve()
        except UserError:  # such as for a Hub ID
            return Provenance(None, None, None, None, None)
        metadata = _read_metadata(directory / WEIGHTS_FILE)
        run_path = directory.parent if directory.name in ("best", "last", "average") else None
    return Provenance(
        step=metadata.get("step"),
        run_steps=_read_metadata(run_path / "last" / WEIGHTS_FILE).get("step") if run_path else None,
        valid_bleu=metadata.get("bleu"),
        valid_loss=metadata.get("loss"),
        version=metadata.get("version"),
    )
