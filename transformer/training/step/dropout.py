"""Token dropout, and a faster element dropout for CPUs."""

from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

_LEVEL_COUNT = 2**16
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by element size in bytes

# Set for each micro-batch in its own thread, so that its masks do not depend on thread scheduling.
dropout_generator: ContextVar[np.random.BitGenerator | None] = ContextVar("dropout_generator")


def drop_tokens(tokens: Tensor, rate: float, replacement_id: int, generator: np.random.BitGenerator) -> Tensor:
    """tokens: (tokens,), on the host."""
    is_dropped = np.random.Generator(generator).random(len(tokens)) < rate
    return torch.from_numpy(np.where(is_dropped, replacement_id, tokens.numpy()))


class CpuDropout(nn.Module):
    """Uses 16 random bits per element. torch's dropout spends longer on random numbers than a layer on its matmuls."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.threshold = min(round(p * _LEVEL_COUNT), _LEVEL_COUNT - 1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.threshold:
            return x
        generator = dropout_generator.get()
        assert generator, "a training batch needs a dropout_generator"
        levels = generator.random_raw(-(-x.numel() // 4)).view(np.uint16)[: x.numel()]
        # numpy builds the mask much faster than torch, but has no bf16. So it writes the scale's bits as an integer.
        scale = x.new_tensor(_LEVEL_COUNT / (_LEVEL_COUNT - self.threshold))
        scale_bits = scale.view(_INTEGER_DTYPES[x.element_size()]).numpy()
        return x * torch.from_numpy((levels >= self.threshold) * scale_bits).view(x.dtype).view(x.shape)


def install_cpu_dropout(network: nn.Module) -> None:
    """Replaces every nn.Dropout in `network`."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Dropout):
            network.set_submodule(name, CpuDropout(module.p))
