"""The stream that an operation goes on."""

import enum
import sys
from typing import Any, Final, NamedTuple, TypeAlias

from ._arguments import unsigned
from .errors import InvalidArgumentError


class _Default(enum.Enum):
    CURRENT_STREAM = enum.auto()


CURRENT_STREAM: Final = _Default.CURRENT_STREAM
"""PyTorch's current stream, or else CuPy's, or else the default stream. A context with no GPU has none."""

# `CURRENT_STREAM`, `None` for the calling thread, a framework's stream, or a `cudaStream_t` as an integer.
StreamArgument: TypeAlias = Any


class Stream(NamedTuple):
    pointer: int
    is_capturing: bool


def _current(gpu: int) -> Stream:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    found = Stream(0, False)
    if torch is not None and torch.cuda.is_initialized():
        found = Stream(torch.cuda.current_stream(gpu).cuda_stream, torch.cuda.is_current_stream_capturing())
    if cupy is not None and found.pointer == 0:
        stream = cupy.cuda.get_current_stream(gpu)
        found = Stream(stream.ptr, stream.ptr != 0 and stream.is_capturing())
    return found


def resolve(stream: StreamArgument, gpu: int | None) -> Stream | None:
    """`None` if the calling thread is to make the operation."""
    if stream is None or (stream is CURRENT_STREAM and gpu is None):
        return None
    if gpu is None:
        raise InvalidArgumentError("a context with no GPU takes no stream")
    current = _current(gpu)
    if stream is CURRENT_STREAM:
        return current
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    pointer = unsigned(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)), "stream")
    return Stream(pointer, current.is_capturing)
