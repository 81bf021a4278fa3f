"""Positional encoding (section 3.5)."""

import torch
from torch import Tensor, nn


class PositionalEncoding(nn.Module):
    """Adds PE(pos, 2i) = sin(pos / 10000^(2i / d_model)) and PE(pos, 2i + 1) = cos(the same).

    It is computed at each call, so there is no maximum length.
    """

    def __init__(self, d_model: int = 512) -> None:
        super().__init__()
        self.d_model = d_model

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """x: (..., length, d_model). positions: broadcasts to (..., length); by default 0, 1, 2, ..."""
        if positions is None:
            positions = torch.arange(x.size(-2), device=x.device)
        two_i = torch.arange(0, self.d_model, 2, device=x.device)
        angles = positions.unsqueeze(-1) / 10000 ** (two_i / self.d_model)
        encoding = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)
        return x + encoding[..., : self.d_model].to(x.dtype)
