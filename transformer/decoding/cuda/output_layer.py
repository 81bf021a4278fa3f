"""From decoder states to logits, with the vocabulary padded to whole blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer.runtime.tensors import round_up

BLOCK_SIZE = 64  # columns; top-k compares the maxima of blocks first


class OutputLayer:
    def __init__(self, generator: nn.Module, embedding_weight: Tensor, banned_ids: list[int]) -> None:
        vocab_size = len(embedding_weight)
        self.generator, self.padding = generator, round_up(vocab_size, BLOCK_SIZE) - vocab_size
        is_banned = torch.ones(vocab_size + self.padding, dtype=torch.bool)
        is_banned[:vocab_size], is_banned[banned_ids] = False, True
        self.bias = torch.where(is_banned, -torch.inf, 0).to(embedding_weight)
        # Padding the weights instead of the logits saves two passes over them, and aligns the matmul for tensor cores.
        self.weight: Tensor | None = None
        if type(generator) is nn.Linear and not (generator._forward_hooks or generator._forward_pre_hooks):
            self.weight = F.pad(generator.weight.detach(), (0, 0, 0, self.padding))
            if generator.bias is not None:
                self.bias[:vocab_size] += generator.bias.detach()

    def compute_logits(self, states: Tensor) -> Tensor:
        """(tokens, d_model) -> (tokens, columns). Banned tokens and padding columns get -inf."""
        if self.weight is None:
            return F.pad(self.generator(states), (0, self.padding)) + self.bias
        return F.linear(states, self.weight, self.bias)
