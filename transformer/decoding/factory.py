"""Backend selection. No other module depends on which backend is in use."""

import logging
from dataclasses import dataclass

import torch

from transformer.decoding.backend import Backend
from transformer.decoding.cuda.backend import CudaBackend
from transformer.decoding.eager import EagerBackend
from transformer.decoding.equivalence import check_incremental_decoding
from transformer.decoding.onnx.backend import OnnxBackend
from transformer.errors import UnsupportedModelError, UserError
from transformer.runtime.devices import DTYPES, select_device
from transformer.storage import TranslationModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackendOptions:
    precision: str = "auto"  # "auto" means int8 in ONNX Runtime, fp16 on CUDA, and otherwise fp32
    device: str = "auto"
    enforce_eager: bool = False  # use neither ONNX Runtime nor CUDA graphs


def create_backend(model: TranslationModel, options: BackendOptions) -> Backend:
    """Each of `model.networks` is in fp32 and in evaluation mode.

    An eager fp32 backend shares the network, and so follows updates to its weights, if `options.device` is exactly the
    network's device, index included. Other backends require that the weights do not change.
    """
    precision = options.precision
    if precision not in ("auto", "int8", *DTYPES):
        raise UserError(f"Unknown precision {precision!r}. Use auto, {', '.join(DTYPES)} or int8.")
    device = select_device("cpu" if (precision, options.device) == ("int8", "auto") else options.device)
    if precision == "int8" and device.type != "cpu":
        raise UserError(f"precision=int8 runs only on the CPU, not on {device}. Add --device cpu, or use fp16.")
    if precision == "int8" and options.enforce_eager:
        raise UserError("precision=int8 requires ONNX Runtime, which enforce_eager=True excludes. Use fp32.")
    for network in model.networks:
        check_incremental_decoding(network, model.tokenizer)

    dtype = DTYPES.get(precision, torch.float16 if device.type == "cuda" else torch.float32)
    if device.type == "cuda" and not options.enforce_eager:
        return CudaBackend(model, device, dtype)
    if device.type == "cpu" and dtype == torch.float32 and not options.enforce_eager:
        try:
            return OnnxBackend(model, int8=precision != "fp32")
        except UnsupportedModelError as error:
            logger.warning(f"{error} Decoding with the eager backend in fp32, which is slower.")
    return EagerBackend(model, device, dtype)
