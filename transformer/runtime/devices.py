"""Device selection and device capabilities."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(name: str = "auto") -> torch.device:
    """`name` is a torch device string, or "auto" for the first available of CUDA, MPS and the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        return torch.device(next(device_type for device_type, count in counts.items() if count))
    device_type, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(device_type, 0):
        available = ["cpu", *["mps"] * counts["mps"], *(f"cuda:{i}" for i in range(counts["cuda"]))]
        raise UserError(f"There is no device {name!r} on this host. Use auto, {', '.join(available)}.")
    return torch.device(name)


def use_autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`values` is in host memory, which the result shares if `device` is the CPU."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    # A copy from pinned memory does not block the host.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def copy_into_device_tensor(values: np.ndarray, destination: Tensor) -> None:
    """Like `copy_to_device`, for a destination that must keep its address."""
    tensor = torch.from_numpy(values)
    destination.copy_(tensor.pin_memory() if destination.is_cuda else tensor, non_blocking=True)


def get_free_memory(device: torch.device) -> int:
    """In bytes, for a CUDA device. It first frees what torch has cached, including the memory of deleted graphs."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def is_ampere_or_newer(device: torch.device) -> bool:
    """Compute capability 8.0 is the minimum for bf16 arithmetic and flash attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def has_flash_attention(device: torch.device) -> bool:
    """Some CUDA builds of torch, such as those for Windows, omit the kernel."""
    return is_ampere_or_newer(device) and torch.backends.cuda.is_flash_attention_available()


def has_bf16(device: torch.device) -> bool:
    """Whether matmuls are faster in bf16 than in fp32. A CPU needs AVX-512 bf16: AMD from Zen 4, and recent Xeons."""
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()
    return is_ampere_or_newer(device)
