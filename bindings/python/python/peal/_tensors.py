"""Finding the memory of any tensor, and making tensors of peal's memory."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from . import _core
from .errors import InvalidArgumentError, OutOfRangeError

# Anything with DLPack, the CUDA array interface or the buffer protocol.
Tensor: TypeAlias = Any
Shape: TypeAlias = int | Sequence[int]

# DLPack's `DLDeviceType`.
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13


@dataclass(frozen=True)
class Memory:
    """The bytes of a contiguous tensor."""

    address: int
    nbytes: int
    is_on_gpu: bool
    is_writable: bool
    owner: object
    """What keeps them allocated."""


def _check_contiguous(shape: Sequence[int], strides: Sequence[int] | None, element: int) -> None:
    expected = element
    for length, stride in reversed(list(zip(shape, strides or (), strict=False))):
        if length > 1 and stride != expected and 0 not in shape:
            raise InvalidArgumentError(
                f"the tensor is not contiguous: it has the shape {tuple(shape)} and the strides {tuple(strides or ())}"
            )
        expected *= length


def _from_interface(interface: dict[str, Any], is_on_gpu: bool, owner: object) -> Memory:
    (address, is_read_only), shape, dtype = interface["data"], interface["shape"], np.dtype(interface["typestr"])
    _check_contiguous(shape, interface.get("strides"), dtype.itemsize)
    return Memory(address, math.prod(shape) * dtype.itemsize, is_on_gpu, not is_read_only, owner)


def _from_dlpack(tensor: Tensor, gpu: int | None) -> Memory:
    kind, ordinal = tensor.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise InvalidArgumentError(f"the tensor is on {getattr(tensor, 'device', kind)}, which peal cannot reach")
    if kind == _CUDA and ordinal != gpu:
        where = "the CPU" if gpu is None else f"cuda:{gpu}"
        raise InvalidArgumentError(f"the tensor is on another device: cuda:{ordinal}, and the context is on {where}")
    is_on_gpu = kind in (_CUDA, _CUDA_MANAGED)
    if getattr(tensor, "is_neg", bool)():
        raise InvalidArgumentError("the tensor's memory has the negatives of its values: call resolve_neg() first")
    # PyTorch exports no tensor that has a gradient. A detached one also keeps the storage if `set_` replaces it.
    tensor = tensor.detach() if hasattr(tensor, "detach") else tensor
    # The stream -1 asks for no synchronization, which would break a capture.
    capsule = tensor.__dlpack__(stream=-1) if is_on_gpu else tensor.__dlpack__()
    address, bits, shape, strides = _core.describe_dlpack(capsule)
    _check_contiguous(shape, strides, 1)
    return Memory(address, -(-math.prod(shape) * bits // 8), is_on_gpu, True, capsule)


def memory_of(tensor: Tensor, gpu: int | None) -> Memory:
    """Fails unless the tensor is contiguous, and in host memory or on that GPU."""
    if not isinstance(tensor, np.ndarray) and hasattr(tensor, "__dlpack__"):
        memory = _from_dlpack(tensor, gpu)
    elif hasattr(tensor, "__cuda_array_interface__"):
        memory = _from_interface(tensor.__cuda_array_interface__, True, tensor)
    else:
        try:
            array = tensor if isinstance(tensor, np.ndarray) else np.asarray(memoryview(tensor))
        except TypeError:
            kinds = "DLPack, the CUDA array interface or the buffer protocol"
            raise TypeError(f"a tensor needs {kinds}, and {type(tensor).__name__} has none") from None
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be sent")
        memory = _from_interface(array.__array_interface__, False, array)
    if memory.is_on_gpu and gpu is None:
        raise InvalidArgumentError("the tensor is on another device: a GPU, and the context is on the CPU")
    return memory


class _HostArray:
    def __init__(self, memory: Memory) -> None:
        data = (memory.address, not memory.is_writable)
        self.__array_interface__ = {"version": 3, "data": data, "shape": (memory.nbytes,), "typestr": "|u1"}
        self._owner = memory.owner


class Exported:
    """Bytes that any framework can take by DLPack."""

    def __init__(self, memory: Memory, gpu: int | None) -> None:
        self._memory = memory
        self._device = (_CUDA, gpu) if memory.is_on_gpu and gpu is not None else (_CPU, 0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, *, copy: bool | None = None, dl_device: tuple[int, int] | None = None, **_: object) -> object:
        if copy or tuple(dl_device or self._device) != self._device or not self._memory.is_writable:
            raise BufferError("peal exports only writable memory, and only in place")
        return _core.to_dlpack(self._memory.address, self._memory.nbytes, self._device, self._memory.owner)


def tensor_of(memory: Memory, gpu: int | None, dtype: Any, shape: Shape, offset: int) -> Tensor:
    """A PyTorch tensor for a dtype of PyTorch's. For any other, a NumPy array, or on a GPU a CuPy one."""
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(dtype, torch.dtype)
    size = dtype.itemsize if is_torch else np.dtype(dtype).itemsize
    if not is_torch and np.dtype(dtype).hasobject:
        raise TypeError("memory cannot be seen as Python objects")
    lengths = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    nbytes = (memory.nbytes - offset) // size * size if -1 in lengths else math.prod(lengths) * size
    if not 0 <= nbytes <= memory.nbytes - offset:
        raise OutOfRangeError(f"{memory.nbytes} bytes are too short for the shape {lengths} of {dtype} at {offset}")
    part = Memory(memory.address + offset, nbytes, memory.is_on_gpu, memory.is_writable, memory.owner)
    if torch is not None and is_torch:
        return torch.from_dlpack(Exported(part, gpu)).view(dtype).view(lengths)
    if not memory.is_on_gpu:
        return np.asarray(_HostArray(part)).view(dtype).reshape(lengths)
    import cupy

    return cupy.from_dlpack(Exported(part, gpu)).view(dtype).reshape(lengths)
