"""Loads the existing tokenizer that data.tokenizer names."""

import logging
from pathlib import Path

import numpy as np

from transformer.config import DataConfig
from transformer.data.prepare import get_required_tags
from transformer.data.token_store import PreparedData
from transformer.errors import UserError
from transformer.interop.hub import open_model
from transformer.text.placeholders import PLACEHOLDER_LETTERS
from transformer.text.tokenizer import JointTokenizer, MappedTokenizer, Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

_MAX_MODEL_BYTES = 100_000_000
_MAX_COUNTED_PAIRS = 100_000
_MAX_UNKNOWN_FRACTION = 0.005


def open_tokenizer(config: DataConfig) -> Tokenizer:
    """data.tokenizer is a SentencePiece model file, or any model."""
    path = Path(config.tokenizer or "").expanduser()
    if not path.is_file() and path.suffix not in (".model", ".spm"):
        try:
            return open_model(config.tokenizer or "").tokenizer
        except UserError as error:
            raise UserError(
                f"data.tokenizer must be a SentencePiece file, with its suffix, or a model. {error}"
            ) from None
    if path.stat().st_size > _MAX_MODEL_BYTES:
        raise UserError(f"data.tokenizer: {path} exceeds {_MAX_MODEL_BYTES:,} bytes. Pass a SentencePiece model file.")
    try:
        if path.name == JointTokenizer.MODEL_FILE and path.with_name(JointTokenizer.STATISTICS_FILE).exists():
            return load_tokenizer(path.parent)
        return MappedTokenizer.from_sentencepiece(path.read_bytes(), [*get_required_tags(config), *PLACEHOLDER_LETTERS])
    except (RuntimeError, ValueError):
        raise UserError(
            f"data.tokenizer: {path} is not a SentencePiece model. Pass the .model file that spm_train wrote."
        ) from None


def warn_about_unknown_tokens(data: PreparedData) -> None:
    pair_indices = np.arange(0, len(data.train), len(data.train) // _MAX_COUNTED_PAIRS + 1)
    for side, name in enumerate(("source", "target")):
        fraction = np.mean(data.train.get_tokens(pair_indices, side) == data.tokenizer.unk_id)
        if fraction > _MAX_UNKNOWN_FRACTION:
            logger.warning(
                f"{fraction:.1%} of the {name} tokens are unknown to data.tokenizer, so the model cannot learn them. "
                "Omit data.tokenizer to train one on this corpus."
            )
