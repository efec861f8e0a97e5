"""A Triton GEMM whose epilogue sends each tile to a peer, and a kernel there that waits for the tiles and joins them.

    python examples/python/triton_gemm.py
    PEAL_MAPPED=no PEAL_LOOPBACK=no python examples/python/triton_gemm.py

Both ranks are in this process, on one GPU. The second line sends the tiles by TCP.
"""

import sys
from typing import Any

import numpy as np
import triton
import triton.language as tl

import peal
import peal.triton as pt
from peal.triton import mapped

TILE, DEPTH = tl.constexpr(128), tl.constexpr(64)
TILE_BYTES = tl.constexpr(128 * 128 * 2)
LAUNCH = {"num_warps": 8, "num_stages": 3}


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, N: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """This program's tile of the product."""
    rows = tl.program_id(0) // (N // TILE) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) % (N // TILE) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        total = tl.dot(tl.load(a + rows[:, None] * K + inner), tl.load(b + inner[:, None] * N + columns), total)
    return total.to(tl.float16)


@triton.jit
def within_tile() -> tl.tensor:
    return tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)


@triton.jit
def multiply_and_send(
    a: tl.tensor,
    b: tl.tensor,
    outbox: tl.tensor,
    handles: tl.tensor,
    statuses: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    MAPPED: tl.constexpr,
) -> None:
    """Tiles lie one after another at the peer, so that each is one put."""
    tile, offset = multiply(a, b, N, K), tl.program_id(0).to(tl.int64) * TILE_BYTES
    inbox, arrived = pt.load_handle(handles), pt.load_handle(handles + 2)
    if MAPPED:
        # The tile goes from registers to the peer's memory, and the smaller path set keeps the kernel small.
        status, address = mapped.peer_pointer(inbox, offset, TILE_BYTES)
        if status == 0:
            tl.store(tl.multiple_of(address.to(tl.pointer_type(tl.float16)), 16) + within_tile(), tile)
            status = mapped.signal_add(arrived, 0, 1)
    else:
        tl.store(outbox + offset // 2 + within_tile(), tile)
        status = pt.put_signal(inbox, offset, pt.load_handle(handles + 4), offset, TILE_BYTES, arrived, 0, pt.ADD, 1)
    tl.store(statuses + tl.program_id(0), status)


@triton.jit(do_not_specialize=["count"])
def wait_and_join(
    inbox: tl.tensor, c: tl.tensor, arrived: tl.tensor, count: tl.tensor, statuses: tl.tensor, N: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    status, _ = pt.wait_signal(pt.load_handle(arrived), 0, pt.GE, count, 10_000_000_000)
    if status == 0:
        rows, columns = tile // (N // TILE) * TILE + tl.arange(0, TILE), tile % (N // TILE) * TILE + tl.arange(0, TILE)
        tl.store(c + rows[:, None] * N + columns, tl.load(inbox + tile * TILE * TILE + within_tile()))
    tl.store(statuses + tile, status)


class Ranks:
    """A sender and a receiver of products of one size."""

    def __init__(self, size: int) -> None:
        import torch

        self.size, self.tiles, self.steps = size, (size // TILE.value) ** 2, 0
        self.sender, self.receiver = peal.Context(), peal.Context()
        self.outbox, self.inbox = (torch.zeros(size * size, dtype=torch.float16, device="cuda") for _ in range(2))
        self.statuses = torch.zeros(2, self.tiles, dtype=torch.int32, device="cuda")
        self.regions = self.receiver.register(self.inbox), self.receiver.alloc(8), self.sender.register(self.outbox)
        connection = self.sender.connect(self.receiver.address)
        self.imports = [connection.import_key(region.key) for region in self.regions[:2]]
        words = [self.imports[0].handle, self.imports[1].handle, self.regions[2].handle]
        self.handles = torch.tensor(np.concatenate(words), device="cuda")
        self.arrived = torch.tensor(self.regions[1].handle, device="cuda")

    def send(self, a: Any, b: Any) -> None:
        self.steps += 1
        is_mapped, arguments = self.imports[0].path == "mapped", (self.outbox, self.handles, self.statuses[0])
        multiply_and_send[(self.tiles,)](a, b, *arguments, self.size, a.shape[1], is_mapped, **LAUNCH)

    def receive(self) -> Any:
        c = self.inbox.new_zeros(self.size, self.size)
        wait_and_join[(self.tiles,)](self.inbox, c, self.arrived, self.steps * self.tiles, self.statuses[1], self.size)
        peal.check(self.statuses.max())
        return c


def main() -> int:
    import torch

    ranks, wrong = Ranks(1024), 0
    for _ in range(3):
        # With small integers every sum is exact, in any order.
        a, b = (torch.randint(-1, 2, (1024, 1024), device="cuda").half() for _ in range(2))
        ranks.send(a, b)
        wrong += int((ranks.receive() != a @ b).sum())
    print(f"{ranks.steps * ranks.tiles} tiles went by {ranks.imports[0].path}, and {wrong} values are wrong")
    return int(wrong != 0)


if __name__ == "__main__":
    sys.exit(main())
