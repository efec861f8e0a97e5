"""All the ranks of a job, and windows on them."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _core
from ._arguments import Handle, handle, seconds, unsigned
from ._connection import Connection
from ._context import Context
from ._import import Import
from ._lifetime import Closable
from ._region import Region
from ._streams import CURRENT_STREAM, StreamArgument
from ._tensors import Tensor
from .errors import InvalidArgumentError, OutOfRangeError, _from_status

AllGather: TypeAlias = Callable[[bytes], Sequence[bytes]]


def launcher(source: Any, rank: int | None, size: int | None) -> tuple[AllGather, int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and (source is dist or isinstance(source, dist.ProcessGroup)):
        group = None if source is dist else source
        count = dist.get_world_size(group)

        def gather(mine: bytes) -> list[bytes]:
            parts = [b""] * count
            dist.all_gather_object(parts, mine, group)
            return parts

        return gather, dist.get_rank(group), count
    if dist is not None and source is dist.GroupMember.NON_GROUP_MEMBER:
        raise InvalidArgumentError("this rank is not a member of the process group")
    if hasattr(source, "allgather") and hasattr(source, "Get_rank"):
        return source.allgather, source.Get_rank(), source.Get_size()
    if not callable(source) or rank is None or size is None:
        kinds = "torch.distributed, a process group, an mpi4py communicator, or a function with rank= and size="
        raise TypeError(f"a group forms from {kinds}")
    return source, unsigned(rank, "rank", 32), unsigned(size, "size", 32)


def on_all(gather: AllGather, step: Callable[[], Any]) -> Any:
    """Runs a step that may fail on this rank alone. Then it fails on all, so that none waits for the others."""
    failure, result = None, None
    try:
        result = step()
    except Exception as raised:
        failure = raised
    # The parts are equally long, as some launchers need.
    status = 0 if failure is None else getattr(failure, "status", InvalidArgumentError.status)
    parts = gather((bytes([status]) + str(failure or "").encode())[:512].ljust(512))
    if failure is not None:
        raise failure
    for rank, part in enumerate(parts):
        if part[0]:
            raise _from_status(part[0], f"rank {rank} failed: {part[1:].decode(errors='replace').strip()!r}")
    return result


class Group(Closable):
    """This rank's membership of a group, in which every rank is connected to every other. Each rank makes its own.

    `all_gather` is `torch.distributed`, one of its process groups, or an mpi4py communicator. With `rank` and `size`,
    it may be any function that takes this rank's bytes and returns a list of every rank's.

    Without a `context` the group makes one, from the other keywords, and closes it in the end.
    """

    _stage = 3

    def __init__(
        self,
        all_gather: Any,
        *,
        rank: int | None = None,
        size: int | None = None,
        context: Context | None = None,
        **settings: object,
    ) -> None:
        gather, rank, size = launcher(all_gather, rank, size)
        self.rank: int = rank
        self.size: int = size
        self._gather, self._owns_context = gather, context is None
        if context is not None and settings:
            raise TypeError(f"a context that exists takes no settings, such as {next(iter(settings))}")
        self.context: Context = on_all(self._gather, lambda: context or Context(**settings))
        self._core = _core.Group(self.context._core, rank, size, lambda mine: b"".join(gather(mine)))
        super().__init__(self.context)

    def _end(self) -> None:
        try:
            self._core.close()
        finally:
            if self._owns_context:
                self.context.close()

    @property
    def handle(self) -> Handle:
        """Its `peal_group_t`, for kernels. Keep the group for as long as they use that."""
        return handle(self._core.handle())

    def _rank(self, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise OutOfRangeError(f"a group of {self.size} has no rank {rank}")
        return rank

    def connection(self, rank: int) -> Connection:
        """The connection to a rank, which may be this one. It ends with the group."""
        return Connection(self.context, self._core.connection(self._rank(rank)), self)

    def window(self, memory: Tensor | int) -> "Window":
        """Makes a window of a tensor, or of so many bytes of zeros. Every rank calls this, and if one fails, all do."""
        if isinstance(memory, int) or (hasattr(memory, "__index__") and not hasattr(memory, "__len__")):
            return Window(
                self, self._core.alloc_window(on_all(self._gather, lambda: unsigned(memory, "a window's length")))
            )

        def shared() -> Any:
            found = self.context._settled_memory(memory)
            if not found.is_writable:
                raise InvalidArgumentError("the tensor is read-only")
            return found

        found = on_all(self._gather, shared)
        return Window(self, self._core.register_window(found.address, found.nbytes, found.owner))

    def barrier(
        self, *, number: int = 0, timeout: float | None = None, stream: StreamArgument = CURRENT_STREAM
    ) -> None:
        """Holds the stream or the caller until every rank is here, and all that they posted before has arrived.

        Barriers on streams are the kernels', and have numbers. Those of callers are apart from them.
        """
        on = self.context._stream(stream, self)
        if on is None and number != 0:
            raise InvalidArgumentError("only a barrier on a stream has a number")
        self._core.barrier(
            unsigned(number, "number", 32), seconds(timeout, self.context._core.timeout), on and on.pointer
        )

    def __repr__(self) -> str:
        return f"<peal.Group: rank {self.rank} of {self.size}>"


class Window(Closable):
    """A region on each rank of a group. `window[rank]` is this rank's import of that one's.

    Pass a barrier before closing it, so that no rank still uses this one's part.
    """

    _stage = 2

    def __init__(self, group: Group, core: _core.Window) -> None:
        super().__init__(group, group.context)
        self.group, self._core = group, core

    def _end(self) -> None:
        self._core.close()

    # Parts are made when they are asked for. They keep the window alive, so keeping them here would make a cycle.
    @property
    def local(self) -> Region:
        """This rank's part."""
        return Region(self.group.context, self._core.region(), True, self)

    def __getitem__(self, rank: int) -> Import:
        return Import(self.group.connection(rank), self._core.at(rank), self)

    def __len__(self) -> int:
        return self.group.size

    @property
    def handle(self) -> Handle:
        """Its `peal_window_t`, for kernels. Keep the window for as long as they use that."""
        return handle(self._core.handle())

    def __repr__(self) -> str:
        return f"<peal.Window on {len(self)} ranks>"
