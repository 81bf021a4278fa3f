"""Resolving a MODEL argument: a run or model directory, a checkpoint, a MarianMTModel directory, or an OPUS-MT ID."""

import os
import re
from pathlib import Path

from transformer.errors import UserError
from transformer.interop import marian
from transformer.storage import TranslationModel, load_model

# Deliberately restrictive, so that a mistyped path such as runs/mymodle is never sent to the Hugging Face Hub.
# The `import` command accepts any Hub ID.
_OFFICIAL_ID_PATTERN = re.compile(r"Helsinki-NLP/[\w.+-]+", re.IGNORECASE)
_THIRD_PARTY_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.+-]*opus-mt[\w.+-]*", re.IGNORECASE)


def open_model(name: str | os.PathLike[str]) -> TranslationModel:
    path = Path(name).expanduser()
    if marian.is_marian_directory(path):
        return marian.load_marian(path)
    if not path.exists() and _is_opus_mt_id(path):
        return marian.load_marian(fetch_model_directory(path.as_posix()))
    return load_model(path)


def _is_opus_mt_id(path: Path) -> bool:
    """Return whether the nonexistent `path` is a Hub ID. Raise UserError if it could be either an ID or a typo."""
    name = path.as_posix()
    if _OFFICIAL_ID_PATTERN.fullmatch(name):
        return True
    is_third_party_id = _THIRD_PARTY_ID_PATTERN.fullmatch(name) is not None
    if is_third_party_id and path.parent.exists():  # models/opus-mt-en-de must not load from the Hub account "models"
        raise UserError(
            f"{path} does not exist. It is read as a path, because {path.parent} is a local directory. "
            f"If it is a Hub ID, run `transformer import {name} OUTPUT`."
        )
    return is_third_party_id


def fetch_model_directory(name: str) -> Path:
    """Return `name` if it exists locally. Otherwise return its directory in the Hub cache, downloading it if needed."""
    if Path(name).exists():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*/[\w.+-]+", name):
        raise UserError(f"{name} is neither a directory nor a Hub ID such as Helsinki-NLP/opus-mt-en-de.")
    from transformer.interop.download import fetch_snapshot  # importing huggingface_hub would slow down every start

    return fetch_snapshot(name)
