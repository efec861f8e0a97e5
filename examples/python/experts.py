"""A layer of experts, spread over the ranks. Run it with `torchrun --nproc-per-node 2 experts.py`."""

import os

import torch
import torch.distributed as dist

from peal.ep import Buffer

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 16, 1024, 2, 4

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
experts = ranks * LOCAL_EXPERTS

x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
weights, ids = torch.rand(TOKENS, experts, device="cuda").softmax(1).topk(TOP_K)
# Expert e multiplies by e + 1.
gains = torch.arange(1, experts + 1, dtype=torch.bfloat16, device="cuda")

size = Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, ranks, experts)
with Buffer(dist.group.WORLD, num_rdma_bytes=size) as buffer:
    # The first `counts[e]` rows of `rows[e]` are the tokens of this rank's expert e.
    rows, counts, handle = buffer.low_latency_dispatch(x, ids, TOKENS, experts, use_fp8=False)[:3]
    results = rows * gains.chunk(ranks)[rank].view(-1, 1, 1)
    sums = buffer.low_latency_combine(results, ids, weights, handle)[0]

    torch.testing.assert_close(sums, (x[:, None] * gains[ids, None] * weights[..., None]).sum(1).bfloat16())
    print(f"rank {rank}: its experts had {counts.tolist()} tokens, by {buffer.path((rank + 1) % ranks)}\n", end="")
dist.destroy_process_group()
