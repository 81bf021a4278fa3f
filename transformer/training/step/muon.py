"""Muon: Nesterov momentum with orthogonalized updates (Jordan et al. 2024)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from transformer.runtime.threads import get_worker_count, map_parallel

_CPU_CHUNK_ELEMENTS = 2**20  # updated at once, so that they stay in the cache
# Per weight, a token costs 6 FLOPs, and orthogonalizing blocks of r rows costs 12 r. Under 64 rows, learning slows.
_MIN_BLOCK_ROWS, _TOKENS_PER_BLOCK_ROW = 64, 30
# Each (a, b, c) maps a singular value s to a s + b s^3 + c s^5. It is the minimax fit to 1 on the range that the
# previous one leaves (Amsel et al. 2025), with a 2% margin for rounding. Together they map 0.005 .. 1 to 0.5 .. 1.5.
_NEWTON_SCHULZ_COEFFICIENTS = [(8.299, -24.431, 18.09), (3.846, -2.76, 0.508), (3.145, -2.274, 0.457)]


def _evaluate_polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """a I + b G + c G^2. One iteration multiplies x by this, where G = x x^T."""
    result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype, gain: Tensor | float = 1.0) -> Tensor:
    """Moves all singular values towards `gain` by Newton-Schulz iteration, in `dtype`.

    matrices: (count, rows, columns). Most of the work is on the Gram matrices, which are smaller.
    """
    is_tall = matrices.size(1) > matrices.size(2)
    x = (matrices.mT if is_tall else matrices).to(dtype)
    (a, b, c), second_coefficients, third_coefficients = _NEWTON_SCHULZ_COEFFICIENTS
    gram = x @ x.mT
    trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1e-24)
    gram_squared = gram.div_(trace) @ gram
    # The first iteration divides by a tight bound on the largest singular value, which saves a further iteration.
    scale = 1 / (1.02 * gram_squared.float().norm(dim=(1, 2), keepdim=True).clamp(min=1e-12) ** 0.25)
    x_scale = scale * trace.float().rsqrt()
    multiplier = gram.mul_(b * x_scale * scale**2).add_(gram_squared.mul_(c * x_scale * scale**4))
    multiplier.diagonal(dim1=1, dim2=2).add_(a * x_scale[:, 0])
    x = multiplier @ x
    # The last two iterations share a Gram matrix. If all three did, its rounding errors would grow too large.
    gram = x @ x.mT
    multiplier = _evaluate_polynomial(gram, *second_coefficients)
    x = (_evaluate_polynomial(multiplier @ gram @ multiplier, *third_coefficients) @ multiplier).mul_(gain) @ x
    return x.mT if is_tall else x


def get_block_row_count(shape: Sequence[int], token_count: int) -> int:
    """How many rows of a matrix to orthogonalize together, so that the cost is small beside `token_count` tokens."""
    max_rows = max(_MIN_BLOCK_ROWS, token_count // _TOKENS_PER_BLOCK_ROW)
    if max_rows >= min(shape):
        return shape[0]
    return max((rows for rows in range(_MIN_BLOCK_ROWS, max_rows + 1) if shape[0] % rows == 0), default=shape[0])


class Muon(torch.optim.Optimizer):
    """Batches matrices of one shape. torch.optim.Muon takes them singly in bf16: over twenty times slower on a CPU.

    A group's stacked momentum is the state of its first parameter. So checkpoints depend on the parameter order.
    """

    MOMENTUM = 0.9
    found_inf: Tensor | float = 0.0  # as in torch's fused optimizers: 1 skips the step, without a host synchronization

    def __init__(
        self, matrices: Iterable[nn.Parameter], weight_decay: float, dtype: torch.dtype, token_count: int
    ) -> None:
        """`token_count` is the number of target tokens that the network processes in a step."""
        self.dtype = dtype
        matrices_by_shape = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        groups = [
            {"params": parameters, "block_shape": (get_block_row_count(shape, token_count), shape[1])}
            for shape, parameters in matrices_by_shape.items()
        ]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        jobs = []
        for group in self.param_groups:
            matrices, state = group["params"], self.state[group["params"][0]]
            if not state:
                state["momentum"] = matrices[0].new_zeros(len(matrices), *matrices[0].shape)
            device = matrices[0].device
            chunk_size = -(-len(matrices) // get_worker_count(device))
            if device.type == "cpu":
                chunk_size = min(chunk_size, max(1, _CPU_CHUNK_ELEMENTS // matrices[0].numel()))
            jobs += [(group, slice(start, start + chunk_size)) for start in range(0, len(matrices), chunk_size)]
        map_parallel(lambda job: self._update_chunk(*job), jobs, get_worker_count(device))

    @torch.no_grad()
    def _update_chunk(self, group: dict[str, Any], chunk: slice) -> None:
        matrices, momentum = group["params"][chunk], self.state[group["params"][0]]["momentum"][chunk]
        gradients = torch.stack([matrix.grad for matrix in matrices]).nan_to_num_(0, 0, 0)
        is_finite = 1 - self.found_inf
        momentum.lerp_(gradients, (1 - self.MOMENTUM) * is_finite)
        updates = gradients.lerp_(momentum, self.MOMENTUM)
        blocks = updates.view(-1, *group["block_shape"])
        gain = 0.2 * max(group["block_shape"]) ** 0.5  # matches the RMS of Adam's updates, so one rate serves both
        blocks.copy_(orthogonalize_matrices(blocks, self.dtype, group["lr"] * gain * is_finite))
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"] * is_finite)
        torch._foreach_sub_(matrices, updates.unbind())
