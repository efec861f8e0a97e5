"""A connected peer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arguments import Bytes, Handle, handle, seconds, to_bytes, unsigned
from ._import import Import, Signal, list_options
from ._lifetime import Closable
from ._region import Region
from ._request import Request
from ._streams import CURRENT_STREAM, StreamArgument

if TYPE_CHECKING:
    from ._context import Context


class Connection(Closable):
    """This rank's channels to one peer. The peer needs no connection of its own to be a target."""

    _stage = 3

    def __init__(self, context: "Context", core: _core.Connection, parent: Closable) -> None:
        super().__init__(parent)
        self.context, self._core = context, core
        name, number, path = core.describe()
        self.peer_name: str = name
        self.peer_id: int = number
        self.path: str = path
        """The path of whatever is not mapped."""

    def _end(self) -> None:
        self._core.close()

    def _start(
        self,
        objects: tuple[Sequence[Import], Sequence[Region]],
        rows: NDArray[np.uint64] | None,
        is_get: bool,
        channel: int,
        signal: Signal | Import | None = None,
        notification: Bytes | None = None,
    ) -> Request:
        """Starts a list. Each row has an import's index and offset, a region's index and offset, and a length."""
        (imports, regions), (options, signalled) = objects, list_options(channel, signal, notification)
        cores = ([it._core for it in imports], [it._core for it in regions])
        core = _core.Request.start(self._core, cores, b"" if rows is None else rows.tobytes(), is_get, options)
        return Request(core, self.context._core.timeout, [self, *imports, *regions, *signalled])

    @property
    def handle(self) -> Handle:
        """Its `peal_peer_t`, for kernels. Keep the connection for as long as they use that."""
        return handle(self._core.handle())

    def import_key(self, key: Bytes) -> Import:
        """Imports one of the peer's regions."""
        return Import(self, self._core.import_key(to_bytes(key, "key")), self)

    def flush(
        self, *, channel: int | None = None, timeout: float | None = None, stream: StreamArgument = CURRENT_STREAM
    ) -> None:
        """Holds the stream or the caller until what it has posted, on one channel or on all, is at the peer."""
        number = _core.ALL_CHANNELS if channel is None else unsigned(channel, "channel", 16)
        on = self.context._stream(stream, self)
        self._core.flush(number, seconds(timeout, self.context._core.timeout), on and on.pointer)

    def notify(self, data: Bytes) -> None:
        """Sends up to 64 KiB to the peer's mailbox. It raises `BusyError`, and sends nothing, while that is full."""
        self._core.notify(to_bytes(data, "a notification"))

    def __repr__(self) -> str:
        return f"<peal.Connection to {self.peer_name!r} by {self.path}>"
