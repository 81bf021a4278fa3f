"""Records the attention weights of a forward pass."""

import numpy as np
import torch
from torch import Tensor

from transformer.decoding.backend import AttentionWeights, TokenPair
from transformer.decoding.padding import pad_sequences
from transformer.model import Masked, Transformer, causal_mask
from transformer.text.tokenizer import Tokenizer


class _RecordingLayout(Masked):
    def __init__(self, mask: Tensor | None = None) -> None:
        super().__init__(mask)
        self.layer_weights: list[Tensor] = []

    def observe(self, weights: Tensor) -> None:
        self.layer_weights.append(weights.float().cpu())


@torch.inference_mode()
def record_attention(network: Transformer, tokenizer: Tokenizer, pair: TokenPair) -> AttentionWeights:
    device = network.embedding.weight.device
    source, target = [*pair[0], tokenizer.eos_id], [tokenizer.bos_id, *pair[1]]
    x, y = (network.embed(torch.tensor([ids], device=device)) for ids in (source, target))
    encoder, decoder, cross = _RecordingLayout(), _RecordingLayout(causal_mask(len(target), device)), _RecordingLayout()
    network.decoder(y, network.encoder(x, encoder), decoder, cross)
    return AttentionWeights(*(torch.cat(layout.layer_weights) for layout in (encoder, decoder, cross)))


@torch.inference_mode()
def record_cross_attention(network: Transformer, sources: list[list[int]], targets: list[list[int]]) -> np.ndarray:
    """The mean over the heads: (sentences, layers, maximum target length, maximum source length)."""
    device = network.embedding.weight.device
    source, target = (pad_sequences(sentences, network.pad_id, device) for sentences in (sources, targets))
    source_mask = (source != network.pad_id)[:, None]
    cross = _RecordingLayout(source_mask)
    memory = network.encoder(network.embed(source), source_mask)
    network.decoder(network.embed(target), memory, causal_mask(target.size(1), device), cross)
    return torch.stack([weights.mean(dim=1) for weights in cross.layer_weights], dim=1).numpy()
