"""Expert dispatch and combine among ranks that share this GPU, beside one copy and plain PyTorch, as lines of JSON."""

import json
import os
import statistics
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

# Streams that share a hardware queue run in turn, so a waiting rank could hold back the one that it waits for.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import torch

from peal.ep import Buffer

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS, GROUP, REPEATS = 128, 7168, 8, 32, 128, 7
# Each choice of a token goes out as FP8 with its scales, and comes back as BF16.
BYTES_OF_RANK = TOKENS * TOP_K * (HIDDEN + 4 * HIDDEN // GROUP + 2 * HIDDEN)


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = x.view(len(x), -1, GROUP)
    greatest = groups.abs().amax(2, keepdim=True).float().clamp(min=1e-4)
    factor = torch.full_like(greatest, 448) / greatest
    return (groups * factor).to(torch.float8_e4m3fn).view(len(x), -1), greatest[..., 0] * (1 / 448)


class Job:
    """All ranks' inputs. An expert has the same result in each row, since the order of its rows may change."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.experts = ranks, ranks * LOCAL_EXPERTS
        self.x = torch.randn(ranks * TOKENS, HIDDEN, dtype=torch.bfloat16)
        self.weights, self.ids = torch.rand(ranks * TOKENS, self.experts).topk(TOP_K)
        self.results = torch.randn(self.experts, 1, HIDDEN, dtype=torch.bfloat16).repeat(1, ranks * TOKENS, 1)

    def is_right(self, values: torch.Tensor, scales: torch.Tensor, counts: torch.Tensor, sums: torch.Tensor) -> bool:
        def hashes(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            words = torch.cat([values.view(torch.int32), scales.contiguous().view(torch.int32)], 1)
            return (words * torch.arange(1, words.shape[1] + 1)).sum(1).sort()[0]

        sent, sent_scales = quantise(self.x)
        for expert, count in enumerate(counts.tolist()):
            chose = (self.ids == expert).any(1)
            wanted = hashes(sent.view(torch.uint8)[chose], sent_scales[chose])
            if not torch.equal(hashes(values[expert, :count], scales[expert, :count]), wanted):
                return False
        exact = (self.results[self.ids, 0].double() * self.weights[..., None]).sum(1)
        return bool(torch.allclose(sums.double(), exact, rtol=2**-8, atol=1e-5))


def microseconds(
    steps: list[Callable[[], object]], streams: list[torch.cuda.Stream], launches: int = 20
) -> list[float]:
    """For each of the steps, which run side by side from graphs. The first replay is not timed: they start apart."""
    graphs = [torch.cuda.CUDAGraph() for _ in steps]
    for step, graph, stream in zip(steps, graphs, streams, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(launches):
                step()
    events = []
    for _ in range(REPEATS + 1):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        events.append(streams[0].record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 / launches for start, end in pairwise(events)]


def report(job: Job, impl: str, times: list[float], verified: bool, **mode: str) -> bool:
    line = {"bench": "ep", "case": f"{job.ranks}r", **mode, "impl": impl, "value": statistics.median(times)}
    print(json.dumps({**line, "min": min(times), "max": max(times), "unit": "us", "verified": verified}), flush=True)
    return verified


def open_buffers(job: Job, path: str) -> list[Buffer]:
    barrier, parts = threading.Barrier(job.ranks), [b""] * job.ranks

    def gather(rank: int, mine: bytes) -> list[bytes]:
        barrier.wait()
        parts[rank] = mine
        barrier.wait()
        return list(parts)

    def open_one(rank: int) -> Buffer:
        size = Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, job.ranks, job.experts)
        paths = {"mapped": path == "mapped", "loopback": False, "verbs": False, "mlx5": False}
        return Buffer(partial(gather, rank), 0, size, rank=rank, size=job.ranks, timeout=5, **paths)

    with ThreadPoolExecutor(job.ranks) as threads:
        return list(threads.map(open_one, range(job.ranks)))


class Rank:
    def __init__(self, job: Job, buffer: Buffer) -> None:
        self.job, self.buffer = job, buffer
        self.x, self.ids, self.weights, self.results = (
            tensor.chunk(job.ranks)[buffer.rank] for tensor in (job.x, job.ids, job.weights, job.results)
        )

    def dispatch(self, tokens: int = TOKENS) -> None:
        sent = self.buffer.low_latency_dispatch(self.x[:tokens], self.ids[:tokens], TOKENS, self.job.experts)
        (self.values, self.scales), self.counts, self.handle, _, _ = sent

    def combine(self, tokens: int = TOKENS) -> None:
        self.sums = self.buffer.low_latency_combine(
            self.results, self.ids[:tokens], self.weights[:tokens], self.handle
        )[0]

    def step(self, tokens: int = TOKENS) -> None:
        self.dispatch(tokens)
        self.combine(tokens)


def measure_peal(job: Job, path: str, streams: list[torch.cuda.Stream]) -> bool:
    ranks, verified = [Rank(job, buffer) for buffer in open_buffers(job, path)], True

    def is_right() -> bool:
        outputs = [(rank.values.view(torch.uint8), rank.scales, rank.counts, rank.sums) for rank in ranks]
        took_path = all(rank.buffer.path(other) == path for rank in ranks for other in range(job.ranks))
        return took_path and job.is_right(*map(torch.cat, zip(*outputs, strict=True)))

    if path == "mapped":
        # The profile: what four kernels and two exchanges of signals cost alone, and then each half.
        times = microseconds([partial(rank.step, 0) for rank in ranks], streams)
        verified &= report(job, "peal", times, not any(rank.counts.any() for rank in ranks), mode="no-tokens")
        halves = {
            half.__name__: microseconds([partial(half, rank) for rank in ranks], streams)
            for half in (Rank.dispatch, Rank.combine)
        }
        for mode, times in halves.items():
            verified &= report(job, "peal", times, is_right(), mode=mode)
    times = microseconds([rank.step for rank in ranks], streams, 20 if path == "mapped" else 1)
    verified &= report(job, "peal" if path == "mapped" else path, times, is_right())
    for rank in ranks:
        rank.buffer.destroy()
    return verified


def measure_copy(job: Job, stream: torch.cuda.Stream) -> bool:
    source = torch.randint(256, (job.ranks * BYTES_OF_RANK,), dtype=torch.uint8)
    copy = torch.zeros_like(source)
    return report(job, "memcpy", microseconds([partial(copy.copy_, source)], [stream]), torch.equal(copy, source))


def measure_torch(job: Job, stream: torch.cuda.Stream) -> bool:
    """It does all ranks' work at once, straight between their tensors, with nothing to wait for."""
    capacity = job.ranks * TOKENS
    outputs: list[torch.Tensor] = []
    values = torch.empty(job.experts * capacity, HIDDEN // 16, dtype=torch.complex128)
    scales, ones = torch.empty(job.experts * capacity, HIDDEN // GROUP), torch.ones_like(job.ids, dtype=torch.int32)

    def step() -> None:
        chosen = torch.zeros(job.experts, capacity, dtype=torch.int32).scatter_(0, job.ids.T, ones.T).cumsum(1)
        rows = job.ids * capacity + chosen.gather(0, job.ids.T).T - 1
        sent, sent_scales = quantise(job.x)
        # Indexing is fastest with the widest elements.
        values[rows], scales[rows] = sent.view(torch.complex128)[:, None], sent_scales[:, None]
        back = job.results.view(-1, HIDDEN).view(torch.complex128)[rows].view(torch.bfloat16)
        outputs[:] = chosen[:, -1], (back * job.weights[..., None]).sum(1).bfloat16()

    step()
    times, shape = microseconds([step], [stream]), (job.experts, capacity, -1)
    return report(job, "torch", times, job.is_right(values.view(torch.uint8).view(shape), scales.view(shape), *outputs))


def main() -> int:
    torch.set_default_device("cuda")
    verified = True
    for ranks in (2, 8):
        job, streams = Job(ranks), [torch.cuda.Stream() for _ in range(ranks)]
        verified &= measure_copy(job, streams[0]) & measure_torch(job, streams[0])
        for path in sys.argv[1:] or ("mapped", "tcp"):
            verified &= measure_peal(job, path, streams)
    return int(not verified)


if __name__ == "__main__":
    sys.exit(main())
