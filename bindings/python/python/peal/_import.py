"""A peer's memory, and the operations on it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from . import _core
from ._arguments import Bytes, Handle, Integers, handle, table, to_bytes, unsigned, word
from ._lifetime import Closable
from ._region import Addressable, Region
from ._request import Request, with_room
from ._streams import CURRENT_STREAM, StreamArgument
from ._tensors import Memory, Tensor, memory_of
from .errors import InvalidArgumentError, NotMappedError, OutOfRangeError

if TYPE_CHECKING:
    from ._connection import Connection


class Signal(NamedTuple):
    """An update of a word of a peer's. Where one is expected, a bare `Import` means adding 1 to its first word."""

    target: "Import"
    offset: int = 0
    value: int = 1
    op: Literal["add", "set"] = "add"


def list_options(
    channel: int, signal: "Signal | Import | None", notification: Bytes | None
) -> "tuple[_core._Options, list[Import]]":
    """The library's form of these, and the import that the signal is in."""
    data = None if notification is None else to_bytes(notification, "a notification")
    channel = unsigned(channel, "channel", 16)
    if signal is None:
        return (channel, None, data), []
    signal = Signal(signal) if isinstance(signal, Import) else signal
    if not isinstance(signal, Signal) or not isinstance(signal.target, Import):
        raise TypeError(f"signal must be an Import of the peer's, or a Signal in one, not {signal!r}")
    if signal.op not in ("add", "set"):
        raise InvalidArgumentError(f'op must be "add" or "set", and is {signal.op!r}')
    offset, value = unsigned(signal.offset, "the signal's offset"), word(signal.value, "the signal's value")
    return (channel, (signal.target._core, offset, signal.op == "add", value), data), [signal.target]


class _Local(NamedTuple):
    """This rank's end of a transfer."""

    region: Region
    offset: int
    nbytes: int


class Import(Addressable):
    """A region of a peer's. Offsets and lengths are in bytes.

    This rank's end of an operation is a `Region`, or a contiguous tensor. A tensor that lies in no region is registered
    for the call, which then waits until the operation is complete.
    """

    _stage = 1

    def __init__(self, connection: "Connection", core: _core.Import, parent: Closable) -> None:
        super().__init__(parent)
        self.context, self.connection, self._core = connection.context, connection, core
        self._address, nbytes, path, why = core.describe()
        self.nbytes: int = nbytes
        self.path: str = path
        """The path that its puts and gets take."""
        self.why_not_mapped: str | None = why

    def _end(self) -> None:
        self._core.close()

    def _memory(self) -> Memory:
        if not self._address:
            raise NotMappedError(f"the import goes by {self.path}, and has no tensor: {self.why_not_mapped}")
        return Memory(self._address, self.nbytes, self.context.device is not None, True, self._core.hold())

    @property
    def handle(self) -> Handle:
        """Its `peal_remote_t`, for kernels. Keep the import for as long as they use that."""
        return handle(self._core.handle())

    @contextlib.contextmanager
    def _local(self, end: Region | Tensor, is_get: bool) -> Iterator[_Local]:
        if isinstance(end, Import):
            raise TypeError("this rank's end must be a Region or a tensor, not an Import")
        with contextlib.ExitStack() as call:
            if isinstance(end, Region):
                local = _Local(end, 0, end.nbytes)
            else:
                memory = memory_of(end, self.context.device)
                region = self.context._region_of(memory)
                if region is None:
                    region = call.enter_context(self.context.register(end) if memory.nbytes else self.context.alloc(1))
                local = _Local(region, memory.address - region._address if memory.nbytes else 0, memory.nbytes)
                if is_get and not memory.is_writable:
                    raise InvalidArgumentError("the tensor is read-only, so it can only be the source of a put")
            if is_get:
                local.region._check_writable()
            yield local

    def _move(
        self,
        is_get: bool,
        end: Region | Tensor,
        offsets: tuple[int, int],
        nbytes: int | None,
        signal: "Signal | Import | None",
        channel: int,
        stream: StreamArgument,
    ) -> Request | None:
        there, here = (unsigned(offset, "an offset") for offset in offsets)
        (channel, update, _), signalled = list_options(channel, signal, None)
        with self._local(end, is_get) as local:
            nbytes = max(local.nbytes - here, 0) if nbytes is None else unsigned(nbytes, "nbytes")
            for whose, length, offset in [
                ("the tensor", local.nbytes, here),
                ("the peer's region", self.nbytes, there),
            ]:
                if offset + nbytes > length:
                    raise OutOfRangeError(f"{whose} is too short: it has {length} bytes, not {nbytes} at {offset}")
            here += local.offset
            on = self.context._stream(stream, self, local.region, *signalled)
            if on is None:
                rows, objects = np.array([0, there, 0, here, nbytes], np.uint64), ([self], [local.region])
                timeout = self.context._core.timeout
                return with_room(lambda: self.connection._start(objects, rows, is_get, channel, signal), timeout)
            if is_get:
                self._core.stream_get((there, local.region._core, here, nbytes), channel, on.pointer)
            else:
                self._core.stream_put((there, local.region._core, here, nbytes), update, channel, on.pointer)
            return None

    def put(
        self,
        src: Region | Tensor,
        offset: int = 0,
        *,
        src_offset: int = 0,
        nbytes: int | None = None,
        signal: "Signal | Import | None" = None,
        channel: int = 0,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> Request | None:
        """Writes `src` at `offset`, and then updates the signal. By default it writes all of `src`.

        A stream goes on once `src` is free. With no stream, it gives a request that tells when that is.
        """
        return self._move(False, src, (offset, src_offset), nbytes, signal, channel, stream)

    def get(
        self,
        dst: Region | Tensor,
        offset: int = 0,
        *,
        dst_offset: int = 0,
        nbytes: int | None = None,
        channel: int = 0,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> Request | None:
        """Reads from `offset` into `dst`. By default it fills `dst`.

        A stream goes on once the bytes are there. With no stream, it gives a request that tells when that is.
        """
        return self._move(True, dst, (offset, dst_offset), nbytes, None, channel, stream)

    def signal(
        self,
        value: int = 1,
        *,
        offset: int = 0,
        op: Literal["add", "set"] = "add",
        channel: int = 0,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> None:
        """Updates a signal, after all that the stream or the host has posted on the channel."""
        signal = Signal(self, offset, value, op)
        (channel, update, _), _ = list_options(channel, signal, None)
        if (on := self.context._stream(stream, self)) is not None and update is not None:
            self._core.stream_signal(update, channel, on.pointer)
        else:
            with_room(
                lambda: self.connection._start(([], []), None, False, channel, signal), self.context._core.timeout
            )

    def _list(
        self,
        is_get: bool,
        end: Region | Tensor,
        ranges: tuple[Integers, Integers, Integers],
        options: "tuple[int, Signal | Import | None, Bytes | None]",
        stream: StreamArgument,
    ) -> Request:
        here = {"dst_offsets" if is_get else "src_offsets": ranges[1]}
        rows = table(imports=0, offsets=ranges[0], regions=0, **here, nbytes=ranges[2])
        with self._local(end, is_get) as local:
            is_past = (rows[:, 3] > local.nbytes) | (rows[:, 4] > np.uint64(local.nbytes) - rows[:, 3])
            if is_past.any():
                nth = int(is_past.argmax())
                wanted = f"element {nth} has {rows[nth, 4]} at {rows[nth, 3]}"
                raise OutOfRangeError(f"the tensor is too short: it has {local.nbytes} bytes, and {wanted}")
            rows[:, 3] += np.uint64(local.offset)
            self.context._wait_for_stream(stream, "a list in host memory")
            return self.connection._start(([self], [local.region]), rows, is_get, *options)

    def put_list(
        self,
        src: Region | Tensor,
        offsets: Integers,
        src_offsets: Integers,
        nbytes: Integers,
        *,
        signal: "Signal | Import | None" = None,
        notification: Bytes | None = None,
        channel: int = 0,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> Request:
        """Starts a put for each row of the three arrays, then the signal, then the notification.

        A number stands for a whole array. It never waits for the peer. It first waits for `stream`, if any.
        """
        return self._list(False, src, (offsets, src_offsets, nbytes), (channel, signal, notification), stream)

    def get_list(
        self,
        dst: Region | Tensor,
        offsets: Integers,
        dst_offsets: Integers,
        nbytes: Integers,
        *,
        signal: "Signal | Import | None" = None,
        notification: Bytes | None = None,
        channel: int = 0,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> Request:
        """Starts gets, as `put_list` starts puts."""
        return self._list(True, dst, (offsets, dst_offsets, nbytes), (channel, signal, notification), stream)

    def fetch_add(self, value: int, *, offset: int = 0, channel: int = 0) -> int:
        """Adds to a word from the calling thread, and waits for what it held."""
        return self._core.fetch_add(unsigned(offset, "offset"), word(value, "value"), unsigned(channel, "channel", 16))

    def compare_swap(self, expected: int, value: int, *, offset: int = 0, channel: int = 0) -> int:
        """Stores `value` in a word if it holds `expected`, from the calling thread, and waits for what it held."""
        offset, channel = unsigned(offset, "offset"), unsigned(channel, "channel", 16)
        return self._core.compare_swap(offset, word(expected, "expected"), word(value, "value"), channel)

    def __repr__(self) -> str:
        return f"<peal.Import of {self.nbytes} bytes from {self.connection.peer_name!r} by {self.path}>"
