"""This rank's memory."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from . import _core
from ._arguments import Handle, handle, seconds, unsigned, word
from ._lifetime import Closable
from ._streams import CURRENT_STREAM, StreamArgument
from ._tensors import Exported, Memory, Shape, Tensor, tensor_of
from .errors import InvalidArgumentError, OutOfRangeError

if TYPE_CHECKING:
    from ._context import Context

# In the order of `peal_cmp_t`.
_COMPARISONS = ("==", "!=", ">", ">=", "<", "<=")


class Addressable(Closable):
    """Memory that a tensor can show."""

    context: "Context"

    def _memory(self) -> Memory:
        raise NotImplementedError

    def tensor(self, dtype: Any = np.uint8, shape: Shape = -1, *, offset: int = 0) -> Tensor:
        """Its bytes from `offset` on, in place. The tensor keeps them there, even after `close`.

        A dtype of PyTorch's gives a PyTorch tensor. Any other gives a NumPy array, or on a GPU a CuPy one.
        """
        return tensor_of(self._memory(), self.context.device, dtype, shape, unsigned(offset, "offset"))

    def __dlpack_device__(self) -> tuple[int, int]:
        return Exported(self._memory(), self.context.device).__dlpack_device__()

    def __dlpack__(self, **options: Any) -> object:
        return Exported(self._memory(), self.context.device).__dlpack__(**options)


class Region(Addressable):
    """Memory that this rank's operations read and write, and that peers can import. A signal is 8 of its bytes."""

    _stage = 4

    def __init__(self, context: "Context", core: _core.Region, is_writable: bool, parent: Closable) -> None:
        super().__init__(parent)
        self.context, self._core, self._is_writable = context, core, is_writable
        self._address, nbytes, kind, self._is_host = core.describe()
        self.nbytes: int = nbytes
        self.kind: str = kind
        """What kind of memory it is, in words."""

    def _end(self) -> None:
        self._core.close()

    def _memory(self) -> Memory:
        return Memory(self._address, self.nbytes, not self._is_host, self._is_writable, self._core.hold())

    def _check_writable(self) -> None:
        if not self._is_writable:
            raise InvalidArgumentError("the tensor is read-only, so it can only be the source of a put")

    @property
    def key(self) -> bytes:
        """What a peer passes to `Connection.import_key`. It lets that peer read and write the region."""
        self._check_writable()
        return self._core.key()

    @property
    def handle(self) -> Handle:
        """Its `peal_local_t`, for kernels. Keep the region for as long as they use that."""
        return handle(self._core.handle())

    def read_signal(self, offset: int = 0) -> int:
        """A signal's value now. The data that came before that value is readable."""
        return self._core.read_signal(unsigned(offset, "offset"))

    def wait_signal(
        self,
        value: int,
        *,
        offset: int = 0,
        compare: Literal["==", "!=", ">", ">=", "<", "<="] = ">=",
        timeout: float | None = None,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> int | None:
        """Holds the stream or the caller until a signal compares so with `value`. The caller gets the value seen."""
        if compare not in _COMPARISONS:
            raise InvalidArgumentError(f"compare must be one of {_COMPARISONS}, and is {compare!r}")
        awaited = (unsigned(offset, "offset"), _COMPARISONS.index(compare), word(value, "value"))
        on = self.context._stream(stream, self)
        return self._core.wait_signal(awaited, seconds(timeout, self.context._core.timeout), on and on.pointer)

    def wait_count(
        self,
        step: int = 1,
        *,
        offset: int = 0,
        count_offset: int | None = None,
        timeout: float | None = None,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> None:
        """Waits until a signal has risen by `step` more, which is right on every replay of a graph.

        It keeps its count at `count_offset`: by default in the 8 bytes after the signal. The two start equal.
        """
        offset, step = unsigned(offset, "offset"), unsigned(step, "step")
        count_offset = unsigned(offset + 8 if count_offset is None else count_offset, "count_offset")
        limit = seconds(timeout, self.context._core.timeout)
        self._check_writable()
        if count_offset + 8 > self.nbytes:
            raise OutOfRangeError(f"the region is too short: it has no 8 bytes at {count_offset} for the wait's count")
        if (on := self.context._stream(stream, self)) is not None:
            return self._core.stream_wait_count((offset, count_offset, step), limit, on.pointer)
        if count_offset == offset:
            raise InvalidArgumentError("the count and the signal must be different words")
        count = self.read_signal(count_offset) + step
        self.wait_signal(count, offset=offset, timeout=limit, stream=None)
        return self._core.write(count_offset, np.uint64(count).tobytes())

    def __repr__(self) -> str:
        return f"<peal.Region of {self.nbytes} bytes of {self.kind}>"
