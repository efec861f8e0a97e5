"""The Triton example's GEMM, beside the same kernel with raw pointers and a raw flag, as lines of JSON."""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.language as tl

sys.path.insert(0, str(Path(__file__).parents[2] / "examples/python"))
from triton_gemm import LAUNCH, TILE, Ranks, multiply, within_tile

SIZE, LAUNCHES, REPEATS = 4096, 20, 7


@triton.jit
def multiply_raw(
    a: tl.tensor, b: tl.tensor, inbox: tl.tensor, arrived: tl.tensor, N: tl.constexpr, K: tl.constexpr
) -> None:
    tl.store(inbox + tl.program_id(0).to(tl.int64) * TILE * TILE + within_tile(), multiply(a, b, N, K))
    tl.debug_barrier()
    tl.atomic_add(arrived, 1, sem="release", scope="gpu")


def microseconds(launch: Callable[[], object]) -> list[float]:
    """A graph keeps the cost of launching from Python out of it."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(LAUNCHES):
            launch()
    times = []
    for _ in range(REPEATS + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / LAUNCHES)
    return times[1:]


def main() -> int:
    ranks, flag = Ranks(SIZE), torch.zeros(1, dtype=torch.int64, device="cuda")
    a, b = (torch.randint(-1, 2, (SIZE, SIZE), device="cuda").half() for _ in range(2))
    launches: dict[str, Callable[[], object]] = {
        "peal": lambda: ranks.send(a, b),
        "raw": lambda: multiply_raw[(ranks.tiles,)](a, b, ranks.inbox, flag, SIZE, SIZE, **LAUNCH),
    }
    all_verified = ranks.imports[0].path == "mapped"
    for name, launch in launches.items():
        launch()
        ranks.inbox.zero_()
        times = microseconds(launch)
        verified = torch.equal(ranks.receive(), a @ b)
        all_verified &= verified
        line = {"bench": "triton", "case": "gemm", "impl": name, "unit": "us", "value": statistics.median(times)}
        print(json.dumps({**line, "min": min(times), "max": max(times), "verified": verified}))
    return int(not all_verified)


if __name__ == "__main__":
    sys.exit(main())
