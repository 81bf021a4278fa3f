"""torch.compile for the layers, checked against the uncompiled layers before it is trusted."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from transformer.model import Layout, Transformer
from transformer.runtime.cuda_graphs import describe_error
from transformer.training.step.collate import PackedBatch
from transformer.training.step.tiled_attention import MIN_HEAD_SIZE, create_tiled_layouts

logger = logging.getLogger(__name__)

# Compiled dropout draws other masks. So the bound on a gradient's error is a multiple of the difference between two
# uncompiled passes with different masks, plus a fraction of the gradient's norm for rounding in half precision.
_MAX_NOISE_RATIO, _MAX_ROUNDING_ERROR = 1.5, 0.15

type GradientFunction = Callable[[], Sequence[Tensor]]


def compile_layers(network: Transformer) -> None:
    """Compiles each layer separately, so that all layers of one class share their kernels."""
    for layer in [*network.encoder.layers, *network.decoder.layers]:
        layer.compile(fullgraph=True)


class LayerCompiler:
    """After any failure it logs one warning, and the layers run uncompiled."""

    def __init__(self, network: Transformer, is_enabled: bool) -> None:
        self.is_enabled, self.is_verified = is_enabled, False
        self.uses_tiled_attention = network.d_model // network.arguments["num_heads"] >= MIN_HEAD_SIZE
        self.parameter_names = [name for name, _ in network.named_parameters()]
        if is_enabled:
            compile_layers(network)

    @contextmanager
    def select_kernels(self, batch: PackedBatch) -> Iterator[Sequence[Layout] | None]:
        """Yields the attention layouts that replace those of `batch`, if any."""
        with torch.compiler.set_stance("default" if self.is_enabled else "force_eager"):
            yield create_tiled_layouts(batch) if self.is_enabled and self.uses_tiled_attention else None

    def check_gradients(self, compute_gradients: GradientFunction) -> None:
        """Compiles, and sets `is_verified`. `compute_gradients` runs the layers under `select_kernels`."""
        self.is_enabled = False
        expected = compute_gradients()
        if not torch.stack([gradient.isfinite().all() for gradient in expected]).all():
            self.is_enabled = True
            return  # as after an overflow in fp16, there is nothing to compare with. The next call tries again.
        noise = [(a - b).norm() for a, b in zip(compute_gradients(), expected, strict=True)]
        self.is_enabled = True
        try:
            logger.info("Compiling the layers. train.compile=false skips this.")
            for name, actual, reference, difference in zip(
                self.parameter_names, compute_gradients(), expected, noise, strict=True
            ):
                bound = _MAX_NOISE_RATIO * difference + _MAX_ROUNDING_ERROR * reference.norm()
                # A vector's gradient can be pure rounding error, as for the bias of the keys.
                if not (actual - reference).norm() <= (bound if reference.dim() > 1 else torch.inf):
                    raise RuntimeError(f"the compiled gradient of {name} differs from the uncompiled one")
            self.is_verified = True
        except Exception as error:
            logger.warning(f"Training continues without compilation, which is slower. {describe_error(error)}")
            self.is_enabled = False
