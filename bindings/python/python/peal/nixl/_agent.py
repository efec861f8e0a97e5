"""The agent."""

import collections
import functools
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np

from .._arguments import Bytes, Integers, integers, to_bytes
from .._context import Context
from .._prepared import PreparedList
from .._region import Region
from .._tensors import Memory
from ..errors import Error
from ._config import nixl_agent_config
from ._descs import Rows, expand_strided, locate, memory_type, nixlRegDList, nixlXferDList, to_rows
from ._errors import (
    nixlInvalidParamError,
    nixlNotFoundError,
    nixlNotSupportedError,
    translated,
)
from ._handles import nixl_prepped_dlist_handle, nixl_xfer_handle, nixlXferTelemetry
from ._remote import Metadata, Range, Remote, of_type

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
State = Literal["PROC", "DONE"]

# Engines keep thousands of transfers in flight.
_REQUESTS = 16384


def _call(
    method: Callable[Concatenate["nixl_agent", _Parameters], _Result],
) -> Callable[Concatenate["nixl_agent", _Parameters], _Result]:
    """Runs a method alone, and raises NIXL's exceptions."""

    def run(self: "nixl_agent", /, *arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        with self._lock, translated():
            return method(self, *arguments, **keywords)

    return functools.update_wrapper(run, method)


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _is_read(operation: str) -> bool:
    if operation not in ("READ", "WRITE"):
        raise nixlInvalidParamError(f'operation must be "READ" or "WRITE", and is {operation!r}')
    return operation == "READ"


def _check_pairs(local: Rows, remote: Rows) -> None:
    if len(local) != len(remote) or len(local) == 0:
        raise nixlInvalidParamError(f"a transfer needs pairs, and has {len(local)} local and {len(remote)} remote ends")
    if (differs := local != remote).any():
        nth = differs.argmax()
        raise nixlInvalidParamError(f"pair {nth} has {local[nth]} local bytes, and {remote[nth]} remote ones")


class nixl_agent:
    """One rank. `backends`, wherever NIXL takes it, is accepted and ignored."""

    def __init__(
        self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False
    ) -> None:
        if not agent_name or agent_name != agent_name.strip() or agent_name.lower() == "auto":
            raise nixlInvalidParamError(f"agent_name cannot be {agent_name!r}")
        self.name, self._config, self._lock = agent_name, nixl_conf or nixl_agent_config(), threading.RLock()
        self._backends = ["UCX", *self._config.backends]
        self._made: Context | None = None
        self._regions: dict[Range, Region] = {}
        self._registrations: collections.Counter[Range] = collections.Counter()
        self._remotes: dict[str, Remote] = {}
        self._unread: dict[str, list[bytes]] = {}

    def _context(self, gpu: int | None = None) -> Context:
        """It is made on first use, by when a registration may have named the GPU."""
        if self._made is None:
            # An agent's peers are usually on other hosts.
            defaults = {"listen": "all", "requests": _REQUESTS, "proxy_threads": min(self._config.num_threads, 16) or 1}
            unset = {name: it for name, it in defaults.items() if not os.environ.get(f"PEAL_{name.upper()}")}
            self._made = Context(gpu, name=self.name, **unset)
        return self._made

    def get_plugin_list(self) -> list[str]:
        """The default back end, and each that has been asked for, since engines check that theirs is listed."""
        return list(dict.fromkeys(self._backends))

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        """Only notes the name: a back end and its parameters are ignored."""
        self._backends.append(backend)

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        """From tensors, or from tuples of an address, a length, a device and a string."""
        with translated():
            return nixlRegDList._of(descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        """From tensors, or from tuples or an array's rows of an address, a length and a device."""
        with translated():
            return nixlXferDList._of(descs, mem_type)

    @_call
    def register_memory(self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()) -> nixlRegDList:
        """Registers all the ranges, or none. Keep memory that is named by address until it is deregistered."""
        descs, made = self.get_reg_descs(reg_list, mem_type), {}
        is_on_gpu, ranges = descs._type == "VRAM", [(descs._type, address, size) for address, size, _ in descs]
        for nth, (address, size, device) in enumerate(descs):
            context = self._context(device if is_on_gpu else None)
            if is_on_gpu and context.device != device:
                where = "the CPU" if context.device is None else f"device {context.device}"
                raise nixlNotSupportedError(
                    f"VRAM of device {device}: an agent has one GPU, and this one is on {where}"
                )
            if size and ranges[nth] not in self._regions and ranges[nth] not in made:
                owner = descs._owners[nth] if descs._owners else None
                made[ranges[nth]] = context._register(Memory(address, size, is_on_gpu, True, owner))
        self._regions.update(made)
        self._registrations.update(ranges)
        return descs

    @_call
    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Ends the ranges' regions, and this agent's prepared lists in them."""
        ranges = collections.Counter((dereg_list._type, address, size) for address, size, _ in dereg_list)
        for _, address, size in ranges - self._registrations:
            raise nixlNotFoundError(f"{size} bytes at {address:#x} are not registered")
        self._registrations -= ranges
        for where in ranges.keys() - self._registrations.keys():
            if where in self._regions:
                self._regions.pop(where)._close_logging_failure()

    def _metadata(self) -> Metadata:
        return Metadata(self.name, self._context().address, {where: it.key for where, it in self._regions.items()})

    @_call
    def get_agent_metadata(self) -> bytes:
        """Bytes with which a peer reaches this agent, and all that it has registered so far."""
        return self._metadata().to_bytes()

    def _meet(self, metadata: Metadata) -> Remote:
        known = self._remotes.get(metadata.name)
        if known is not None and known.metadata.address == metadata.address and not known.has_failed():
            known.update(metadata)
            return known
        remote = self._remotes[metadata.name] = Remote(self._context().connect(metadata.address), metadata)
        if known is not None:
            known.connection._close_logging_failure()
        return remote

    @_call
    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Connects to an agent, or takes its newer metadata, and gives its name."""
        parsed = Metadata.from_bytes(metadata)
        if parsed.name == self.name:
            raise nixlInvalidParamError(f"the metadata has this agent's own name, {self.name!r}")
        return self._meet(parsed).metadata.name.encode()

    def _remote(self, name: str | bytes) -> Remote:
        if (name := _text(name)) == self.name:
            return self._meet(self._metadata())
        if name not in self._remotes:
            raise nixlNotFoundError(f"the agent {name!r} has not been added")
        return self._remotes[name]

    @_call
    def remove_remote_agent(self, agent: str | bytes) -> None:
        """Disconnects from an agent. Transfers that are under way are delivered first, if it still runs."""
        if (remote := self._remotes.pop(_text(agent), None)) is not None:
            try:
                remote.connection.close()
            except Error as failure:
                logging.getLogger("peal").warning("%s", failure)

    @_call
    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        """Whether the agent has been added, has not been lost since, and has registered all these ranges."""
        try:
            remote = self._remote(agent)
            if descs is not None and not descs.isEmpty():
                locate([where[1:] for where in of_type(descs._type, remote.metadata.keys)], descs._rows, "it")
        except nixlNotFoundError:
            return False
        return not remote.has_failed()

    def _locate(self, mem_type: str, rows: Rows) -> tuple[list[Region], Rows]:
        ranges = of_type(mem_type, self._regions)
        used, located = locate([where[1:] for where in ranges], rows, "this agent")
        return [self._regions[ranges[position]] for position in used], located

    @_call
    def prep_xfer_dlist(
        self, agent_name: str | bytes, xfer_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixl_prepped_dlist_handle:
        """Prepares an agent's descriptors, or with `"NIXL_INIT_AGENT"` ours. Rows may add a stride and a count."""
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            descs = nixlXferDList(memory_type(mem_type), expand_strided(to_rows(xfer_list, 5)))
        else:
            descs = self.get_xfer_descs(xfer_list, mem_type)
        if descs.isEmpty():
            raise nixlInvalidParamError("xfer_list is empty")
        is_local = _text(agent_name) in ("NIXL_INIT_AGENT", "")
        objects, rows = (self._locate if is_local else self._remote(agent_name).locate)(descs._type, descs._rows)
        return nixl_prepped_dlist_handle(PreparedList._from_rows(objects, rows), is_local, rows[:, 2].copy())

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Integers,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Integers,
        notif_msg: Bytes = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """Makes a transfer between the descriptors with these indices. `transfer` starts it."""
        if not local_xfer_side._is_local or remote_xfer_side._is_local:
            raise nixlInvalidParamError('only local_xfer_side is prepared with "NIXL_INIT_AGENT", and it must be')
        with translated():
            here, there = integers(local_indices, "local_indices", 32), integers(remote_indices, "remote_indices", 32)
        _check_pairs(local_xfer_side._lengths_at(here), remote_xfer_side._lengths_at(there))
        sides = [(local_xfer_side._list(), here.astype(np.uint32)), (remote_xfer_side._list(), there.astype(np.uint32))]
        (dst, to), (src, origin) = sides if _is_read(operation) else reversed(sides)
        return nixl_xfer_handle(
            lambda message: dst.transfer(to, src, origin, notification=message, stream=None),
            to_bytes(notif_msg, "notif_msg"),
        )

    @_call
    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: Bytes = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        """Makes a transfer between two lists of descriptors. `transfer` starts it."""
        remote, is_read = self._remote(remote_agent), _is_read(operation)
        _check_pairs(local_descs._rows[:, 1], remote_descs._rows[:, 1])
        regions, here = self._locate(local_descs._type, local_descs._rows)
        imports, there = remote.locate(remote_descs._type, remote_descs._rows)
        rows = np.column_stack([there[:, :2], here])
        return nixl_xfer_handle(
            lambda message: remote.connection._start((imports, regions), rows, is_read, 0, None, message),
            to_bytes(notif_msg, "notif_msg"),
        )

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Bytes = b"") -> State:
        """Starts a transfer, and never waits for the peer. A message given here replaces the handle's."""
        with translated():
            handle._post(to_bytes(notif_msg, "notif_msg"))
        return self.check_xfer_state(handle)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> State:
        """`"DONE"` once the data has arrived, and its notification too. It raises the transfer's failure."""
        with translated():
            return "DONE" if handle._posted().done() else "PROC"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        """A started transfer's size and times."""
        with translated():
            return handle._telemetry()

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """See `nixl_xfer_handle.release`."""
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        """See `nixl_prepped_dlist_handle.release`."""
        handle.release()

    @_call
    def send_notif(self, remote_agent_name: str | bytes, notif_msg: Bytes, backend: str | None = None) -> None:
        """Sends a message. While the peer's mailbox is full, it waits here in order, and the call does not."""
        # On another channel than the transfers', it does not wait for their data.
        channel = self._context()._core.channels - 1
        self._remote(remote_agent_name).connection._start(([], []), None, False, channel, None, notif_msg)

    @_call
    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """The messages that have come since the last call, by sender."""
        new: dict[str, list[bytes]] = {}
        for sender, _, data in self._made.notifications() if self._made else []:
            new.setdefault(sender, []).append(data)
        return new

    @_call
    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Adds the new messages to those that this call has gathered, and gives them all."""
        for sender, messages in self.get_new_notifs().items():
            self._unread.setdefault(sender, []).extend(messages)
        return self._unread

    @_call
    def check_remote_xfer_done(
        self,
        remote_agent_name: str | bytes,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Whether that agent has sent a message that starts with the tag, or else holds it. The message is used up."""
        messages = self.update_notifs().get(_text(remote_agent_name), [])
        for nth, message in enumerate(messages):
            if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                del messages[nth]
                return True
        return False
