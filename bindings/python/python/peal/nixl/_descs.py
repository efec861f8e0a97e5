"""Descriptor lists: ranges of addresses, and the registered regions that hold them."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._arguments import integers
from .._tensors import memory_of
from ._errors import nixlInvalidParamError, nixlNotFoundError, nixlNotSupportedError

Rows = NDArray[np.uint64]
_MEMORY_TYPES = {"DRAM": "DRAM", "cpu": "DRAM", "VRAM": "VRAM", "cuda": "VRAM"}


def memory_type(name: str | None) -> str:
    if name is None:
        raise nixlInvalidParamError("mem_type is needed for descriptors that are not tensors")
    if name not in _MEMORY_TYPES:
        raise nixlNotSupportedError(f'mem_type {name!r} is not supported: peal moves "DRAM" and "VRAM"')
    return _MEMORY_TYPES[name]


def to_rows(descs: Any, columns: int) -> Rows:
    array = descs if isinstance(descs, np.ndarray) else np.array([desc[:columns] for desc in descs])
    if array.size and (array.ndim != 2 or array.shape[1] != columns):
        raise nixlInvalidParamError(f"descriptors have {columns} columns, and these have the shape {array.shape}")
    return integers(array.reshape(-1), "descriptors").reshape(-1, columns).copy()


def expand_strided(rows: Rows) -> Rows:
    """Rows of address, bytes and device, from rows that add a stride and a count."""
    counts = rows[:, 4].astype(np.int64)
    if (counts <= 0).any() or counts.sum(dtype=np.float64) >= 1 << 32:
        raise nixlInvalidParamError("a strided descriptor's count must be at least 1, and their sum below 2^32")
    expanded = np.repeat(rows[:, :4], counts, axis=0)
    position = np.arange(len(expanded)) - np.repeat(np.cumsum(counts) - counts, counts)
    expanded[:, 0] += position.astype(np.uint64) * expanded[:, 3]
    return expanded[:, :3]


_List = TypeVar("_List", bound="nixlXferDList")


class nixlXferDList:
    """Ranges of one type of memory: each an address, a length and a device."""

    def __init__(self, mem_type: str, rows: Rows, owners: Sequence[object] = ()) -> None:
        self._type, self._rows, self._owners = mem_type, rows, owners

    @classmethod
    def _of(cls: type[_List], descs: Any, mem_type: str | None) -> _List:
        if isinstance(descs, nixlXferDList):
            return descs if isinstance(descs, cls) else cls(descs._type, descs._rows)
        tensors = descs if isinstance(descs, list | tuple) else [descs]
        if isinstance(descs, np.ndarray) or len(tensors) == 0 or not hasattr(tensors[0], "__dlpack_device__"):
            return cls(memory_type(mem_type), to_rows(descs, 3))
        devices = [int(tensor.__dlpack_device__()[1]) for tensor in tensors]
        memories = [memory_of(tensor, device) for tensor, device in zip(tensors, devices, strict=True)]
        if len({memory.is_on_gpu for memory in memories}) > 1:
            raise nixlInvalidParamError("the tensors of one list must all be in host memory, or all on a GPU")
        rows = [(it.address, it.nbytes, device) for it, device in zip(memories, devices, strict=True)]
        return cls("VRAM" if memories[0].is_on_gpu else "DRAM", np.array(rows, np.uint64), memories)

    def descCount(self) -> int:
        return len(self._rows)

    def isEmpty(self) -> bool:
        return len(self._rows) == 0

    def __getitem__(self, index: int) -> tuple[int, ...]:
        return tuple(self._rows[index].tolist())

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return map(tuple, self._rows.tolist())

    def __reduce__(self) -> tuple[type, tuple[str, Rows]]:
        return type(self), (self._type, self._rows)


class nixlRegDList(nixlXferDList):
    """Ranges to register. If they came from tensors, their regions keep those alive."""

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self._rows)


def locate(ranges: Sequence[tuple[int, int]], rows: Rows, whose: str) -> tuple[list[int], Rows]:
    """The positions of the ranges that are used, and each descriptor as an index into those, an offset and a length."""
    starts, lengths = np.array(ranges, np.uint64).reshape(-1, 2).T
    addresses, sizes, order = rows[:, 0], rows[:, 1], np.argsort(starts)
    # Ranges may overlap, so take the one that reaches furthest among those that start early enough.
    ends = (starts + lengths)[order]
    furthest = np.maximum.accumulate(np.where(ends == np.maximum.accumulate(ends), np.arange(len(ends)), 0))
    before = np.searchsorted(starts[order], addresses, side="right")
    is_outside = before == 0
    if len(ranges):
        holder = order[furthest[before - 1]]
        offsets = addresses - starts[holder]
        is_outside |= (offsets > lengths[holder]) | (sizes > lengths[holder] - offsets)
    if is_outside.any():
        address, size, _ = rows[is_outside.argmax()].tolist()
        raise nixlNotFoundError(f"{whose} has registered no memory that holds {size} bytes at {address:#x}")
    used, indices = np.unique(holder, return_inverse=True)
    return used.tolist(), np.column_stack([indices.astype(np.uint64), offsets, sizes])
