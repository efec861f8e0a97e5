"""Pages that are described once, and then named by their indices."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arguments import Bytes, Integers, integers, table
from ._import import Import, Signal, list_options
from ._lifetime import Closable
from ._region import Region
from ._request import Request
from ._streams import CURRENT_STREAM, StreamArgument
from ._tensors import Memory, memory_of
from .errors import InvalidArgumentError

_Object = TypeVar("_Object", Region, Import)


def _is_on_gpu(indices: Integers) -> bool:
    return hasattr(indices, "__cuda_array_interface__")


def _gpu_indices(indices: Any, name: str, gpu: int | None) -> Memory:
    if not _is_on_gpu(indices):
        raise TypeError(f"{name} must be on the GPU, as the other indices are")
    interface = indices.__cuda_array_interface__
    if (dtype := np.dtype(interface["typestr"])) not in (np.int32, np.uint32):
        raise TypeError(f"{name} on a GPU must have the type int32 or uint32, not {dtype}")
    if len(interface["shape"]) != 1:
        raise InvalidArgumentError(f"{name} must have one dimension, and has the shape {interface['shape']}")
    return memory_of(indices, gpu)


class PreparedList(Closable):
    """Pages of this rank's regions, or of one peer's imports. It keeps those alive.

    Each argument is a region or an import, an array of offsets, and a length or an array of lengths. Pages are numbered
    in the order given.
    """

    def __init__(self, *parts: tuple[Region | Import, Integers, Integers]) -> None:
        if not all(isinstance(part, Sequence) and len(part) == 3 for part in parts):
            raise TypeError("each part of a list is a tuple of a Region or an Import, offsets and lengths")
        rows = [table(objects=nth, offsets=offsets, nbytes=nbytes) for nth, (_, offsets, nbytes) in enumerate(parts)]
        self._prepare([part[0] for part in parts], np.concatenate(rows) if rows else np.empty((0, 3), np.uint64))

    @classmethod
    def _from_rows(cls, objects: Sequence[Region | Import], rows: NDArray[np.uint64]) -> "PreparedList":
        """Each row has an object's index, an offset and a length."""
        prepared = cls.__new__(cls)
        prepared._prepare(objects, rows)
        return prepared

    def _prepare(self, objects: Sequence[Region | Import], rows: NDArray[np.uint64]) -> None:
        regions, imports = _all_of(Region, objects), _all_of(Import, objects)
        if len(rows) == 0:
            raise InvalidArgumentError("a prepared list needs at least one page")
        if len(regions) == len(objects):
            self._core = _core.PreparedList.local(
                regions[0].context._core, [it._core for it in regions], rows.tobytes()
            )
        elif len(imports) == len(objects):
            connection = imports[0].connection._core
            self._core = _core.PreparedList.remote(connection, [it._core for it in imports], rows.tobytes())
        else:
            raise TypeError("a list's pages must all be in Regions, or all in Imports")
        super().__init__(*objects)
        self.context, self._regions, self._length = objects[0].context, regions, len(rows)
        self._graphs_indices: list[Memory] = []

    def _end(self) -> None:
        self._core.close()

    def __len__(self) -> int:
        return self._length

    def transfer(
        self,
        dst_indices: Integers,
        src: "PreparedList",
        src_indices: Integers,
        *,
        signal: Signal | Import | None = None,
        notification: Bytes | None = None,
        channel: int = 0,
        stream: StreamArgument = CURRENT_STREAM,
    ) -> Request | None:
        """Copies pages of `src` to pages of this list. One of the two lists is a peer's.

        With indices on the GPU it goes on the stream, and reads them when it runs. With indices in host memory it gives
        a request, as `Import.put_list` does.
        """
        if not isinstance(src, PreparedList):
            raise TypeError(f"src must be a PreparedList, not {type(src).__name__}")
        for region in self._regions:
            region._check_writable()
        (options, signalled), gpu = list_options(channel, signal, notification), self.context.device
        if not (_is_on_gpu(dst_indices) or _is_on_gpu(src_indices)):
            named = [(dst_indices, "dst_indices"), (src_indices, "src_indices")]
            to, origin = (integers(indices, name, 32).astype(np.uint32).tobytes() for indices, name in named)
            self.context._wait_for_stream(stream, "a transfer whose indices are in host memory")
            core = self._core.transfer(to, src._core, origin, options)
            return Request(core, self.context._core.timeout, [self, src, *signalled])

        ours, theirs = _gpu_indices(dst_indices, "dst_indices", gpu), _gpu_indices(src_indices, "src_indices", gpu)
        if ours.nbytes != theirs.nbytes:
            raise InvalidArgumentError(f"there are {ours.nbytes // 4} destinations and {theirs.nbytes // 4} sources")
        if (on := self.context._stream(stream, self, src, *signalled)) is None:
            raise InvalidArgumentError("indices on a GPU need a stream")
        if on.is_capturing:
            self._graphs_indices += [ours, theirs]
        self._core.stream_transfer(src._core, (ours.address, theirs.address, ours.nbytes // 4), options, on.pointer)
        return None

    def __repr__(self) -> str:
        return f"<peal.PreparedList of {len(self)} pages>"


def _all_of(kind: type[_Object], objects: Iterable[object]) -> list[_Object]:
    return [it for it in objects if isinstance(it, kind)]
