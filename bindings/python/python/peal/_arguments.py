"""Checks of numbers, arrays and bytes, with messages that name the argument."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidArgumentError, OutOfRangeError

Bytes: TypeAlias = bytes | bytearray | memoryview | str
# A number, a sequence, or an array of any framework.
Integers: TypeAlias = int | Sequence[int] | Any
Handle: TypeAlias = NDArray[np.int64]


def unsigned(value: Any, name: str, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not 0 <= number < 1 << bits:
        raise OutOfRangeError(f"{name} must be from 0 to 2^{bits} - 1, and is {number}")
    return number


def word(value: Any, name: str) -> int:
    """A value for a signal or an atomic. Adding a negative one subtracts."""
    is_negative = isinstance(value, int | np.integer) and -(1 << 63) <= value < 0
    return int(value) + (1 << 64) if is_negative else unsigned(value, name)


def integers(values: Integers, name: str, bits: int = 64) -> NDArray[np.uint64]:
    """A number or a flat array in host memory, none of whose values is negative."""
    if hasattr(values, "__cuda_array_interface__"):
        raise TypeError(f"{name} must be in host memory, not on a GPU")
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must have an integer type, not {array.dtype}")
    if array.ndim > 1:
        raise InvalidArgumentError(f"{name} must have one dimension, and has the shape {array.shape}")
    if array.size:
        for extreme in (array.min(), array.max()):
            unsigned(extreme, f"each of {name}", bits)
    return array.astype(np.uint64, copy=False)


def table(**columns: Integers) -> NDArray[np.uint64]:
    """Arrays of one length side by side. A number stands for a whole column."""
    arrays = {name: integers(values, name) for name, values in columns.items()}
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) > 1:
        raise InvalidArgumentError(f"the arrays must have one length, and have {lengths}")
    rows = np.empty((max(lengths.values(), default=1), len(arrays)), np.uint64)
    for column, array in enumerate(arrays.values()):
        rows[:, column] = array
    return rows


def to_bytes(value: Bytes, name: str) -> bytes:
    if isinstance(value, str):
        return value.encode()
    try:
        return bytes(memoryview(value))
    except TypeError:
        raise TypeError(f"{name} must be bytes or a string, not {type(value).__name__}") from None


def seconds(timeout: float | None, default: float) -> float:
    if timeout is None:
        return default
    if not timeout >= 0:
        raise InvalidArgumentError(f"timeout is a number of seconds from 0 to math.inf, and cannot be {timeout}")
    return float(timeout)


def handle(words: bytes) -> Handle:
    return np.frombuffer(words, np.int64).copy()
