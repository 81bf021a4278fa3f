"""Attention weights with a text label for each token."""

from dataclasses import dataclass

from torch import Tensor

from transformer.decoding.backend import AttentionWeights, TokenPair
from transformer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class AttentionMap:
    weights: Tensor  # (layers, heads, queries, keys); each row sums to 1
    queries: list[str]
    keys: list[str]


def label_attention(weights: AttentionWeights, pair: TokenPair, tokenizer: Tokenizer) -> dict[str, AttentionMap]:
    """For "encoder", "decoder" and "cross". In the last two, a query is labelled with the token that it predicts."""
    source, target = ([*_get_token_labels(tokenizer, ids), "⟨end⟩"] for ids in pair)
    return {
        "encoder": AttentionMap(weights.encoder, source, source),
        "decoder": AttentionMap(weights.decoder, target, ["⟨start⟩", *target[:-1]]),
        "cross": AttentionMap(weights.cross, target, source),
    }


def get_token_end_offsets(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The end offset of each token in the decoded text. A character split into byte tokens belongs to the last one."""
    return [len(tokenizer.decode(ids[: index + 1]).rstrip("\ufffd")) for index in range(len(ids))]


def _get_token_labels(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    text, end_offsets = tokenizer.decode(ids), get_token_end_offsets(tokenizer, ids)
    labels = []
    for start, end in zip([0, *end_offsets], end_offsets, strict=False):
        boundary = text[max(0, start - 1) : start + 1]
        continues_word = start > 0 and all(character.lower() != character.upper() for character in boundary)
        piece = text[start:end].strip()
        labels.append("-" * continues_word + piece if piece else "·")
    return labels
