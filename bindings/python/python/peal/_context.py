"""One rank."""

import json
from typing import Any, NamedTuple

from . import _core
from ._arguments import Bytes, to_bytes, unsigned
from ._connection import Connection
from ._lifetime import Closable
from ._region import Region
from ._streams import CURRENT_STREAM, Stream, StreamArgument, resolve
from ._tensors import Memory, Tensor, memory_of
from .errors import InvalidArgumentError


class Peer(NamedTuple):
    """A context that has connected to this one."""

    id: int
    name: str
    is_evicted: bool
    mapped_regions: int


class Notification(NamedTuple):
    """Bytes from a peer."""

    sender: str
    sender_id: int
    data: bytes


def _setting(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and name.endswith(("timeout", "spin")):
        return f"{value:f} s"
    return str(value)


class Context(Closable):
    """One rank: a GPU, or the CPU.

    `device` is a number, `"cuda:1"`, a `torch.device` or `"cpu"`. By default it is the current GPU, if there is any.
    Each other keyword is a setting, such as `name="prefill"` or `mapped=False`. A number for a time is in seconds.
    """

    _stage = 5

    def __init__(self, device: object = None, **settings: object) -> None:
        given = {"device": device, **settings}
        self._core = _core.Context([(name, _setting(name, it)) for name, it in given.items() if it is not None])
        super().__init__()
        self.name: str = self._core.name
        """What peers know it by."""
        self.id: int = self._core.id
        """A number that tells it from every other context."""
        self.device: int | None = self._core.device
        """The number of its GPU, if it has one."""

    def _end(self) -> None:
        self._core.close()

    def _stream(self, stream: StreamArgument, *uses: Closable) -> Stream | None:
        resolved = resolve(stream, self.device)
        if resolved is not None and resolved.is_capturing:
            for used in uses:
                used._keep_for_graph()
        return resolved

    def _wait_for_stream(self, stream: StreamArgument, what: str) -> None:
        """Lets the calling thread follow what the stream has been given."""
        if (resolved := resolve(stream, self.device)) is not None:
            if resolved.is_capturing:
                raise InvalidArgumentError(f"{what} cannot be captured in a graph")
            self._core.wait_for_stream(resolved.pointer)

    def _register(self, memory: Memory) -> Region:
        return Region(self, self._core.register(memory.address, memory.nbytes, memory.owner), memory.is_writable, self)

    def _region_of(self, memory: Memory) -> Region | None:
        for child in self._live_children():
            region = child if isinstance(child, Region) else getattr(child, "local", None)
            if region is not None and 0 <= memory.address - region._address <= region.nbytes - memory.nbytes:
                return region
        return None

    @property
    def address(self) -> bytes:
        """What a peer passes to `connect`. It holds a token, so give it only to peers."""
        return self._core.address()

    def connect(self, address: Bytes) -> Connection:
        """Lets this context send to the one at that address. To send back, that one connects too."""
        return Connection(self, self._core.connect(to_bytes(address, "address")), self)

    def register(self, tensor: Tensor) -> Region:
        """Makes a region of a contiguous tensor, and keeps the tensor alive for as long as anything can touch it.

        It first waits for the current stream, so that a peer's bytes cannot arrive before the tensor's first values.
        """
        return self._register(self._settled_memory(tensor))

    def _settled_memory(self, tensor: Tensor) -> Memory:
        memory = memory_of(tensor, self.device)
        if memory.nbytes == 0:
            raise InvalidArgumentError("the tensor is empty")
        self._wait_for_stream(CURRENT_STREAM, "registering a tensor")
        return memory

    def alloc(self, nbytes: int, *, host: bool = False) -> Region:
        """Makes a region of zeros that peers on this host can map, on the GPU if there is one and `host` is false."""
        return Region(self, self._core.alloc(unsigned(nbytes, "nbytes"), host), True, self)

    def peers(self) -> list[Peer]:
        """The contexts that are connected to this one."""
        return [Peer(*peer) for peer in self._core.peers()]

    def evict(self, peer: Peer | int) -> None:
        """Cuts off one of its peers. That one's mappings stay, until it lets go of them or ends."""
        self._core.evict(peer.id if isinstance(peer, Peer) else unsigned(peer, "the peer's id"))

    def notifications(self) -> list[Notification]:
        """Takes the notifications that have come. It never waits."""
        return [Notification(*taken) for taken in self._core.take_notifications()]

    def counters(self) -> dict[str, Any]:
        """What has gone over each channel of each connection."""
        counters: dict[str, Any] = json.loads(self._core.counters_json())
        return counters

    def diagnose(self) -> str:
        """Says why this rank may be stuck: the waits that failed, and the peers that are stopped or hold posts back."""
        return self._core.diagnose()

    def synchronize(self) -> None:
        """Waits for the GPU's queued work, and raises the first failure of an operation on a stream."""
        self._core.synchronize()

    def __repr__(self) -> str:
        return f"<peal.Context {self.name!r} on {'cpu' if self.device is None else f'cuda:{self.device}'}>"
