"""Prepared lists and transfers."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from .._prepared import PreparedList
from .._request import Request
from ..errors import Error
from ._descs import Rows
from ._errors import nixlInvalidParamError, nixlNotPostedError, nixlRepostActiveError


@dataclass(frozen=True)
class nixlXferTelemetry:
    """A transfer's size, and its times in microseconds. `xferDuration` is 0 until it is complete."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int


class nixl_prepped_dlist_handle:
    """Descriptors that transfers name by their indices."""

    def __init__(self, pages: PreparedList, is_local: bool, lengths: Rows) -> None:
        self._pages: PreparedList | None = pages
        self._is_local, self._lengths = is_local, lengths

    def _lengths_at(self, indices: Rows) -> Rows:
        if indices.size and indices.max() >= len(self._lengths):
            raise nixlInvalidParamError(f"the index {indices.max()} is past a list of {len(self._lengths)} descriptors")
        return self._lengths[indices.reshape(-1)]

    def _list(self) -> PreparedList:
        if self._pages is None:
            raise nixlInvalidParamError("the prepared list has been released")
        return self._pages

    def release(self) -> None:
        """Transfers that were made from it keep it for as long as they need it."""
        self._pages = None


class nixl_xfer_handle:
    """A transfer, which may be started again once it has ended."""

    def __init__(self, start: Callable[[bytes | None], Request | None], notification: bytes) -> None:
        self._start: Callable[[bytes | None], Request | None] | None = start
        self._request: Request | None = None
        self._notification, self._started = notification, 0

    def _post(self, notification: bytes) -> None:
        if self._start is None:
            raise nixlInvalidParamError("the transfer has been released")
        if self._request is not None and not self._request.done():
            raise nixlRepostActiveError("the transfer is still under way")
        self._notification, self._started = notification or self._notification, time.monotonic_ns() // 1000
        self._request = self._start(self._notification or None)

    def _posted(self) -> Request:
        if self._request is None:
            raise nixlNotPostedError("the transfer has not been started, or has been released")
        return self._request

    def _telemetry(self) -> nixlXferTelemetry:
        stats = self._posted().stats()
        posted, completed = (round((seconds or 0) * 1e6) for seconds in (stats.posted, stats.completed))
        return nixlXferTelemetry(self._started, posted, completed, stats.nbytes, stats.elements)

    def release(self) -> None:
        """A transfer cannot be cancelled, so releasing one that is under way fails, and leaves it as it is."""
        try:
            is_active = self._request is not None and not self._request.done()
        except Error:
            is_active = False
        if is_active:
            raise nixlRepostActiveError("the transfer is still under way: release it once it has ended")
        self._start = self._request = None
