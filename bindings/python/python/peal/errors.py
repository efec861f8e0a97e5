"""An exception class for each status. Its message has the diagnosis."""

from typing import ClassVar


class Error(Exception):
    """Any failure of peal's."""

    status: ClassVar[int]
    """The number of its `peal_status_t`."""


class InvalidArgumentError(Error, ValueError):
    """A value that the call does not take."""

    status = 1


class StaleHandleError(Error):
    """The object is closed, or its owner has revoked it."""

    status = 2


class OutOfRangeError(Error, IndexError, ValueError):
    """The offset and length leave the region."""

    status = 3


class MisalignedError(Error, ValueError):
    """A signal or an atomic is not on an 8-byte boundary."""

    status = 4


class BadChannelError(Error, ValueError):
    """The context has no channel of that number."""

    status = 5


class TimedOutError(Error, TimeoutError):
    """The deadline passed."""

    status = 6


class ChannelFailedError(Error):
    """The channel has failed, and stays so until the peer is disconnected."""

    status = 7


class PeerLostError(Error, ConnectionError):
    """The peer ended, or the link to it broke."""

    status = 8


class RemoteAccessError(Error):
    """The target refused a request: its region is gone, or does not hold that range."""

    status = 9


class AbortedError(Error):
    """The host aborted the wait."""

    status = 10


class VersionMismatchError(Error):
    """The two sides come from releases of peal that do not work together."""

    status = 11


class NotMappedError(Error):
    """The peer's memory is not mapped here, so there is no pointer to it."""

    status = 12


class BusyError(Error):
    """Still in use; try again later."""

    status = 13


class LimitReachedError(Error):
    """One of the context's capacities is used up."""

    status = 14


class OutOfMemoryError(Error, MemoryError):
    """Host or GPU memory ran out."""

    status = 15


class UnsupportedError(Error):
    """This machine, or this kind of memory, cannot do that."""

    status = 16


class UnreachableError(Error, ConnectionError):
    """No path reaches the peer."""

    status = 17


class BadKeyError(Error, ValueError):
    """The key is truncated, corrupt, or from another peer."""

    status = 18


class BadAddressError(Error, ValueError):
    """The address is truncated or corrupt, or its token was refused."""

    status = 19


class RevokedError(Error):
    """The key's owner has revoked it."""

    status = 20


class BadSettingError(Error, ValueError):
    """A setting has a value that it does not accept."""

    status = 21


class DriverError(Error):
    """The CUDA driver, or another library loaded at run time, reported an error."""

    status = 22


class SystemCallError(Error):
    """The operating system reported an error."""

    status = 23


class InternalError(Error):
    """A bug in peal."""

    status = 24


class OutsidePathSetError(Error):
    """The import's path is not among those that the kernel was compiled for."""

    status = 25


_BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}


def _from_status(status: int, message: str) -> Error:
    return _BY_STATUS.get(status, InternalError)(message)


def check(status: int) -> None:
    """Raises the exception of a status that a kernel got, unless that is 0."""
    if status := int(status):
        raise _from_status(status, f"a kernel's call gave the status {status}")
