"""Transfers that the host has started."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from . import _core
from ._arguments import seconds
from ._lifetime import Closable
from .errors import InvalidArgumentError, LimitReachedError


class RequestStats(NamedTuple):
    """A transfer's size, and the seconds from its call until each stage, if it has come that far."""

    nbytes: int
    elements: int
    posted: float | None
    completed: float | None


class Request:
    """A transfer that completes on its own. Dropping it cancels nothing.

    A put is complete when its source may be reused, and a get when its bytes are there.
    """

    def __init__(self, core: _core.Request, timeout: float, uses: Iterable[Closable]) -> None:
        self._core: _core.Request | None = core
        self._timeout = timeout
        # Ending one of these would wait for the transfer.
        self._uses = tuple(uses)
        self._stats = RequestStats(0, 0, None, None)

    def done(self) -> bool:
        """Whether it is complete. It never waits, and raises the transfer's failure."""
        if (core := self._core) is None:
            return True
        if not core.is_done():
            return False
        # Giving the library's request back lets a program keep any number of complete ones.
        self._stats, self._core, self._uses = RequestStats(*core.stats()), None, ()
        return True

    def wait(self, timeout: float | None = None) -> None:
        """Waits until it is complete. Timing out harms nothing."""
        wait_any([self], timeout).done()

    def stats(self) -> RequestStats:
        """Its size, and its times so far."""
        core = self._core
        return self._stats if core is None else RequestStats(*core.stats())


def wait_any(requests: Iterable[Request], timeout: float | None = None) -> Request:
    """Waits until one of the requests has ended, and returns it. Its `done` raises if it has failed."""
    listed, cores = list(requests), []
    if not listed:
        raise InvalidArgumentError("there is no request to wait for")
    limit = seconds(timeout, listed[0]._timeout)
    for request in listed:
        if (core := request._core) is None:
            return request
        cores.append(core)
    return listed[_core.wait_any(cores, limit)]


def with_room(start: Callable[[], Request], timeout: float) -> Request:
    """Starts a transfer, and waits for room as a post does. Each refusal takes a moment, and sends nothing."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return start()
        except LimitReachedError:
            if time.monotonic() > deadline:
                raise
