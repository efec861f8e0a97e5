"""GPU-initiated communication.

A `Context` is one rank. It registers tensors as a `Region`, makes a `Connection` to a peer from its address, and an
`Import` of the peer's region from its key. A `Group` does that for all the ranks of a job, and makes a `Window`.
"""

from pathlib import Path

from . import _core
from ._connection import Connection
from ._context import Context, Notification, Peer
from ._group import Group, Window
from ._import import Import, Signal
from ._prepared import PreparedList
from ._region import Region
from ._request import Request, RequestStats, wait_any
from ._streams import CURRENT_STREAM
from .errors import (
    AbortedError,
    BadAddressError,
    BadChannelError,
    BadKeyError,
    BadSettingError,
    BusyError,
    ChannelFailedError,
    DriverError,
    Error,
    InternalError,
    InvalidArgumentError,
    LimitReachedError,
    MisalignedError,
    NotMappedError,
    OutOfMemoryError,
    OutOfRangeError,
    OutsidePathSetError,
    PeerLostError,
    RemoteAccessError,
    RevokedError,
    StaleHandleError,
    SystemCallError,
    TimedOutError,
    UnreachableError,
    UnsupportedError,
    VersionMismatchError,
    check,
)

__version__ = _core.VERSION
__all__ = [
    "CURRENT_STREAM",
    "AbortedError",
    "BadAddressError",
    "BadChannelError",
    "BadKeyError",
    "BadSettingError",
    "BusyError",
    "ChannelFailedError",
    "Connection",
    "Context",
    "DriverError",
    "Error",
    "Group",
    "Import",
    "InternalError",
    "InvalidArgumentError",
    "LimitReachedError",
    "MisalignedError",
    "NotMappedError",
    "Notification",
    "OutOfMemoryError",
    "OutOfRangeError",
    "OutsidePathSetError",
    "Peer",
    "PeerLostError",
    "PreparedList",
    "Region",
    "RemoteAccessError",
    "Request",
    "RequestStats",
    "RevokedError",
    "Signal",
    "StaleHandleError",
    "SystemCallError",
    "TimedOutError",
    "UnreachableError",
    "UnsupportedError",
    "VersionMismatchError",
    "Window",
    "check",
    "include_dir",
    "library_dir",
    "wait_any",
]


def include_dir() -> str:
    """The folder of `peal.h`."""
    return str(Path(__file__).parent / "include")


def library_dir() -> str:
    """The folder of `libpeal.so`."""
    return str(Path(__file__).parent / "lib")
