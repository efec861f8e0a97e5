"""As much of peal.h as ring.py needs, through ctypes. libpeal.so must be on the loader's path."""

import ctypes
import time
import traceback
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

import torch
import torch.distributed as dist

# The numbers of peal.h, which never change.
BUSY, CMP_GE, SIGNAL_OP_ADD = 13, 3, 1
PATH_MAPPED, PATH_LOOPBACK, PATH_VERBS, PATH_MLX5 = 0, 1, 3, 4
MEMORY_KINDS = ("host", "pinned", "device", "vmm", "pool", "managed")
TIMEOUT_NS = 20 * 10**9

lib = ctypes.CDLL("libpeal.so")
for text in (lib.peal_last_error, lib.peal_path_string, lib.peal_import_why_not_mapped, lib.peal_connection_why_not):
    text.restype = c_char_p


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(lib.peal_last_error().decode())


def create(function: Callable[..., int], *arguments: object) -> c_void_p:
    """Calls a function that stores a new object in its last argument."""
    made = c_void_p()
    check(function(*arguments, byref(made)))
    return made


def all_gather(mine: int, everyone: int, size: int, _argument: int | None) -> int:
    """The process group's all-gather, which only introduces the ranks to each other."""
    try:
        part = torch.empty(size, dtype=torch.uint8)
        parts = torch.empty(dist.get_world_size(), size, dtype=torch.uint8)
        ctypes.memmove(part.data_ptr(), mine, size)
        dist.all_gather(list(parts), part)
        ctypes.memmove(everyone, parts.data_ptr(), parts.nbytes)
    except RuntimeError:
        # An exception cannot pass through C.
        traceback.print_exc()
        return 1
    return 0


# It must live as long as any group does.
ALL_GATHER = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)(all_gather)


class Group:
    """A context on `device`, connected to every rank of the default process group."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        config = create(lib.peal_config_create)
        check(lib.peal_config_set(config, b"device", str(device).replace("cuda", "gpu").encode()))
        self.context = create(lib.peal_context_create, config)
        check(lib.peal_config_destroy(config))
        rank, size = c_uint32(dist.get_rank()), c_uint32(dist.get_world_size())
        self.communicator = create(lib.peal_communicator_create, self.context, rank, size, ALL_GATHER, None)

    def synchronize(self) -> None:
        """Waits for the GPU, and raises the first failure of a stream-ordered operation."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            check(lib.peal_stream_take_failure(self.context))

    def passed_over(self, rank: int) -> list[str]:
        """Why the queues to that rank do not take each faster path."""
        connection = create(lib.peal_communicator_connection, self.communicator, c_uint32(rank))
        reasons = [lib.peal_connection_why_not(connection, c_uint32(p)) for p in (PATH_MLX5, PATH_VERBS, PATH_LOOPBACK)]
        check(lib.peal_connection_destroy(connection))
        return [why.decode() for why in reasons if why]

    def close(self) -> None:
        """All ranks close at once, so that none takes another's leaving for a failure."""
        dist.barrier()
        check(lib.peal_communicator_destroy(self.communicator))
        check(lib.peal_context_destroy(self.context))


class Region:
    """A contiguous tensor that every rank has imported. All ranks make theirs at once, and close them at once."""

    def __init__(self, group: Group, tensor: torch.Tensor) -> None:
        if not tensor.is_contiguous():
            raise ValueError("a region is one range of bytes, so its tensor must be contiguous")
        # Peers may write from now on, so the tensor's allocation and contents must not be waiting in a stream.
        group.synchronize()
        self.group, self.tensor = group, tensor
        self.region = create(lib.peal_register, group.context, c_void_p(tensor.data_ptr()), c_uint64(tensor.nbytes))
        imports = (c_void_p * dist.get_world_size())()
        check(lib.peal_communicator_import_all(group.communicator, self.region, imports))
        self.imports = [c_void_p(imported) for imported in imports]

    def describe(self, rank: int) -> str:
        """The kind of this memory and the path to that rank's, then a line for each faster path."""
        kind, path = c_uint32(), c_uint32()
        check(lib.peal_region_kind(self.region, byref(kind)))
        check(lib.peal_import_path(self.imports[rank], byref(path)))
        lines = [f"{MEMORY_KINDS[kind.value]} memory, over {lib.peal_path_string(path).decode()}"]
        if path.value != PATH_MAPPED:
            lines.append(f"not mapped: {lib.peal_import_why_not_mapped(self.imports[rank]).decode()}")
            lines += self.group.passed_over(rank)
        return "\n    ".join(lines)

    def close(self) -> None:
        """After this the tensor may be freed."""
        for imported in self.imports:
            check(lib.peal_import_destroy(imported))
        deadline = time.monotonic_ns() + TIMEOUT_NS
        while (status := lib.peal_deregister(self.region)) == BUSY and time.monotonic_ns() < deadline:
            time.sleep(0.001)
        check(status)
        check(lib.peal_region_destroy(self.region))


def put_signal(rank: int, dst: Region, src: Region, nbytes: int, signal: Region) -> None:
    """Copies `nbytes` of `src` to that rank's `dst`, then adds 1 to its `signal`. On a GPU it is in stream order."""
    start, channel = c_uint64(0), c_uint32(0)
    data = (dst.imports[rank], start, src.region, start, c_uint64(nbytes))
    update = (signal.imports[rank], start, c_uint32(SIGNAL_OP_ADD), c_uint64(1))
    if src.tensor.is_cuda:
        check(lib.peal_stream_put_signal(*data, *update, channel, current_stream()))
    else:
        check(lib.peal_host_put_signal(*data, *update, channel, c_uint32(0)))


def wait_signal(signal: Region, value: int) -> None:
    """Holds the current stream, or without a GPU this thread, until `signal` has reached `value`."""
    condition = (signal.region, c_uint64(0), c_uint32(CMP_GE), c_uint64(value), c_uint64(TIMEOUT_NS))
    if signal.tensor.is_cuda:
        check(lib.peal_stream_wait_signal(*condition, current_stream()))
    else:
        check(lib.peal_host_wait_signal(*condition, None))


def current_stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)
