"""peal's device functions for Triton kernels. Each is the block-level function of `peal.h`, with its arguments.

These take every path. The modules `peal.triton.mapped` and `peal.triton.nic` have the same functions for the smaller
path sets.
"""

import triton
import triton.language as tl

from .. import _core
from .all import (
    barrier,
    flush,
    get,
    peer_pointer,
    put,
    put_signal,
    signal_add,
    signal_set,
    wait_signal,
    window_at,
    window_local,
    window_peer,
    window_rank,
    window_size,
)

__all__ = [
    "ADD",
    "ALL_CHANNELS",
    "DEFER",
    "EQ",
    "GE",
    "GT",
    "IN_PLACE",
    "LE",
    "LT",
    "NE",
    "ONLY_SETS",
    "SET",
    "barrier",
    "flush",
    "get",
    "load_handle",
    "load_window",
    "peer_pointer",
    "put",
    "put_signal",
    "signal_add",
    "signal_set",
    "wait_signal",
    "window_at",
    "window_local",
    "window_peer",
    "window_rank",
    "window_size",
]

SET, ADD = (tl.constexpr(op) for op in range(2))
EQ, NE, GT, GE, LT, LE = (tl.constexpr(compare) for compare in range(6))
DEFER, IN_PLACE, ONLY_SETS = tl.constexpr(1), tl.constexpr(4), tl.constexpr(8)
ALL_CHANNELS = tl.constexpr(_core.ALL_CHANNELS)


@triton.jit
def load_handle(words: tl.tensor) -> tl.tuple:
    """The handle of a region, an import, a connection or a group, from an int64 tensor of its `handle`."""
    return tl.load(words), tl.load(words + 1)


@triton.jit
def load_window(words: tl.tensor) -> tl.tuple:
    """The handle of a window, from an int64 tensor of its `handle`."""
    return load_handle(words) + load_handle(words + 2) + load_handle(words + 4)
