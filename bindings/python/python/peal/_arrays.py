"""PyTorch's tensors and NumPy's arrays, for calls that give results of the kind that they are given."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._tensors import Tensor
from .errors import InvalidArgumentError

# The types that convert without a change that matters.
_CONVERTIBLE = {"int64": ("int32",), "float32": ("bfloat16", "float16", "float64")}


def _is_torch(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def dtype_like(tensor: Tensor, name: str) -> Any:
    """NumPy knows BF16 and FP8 by name once ml_dtypes is imported, as it is wherever there are such arrays."""
    return getattr(sys.modules["torch"], name) if _is_torch(tensor) else np.dtype(name)


def empty_like(tensor: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    kind = dtype_like(tensor, dtype)
    return tensor.new_empty(shape, dtype=kind) if _is_torch(tensor) else np.empty(shape, kind)


def address(tensor: Tensor) -> int:
    return int(tensor.data_ptr() if _is_torch(tensor) else tensor.ctypes.data)


def checked(
    tensor: Tensor, name: str, dtype: str, shape: Sequence[int | None], gpu: int | None, *, is_output: bool = False
) -> Tensor:
    """The tensor, or for an input that is strided or of a nearby type, a copy. `None` in `shape` is any length."""
    is_torch = _is_torch(tensor)
    if not is_torch and not isinstance(tensor, np.ndarray):
        raise TypeError(f"{name} must be a PyTorch tensor or a NumPy array, not {type(tensor).__name__}")
    theirs, ours = str(tensor.device) if is_torch else "cpu", "cpu" if gpu is None else f"cuda:{gpu}"
    if theirs != ours:
        raise InvalidArgumentError(f"{name} is on another device: {theirs}, and the buffer is on {ours}")
    found = str(tensor.dtype).removeprefix("torch.")
    if found != dtype and (is_output or found not in _CONVERTIBLE.get(dtype, ())):
        raise TypeError(f"{name} must be {dtype}, not {found}")
    if tensor.ndim != len(shape) or any(want not in (None, has) for want, has in zip(shape, tensor.shape, strict=True)):
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise InvalidArgumentError(f"{name} must have the shape [{wanted}], and has {list(tensor.shape)}")
    if is_output:
        if not (tensor.is_contiguous() if is_torch else tensor.flags.c_contiguous and tensor.flags.writeable):
            raise InvalidArgumentError(f"{name} is not contiguous, or is read-only")
        return tensor
    if is_torch:
        dense = tensor.to(dtype_like(tensor, dtype)).resolve_neg().contiguous()
        return dense.clone() if dtype == "bfloat16" and address(dense) % 16 else dense
    dense = np.require(tensor, dtype, ["C", "A"])
    return dense.copy() if dtype == "bfloat16" and address(dense) % 16 else dense
