"""An unpickler restricted to the tensors and storages of a `torch.save` state dict.

It imports nothing and calls nothing that a pickle names: it returns descriptions of tensors. A `pickle.Unpickler`
subclass would not bound memory, because a ten-byte pickle can make it allocate gigabytes for its memo table.
"""

import math
import pickletools
from dataclasses import dataclass
from enum import Enum, auto
from typing import IO, Any

import torch

_MAX_DIMENSIONS = 8
_MAX_INDEX = 2**63 - 1
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class _Constructor(Enum):
    ORDERED_DICT = auto()
    TENSOR = auto()
    PARAMETER = auto()


_ALLOWED_GLOBALS = {
    "collections OrderedDict": _Constructor.ORDERED_DICT,
    "torch._utils _rebuild_tensor_v2": _Constructor.TENSOR,
    "torch._utils _rebuild_parameter": _Constructor.PARAMETER,
    "torch FloatStorage": torch.float32,
    "torch HalfStorage": torch.float16,
    "torch BFloat16Storage": torch.bfloat16,
    "torch DoubleStorage": torch.float64,
}


@dataclass(frozen=True)
class StorageSpec:
    key: str
    dtype: torch.dtype
    element_count: int

    @property
    def byte_count(self) -> int:
        return self.element_count * self.dtype.itemsize


@dataclass(frozen=True)
class TensorSpec:
    """A strided view that lies within its storage."""

    storage: StorageSpec
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if not len(self.shape) == len(self.strides) <= _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {len(self.shape)} dimensions and {len(self.strides)} strides")
        numbers = (self.storage.element_count, self.offset, *self.shape, *self.strides)
        if not all(type(number) is int and 0 <= number <= _MAX_INDEX for number in numbers):
            raise ValueError("a tensor's offset, shape or strides are not non-negative 64-bit integers")
        last_index = self.offset + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        if self.byte_count and last_index >= self.storage.element_count:
            raise ValueError(f"a tensor of shape {self.shape} exceeds its {self.storage.element_count}-element storage")

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.storage.dtype.itemsize


def read_pickle(stream: IO[bytes]) -> Any:
    """Read one protocol 2 pickle. Raise ValueError if it is malformed or contains an unsupported object."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []  # one for each open MARK
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            match opcode.name:
                case "PROTO" | "STOP":
                    pass
                case "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT" | "BINUNICODE":
                    stack.append(argument)
                case name if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case "EMPTY_LIST":
                    stack.append([])
                case "EMPTY_DICT":
                    stack.append({})
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "MARK":
                    outer_stacks.append(stack)
                    stack = []
                case "TUPLE" | "APPENDS" | "SETITEMS":
                    items, stack = stack, outer_stacks.pop()
                    _collect_items(opcode.name, items, stack)
                case "TUPLE1" | "TUPLE2" | "TUPLE3" | "APPEND" | "SETITEM":
                    item_count = {"TUPLE2": 2, "TUPLE3": 3, "SETITEM": 2}.get(opcode.name, 1)
                    _collect_items(opcode.name, [stack.pop() for _ in range(item_count)][::-1], stack)
                case "GLOBAL":
                    stack.append(_resolve_global(str(argument)))
                case "BINPERSID":
                    stack.append(_parse_storage_id(stack.pop()))
                case "REDUCE":
                    arguments = stack.pop()
                    stack.append(_apply_constructor(stack.pop(), arguments))
                case "BUILD":  # sets the state dict's `_metadata` attribute, which has only module versions
                    stack.pop()
                case name:
                    raise ValueError(f"the pickle has the unsupported opcode {name}")
        return stack.pop()
    except (IndexError, KeyError):
        raise ValueError("the pickle refers to a missing stack or memo entry") from None


def _collect_items(opcode_name: str, items: list[Any], stack: list[Any]) -> None:
    """Push `items` as a tuple, or add them to the list or dict on top of `stack`."""
    if opcode_name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif opcode_name.startswith("APPEND") and isinstance(stack[-1], list):
        stack[-1].extend(items)
    # Keys must be strings, because hashing nested tuples can take exponential time or overflow the C stack.
    elif opcode_name.startswith("SETITEM") and isinstance(stack[-1], dict) and all(type(k) is str for k in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise ValueError(f"the pickle has invalid operands for {opcode_name}")


def _resolve_global(name: str) -> _Constructor | torch.dtype:
    if name not in _ALLOWED_GLOBALS:
        qualified_name = name.replace(" ", ".")[:100]
        raise ValueError(f"it contains non-tensor objects or an unsupported dtype ({qualified_name!r})")
    return _ALLOWED_GLOBALS[name]  # type: ignore[return-value]


def _parse_storage_id(persistent_id: Any) -> StorageSpec:
    match persistent_id:
        # The fourth item is the device. The legacy format has a sixth, which is None except for a storage view.
        case ("storage", torch.dtype() as dtype, str(key), _, int(count), *rest) if rest in ([], [None]):
            return StorageSpec(key, dtype, count)
    raise ValueError("the pickle has an invalid storage id")


def _apply_constructor(constructor: Any, arguments: Any) -> Any:
    match constructor, arguments:
        case _Constructor.ORDERED_DICT, ():
            return {}
        # The last two arguments are requires_grad and backward_hooks.
        case _Constructor.TENSOR, (StorageSpec() as storage, offset, tuple(shape), tuple(strides), _, _):
            return TensorSpec(storage, offset, shape, strides)
        case _Constructor.PARAMETER, (TensorSpec() as tensor, _, _):
            return tensor
    raise ValueError("the pickle has invalid operands for REDUCE")
