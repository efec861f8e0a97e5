"""Each rank puts an ordinary tensor into the next rank's, in the order of PyTorch's stream, and checks what it got.

    LD_LIBRARY_PATH=PREFIX/lib torchrun --standalone --nproc-per-node 2 examples/pytorch/ring.py

Ranks may share a GPU. With none, the tensors are in host memory.
"""

import os
import sys

import torch
import torch.distributed as dist

import peal

# 24 MB, which with expandable segments spans two of the allocator's 20 MiB handles.
WORDS = 6_000_001
ROUNDS = 3


def message(rank: int, step: int, device: torch.device) -> torch.Tensor:
    """Each word differs from its neighbours, and from what any other rank or step puts in its place."""
    first = 1 + step * dist.get_world_size() + rank
    return torch.arange(first, first + WORDS, dtype=torch.int32, device=device)


def report(text: str) -> None:
    """One write, so that the ranks' lines do not mix."""
    os.write(sys.stdout.fileno(), f"{text}\n".encode())


def main() -> int:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    following, previous = (rank + 1) % size, (rank - 1) % size
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)

    group = peal.Group(device)
    outbox, inbox = (peal.Region(group, torch.zeros(WORDS, dtype=torch.int32, device=device)) for _ in range(2))
    arrived, consumed = (peal.Region(group, torch.zeros(1, dtype=torch.int64, device=device)) for _ in range(2))
    report(f"rank {rank} on {device}: {inbox.describe(following)}")

    # On a GPU all of this is only queued: the stream waits, and the host does not.
    right = torch.zeros((), dtype=torch.int64, device=device)
    for step in range(ROUNDS):
        outbox.tensor.copy_(message(rank, step, device))
        peal.put_signal(following, inbox, outbox, outbox.tensor.nbytes, arrived)
        peal.wait_signal(arrived, step + 1)
        right += (inbox.tensor == message(previous, step, device)).sum()
        # The answer, a signal with no data, lets the sender write its outbox and this inbox again.
        peal.put_signal(previous, inbox, outbox, 0, consumed)
        peal.wait_signal(consumed, step + 1)
    group.synchronize()
    report(f"rank {rank}: {int(right)} of {ROUNDS * WORDS} words arrived")

    dist.barrier()
    for region in (outbox, inbox, arrived, consumed):
        region.close()
    group.close()
    dist.destroy_process_group()
    return int(right != ROUNDS * WORDS)


if __name__ == "__main__":
    sys.exit(main())
