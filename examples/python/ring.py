"""Each rank puts an ordinary tensor into the next rank's, in the order of PyTorch's stream, and checks what it got.

    torchrun --standalone --nproc-per-node 2 examples/python/ring.py

On a GPU the step is captured in a graph, and replayed. Ranks may share a GPU. With none, it uses host memory.
"""

import os
import sys

import torch
import torch.distributed as dist

import peal

# 24 MB, which with expandable segments spans two of the allocator's 20 MiB handles.
WORDS = 6_000_001
STEPS = 4
# Where the two signals are. The 8 bytes after each hold the count of its waits.
ARRIVED, CONSUMED = 0, 16


def main() -> int:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    following, previous = (rank + 1) % size, (rank - 1) % size
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    with peal.Group(dist) as group:
        # Each word differs from its neighbours, and from what any other rank or step puts in its place.
        sent, expected = (torch.arange(WORDS, dtype=torch.int32, device=device) + it for it in (rank, previous))
        received, right = torch.zeros_like(sent), torch.zeros((), dtype=torch.int64, device=device)
        outbox, inbox, signals = group.context.register(sent), group.window(received), group.window(32)

        def step() -> None:
            """On a GPU all of this is only queued: the stream waits, and the host does not."""
            sent.add_(size), expected.add_(size)
            inbox[following].put(outbox, signal=peal.Signal(signals[following], ARRIVED))
            signals.local.wait_count(offset=ARRIVED)
            right.add_((received == expected).sum())
            # The answer lets the sender write its outbox and this inbox again.
            signals[previous].signal(offset=CONSUMED)
            signals.local.wait_count(offset=CONSUMED)

        step()
        again = step
        if device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            again = graph.replay
        for _ in range(STEPS - 1):
            again()
        group.barrier()
        group.context.synchronize()
        how = f"{inbox.local.kind} by {inbox[following].path}"
        sys.stdout.write(f"rank {rank}: {int(right)} of {STEPS * WORDS} words arrived, in {how}\n")

    dist.destroy_process_group()
    return int(right != STEPS * WORDS)


if __name__ == "__main__":
    sys.exit(main())
