"""Closing objects: a child before its parent, and all that are left before the interpreter ends."""

import atexit
import itertools
import logging
import os
import threading
import weakref
from types import TracebackType
from typing import NoReturn, TypeVar

from .errors import Error

_Self = TypeVar("_Self", bound="Closable")

_numbers = itertools.count()
_lock = threading.RLock()
_open: "weakref.WeakValueDictionary[int, Closable]" = weakref.WeakValueDictionary()
# A graph may be replayed at any time, so what it names lasts until it is closed by name.
_captured: "dict[int, Closable]" = {}


class Closable:
    """An object that `with` closes. One that is merely dropped ends too, and logs a failure instead of raising it."""

    # Children close from the lowest stage up, so that a rank lets go of peers' memory before it waits for its own.
    _stage = 0

    def __init__(self, *parents: "Closable") -> None:
        self._number, self._parents = next(_numbers), parents
        self._children: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()
        with _lock:
            _open[self._number] = self
            for parent in parents:
                parent._children[self._number] = self

    def _end(self) -> None:
        raise NotImplementedError

    def _live_children(self) -> "list[Closable]":
        with _lock:
            return list(self._children.values())

    def _keep_for_graph(self) -> None:
        _captured[self._number] = self

    def close(self) -> None:
        """Delivers what was posted through it, and ends it and all that was made from it. Raises the first failure."""
        with _lock:
            if _open.pop(self._number, None) is None:
                return
            _captured.pop(self._number, None)
            for parent in self._parents:
                parent._children.pop(self._number, None)
        children = sorted(self._live_children(), key=lambda child: (child._stage, -child._number))
        failures = []
        for end in [*(child.close for child in children), self._end]:
            try:
                end()
            except Error as failure:
                failures.append(failure)
        if failures:
            raise failures[0]

    def _close_logging_failure(self) -> None:
        try:
            self.close()
        except Error as failure:
            logging.getLogger("peal").error("%s", failure)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        # A failure here is likely to follow from the one that is on its way, and must not hide it.
        if kind is None:
            self.close()
        else:
            self._close_logging_failure()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} belongs to its process: send a context's address or a region's key")


@atexit.register
def _close_all() -> None:
    with _lock:
        left = list(_open.values())
    for closable in sorted(left, key=lambda closable: (closable._stage, -closable._number)):
        closable._close_logging_failure()


def _forget_parents_objects() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()


os.register_at_fork(after_in_child=_forget_parents_objects)
