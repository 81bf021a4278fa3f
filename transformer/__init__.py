"""The Transformer of "Attention Is All You Need", as a translation toolkit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer.api.evaluation import evaluate
    from transformer.api.training import TrainResult, train
    from transformer.errors import UnsupportedModelError, UserError
    from transformer.evaluation.results import Evaluation, SystemScore
    from transformer.model import (
        Decoder,
        DecoderLayer,
        Encoder,
        EncoderLayer,
        MultiHeadAttention,
        PositionalEncoding,
        Transformer,
        scaled_dot_product_attention,
    )
    from transformer.translation.attention_maps import AttentionMap
    from transformer.translation.documents import translate_document
    from transformer.translation.results import Translation
    from transformer.translation.translator import Translator

__all__ = [
    "AttentionMap",
    "Decoder",
    "DecoderLayer",
    "Encoder",
    "EncoderLayer",
    "Evaluation",
    "MultiHeadAttention",
    "PositionalEncoding",
    "SystemScore",
    "TrainResult",
    "Transformer",
    "Translation",
    "Translator",
    "UnsupportedModelError",
    "UserError",
    "evaluate",
    "scaled_dot_product_attention",
    "train",
    "translate_document",
]
_MODULES = {
    "AttentionMap": "translation.attention_maps",
    "Evaluation": "evaluation.results",
    "SystemScore": "evaluation.results",
    "TrainResult": "api.training",
    "Translation": "translation.results",
    "Translator": "translation.translator",
    "UnsupportedModelError": "errors",
    "UserError": "errors",
    "evaluate": "api.evaluation",
    "train": "api.training",
    "translate_document": "translation.documents",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `transformer --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, "model")
    return getattr(import_module(f"{__name__}.{module}"), name)
