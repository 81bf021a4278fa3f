"""Checks that incremental decoding computes the same function as the network's `forward`.

Every backend calls the network's modules on flat (tokens, d_model) tensors and computes equation 1 itself. That equals
`forward` only if the modules treat each token independently, which an edit to them can break without raising an error.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from transformer.decoding.cache import CachedDecoder
from transformer.decoding.padding import pad_sequences
from transformer.errors import UnsupportedModelError
from transformer.model import Masked, Transformer
from transformer.text.tokenizer import Tokenizer

_MAX_RELATIVE_ERROR = 1e-3  # fp32 rounding gives about 1e-6
_MAX_REDUCED_PRECISION_ERROR = 0.05  # if the program allows tf32 or bf16 inside fp32 matmuls
_REQUIREMENT_MESSAGE = (
    "Outside Layout.attend, a module must treat each token independently, accept (tokens, d_model) tensors, and take "
    "positions from the `positions` argument of embed."
)


@torch.inference_mode()
def check_incremental_decoding(network: Transformer, tokenizer: Tokenizer) -> None:
    """Raises UnsupportedModelError if two cached steps over two short sentences disagree with `forward`."""
    if network.training:
        raise ValueError("decoding requires a network in evaluation mode: call network.eval()")
    _check_attention_formula()
    device = network.embedding.weight.device
    special_ids = {tokenizer.eos_id, *tokenizer.banned_ids}
    a, b, c, d = [token for token in range(len(special_ids) + 4) if token not in special_ids][:4]
    sources = [[a, b, c, tokenizer.eos_id], [d, tokenizer.eos_id]]
    targets = np.array([[tokenizer.bos_id, d], [tokenizer.bos_id, a]])
    error_prefix = f"Incremental decoding cannot reproduce {type(network).__name__}.forward"

    with torch.autocast(device.type, enabled=False):
        expected = network(pad_sequences(sources, network.pad_id, device), torch.from_numpy(targets).to(device))
        try:
            difference = _decode_incrementally(network, sources, targets) - expected
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UnsupportedModelError(
                f"{error_prefix} ({type(error).__name__}: {error}). {_REQUIREMENT_MESSAGE}"
            ) from error
    relative_error = float(difference.norm() / expected.norm())
    if expected.isfinite().all() and not relative_error <= _get_tolerance():  # also if it is NaN
        raise UnsupportedModelError(
            f"{error_prefix}: the logits differ by {relative_error:.1%}. {_REQUIREMENT_MESSAGE}"
        )


def _check_attention_formula() -> None:
    """Uses longer rows and larger scores than the probe sentences give, so that a window or a score cap shows."""
    q, k, v = 3 * torch.randn(3, 128, 1, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1)
    if not torch.allclose(Masked().attend(q, k, v), expected, atol=1e-4):
        raise UnsupportedModelError(
            "scaled_dot_product_attention differs from equation 1, which training and decoding compute with their own "
            "kernels. Restore it: an edit there would be ignored."
        )


def _decode_incrementally(network: Transformer, sources: list[list[int]], targets: np.ndarray) -> Tensor:
    """targets: (sentences, length). Returns logits: (sentences, length, vocabulary)."""
    decoder = CachedDecoder(network, sources, beam=1, max_steps=targets.shape[1])
    active_mask = np.ones((len(sources), 1), bool)
    return torch.stack([decoder.decode_step(tokens[:, None], active_mask) for tokens in targets.T], dim=1)


def _get_tolerance() -> float:
    precisions = {torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision}  # type: ignore[attr-defined]
    return _MAX_REDUCED_PRECISION_ERROR if precisions & {"tf32", "bf16"} else _MAX_RELATIVE_ERROR
