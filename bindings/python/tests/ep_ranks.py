"""Ranks for the tests of `peal.ep`: NumPy ones on the CPU, or PyTorch ones on the GPU."""

import contextlib
import os
from types import SimpleNamespace

import numpy as np
from ep_reference import FORMATS, expert_output
from support import on_threads

from peal.ep import Buffer

IS_ON_GPU = os.environ.get("PEAL_DEVICE") != "cpu"
if IS_ON_GPU:
    import torch
else:
    import ml_dtypes

QUEUED = {"mapped": False, "loopback": False, "verbs": False, "mlx5": False}
SETTINGS = {"mapped": {"verbs": False, "mlx5": False}, "tcp": QUEUED, "mlx5": {**QUEUED, "mlx5": True}}


def wait():
    if IS_ON_GPU:
        torch.cuda.current_stream().synchronize()


# Another thread's rank may be waiting for this one. So these launch no kernel, whose loading would wait for that rank,
# and queue no copy behind a kernel that waits, where it would hold up that rank's copies.
def upload(array):
    wait()
    if not IS_ON_GPU:
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
    is_bf16 = array.dtype == np.uint16
    return (torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.from_numpy(array)).cuda()


def download(tensor, dtype):
    wait()
    return tensor.cpu().view(torch.uint8).numpy().view(dtype) if IS_ON_GPU else tensor.view(dtype)


class Rank:
    def __init__(self, number, size, gather, path, group=None):
        self.number, self.size, self.gather, self.path = number, size, gather, path
        self.launcher = {"group": group} if group else {"group": gather, "rank": number, "size": size}

    def barrier(self):
        wait()
        self.gather(b"")

    def open(self, step, **options):
        hint = Buffer.get_low_latency_rdma_size_hint(step.most, step.hidden, self.size, step.experts)
        # In a mix, rank 0 neither maps nor is mapped.
        paths = [
            ("tcp" if 0 in (self.number, it) else "mapped") if self.path == "mixed" else self.path
            for it in range(self.size)
        ]
        self.buffer = Buffer(
            **self.launcher, **{"num_rdma_bytes": hint, "timeout": 10, **SETTINGS[paths[-1]], **options}
        )
        assert [self.buffer.path(rank) for rank in range(self.size)] == paths
        return self.buffer

    def read(self, query, dtype):
        query(numbers := upload(np.full(self.size, -1, dtype)))
        return download(numbers, dtype).tolist()

    def masks(self):
        return self.read(self.buffer.low_latency_query_mask_buffer, np.int32)

    def dispatch(self, step, given=None, **options):
        x, ids, weights = given or map(upload, step.inputs(self.number)[:3])
        results = self.buffer.low_latency_dispatch(x, ids, step.most, step.experts, **FORMATS[step.form], **options)
        names = ["tokens", "counts", "handle", "event", "hook"]
        return SimpleNamespace(step=step, ids=ids, weights=weights, **dict(zip(names, results, strict=True)))

    def run_experts(self, sent, lost=()):
        """Checks what a dispatch gave, and gives the experts' results, with NaN in the rows that are not valid."""
        step, shape = sent.step, (sent.step.local_experts, self.size * sent.step.most, sent.step.hidden)
        if step.form == "bf16":
            assert tuple(sent.tokens.shape) == shape and str(sent.tokens.dtype).endswith("bfloat16")
            rows = download(sent.tokens, np.uint8)
        else:
            values, scales = sent.tokens
            words, kind = (-(-step.hidden // 512), "int32") if step.form == "ue8m0" else (step.hidden // 128, "float32")
            assert tuple(values.shape) == shape and str(values.dtype).endswith("float8_e4m3fn")
            assert tuple(scales.shape) == (*shape[:2], words) and str(scales.dtype).endswith(kind)
            # Only a contiguous tensor can be seen as bytes, so this checks how they are stored.
            scales = download(scales.swapaxes(1, 2), np.uint8).view(np.uint32).swapaxes(1, 2)
            rows = np.concatenate([download(values, np.uint8), scales.copy().view(np.uint8)], 2)
        results = np.full(shape, 0x7FC0, np.uint16)
        for local, count in enumerate(download(sent.counts, np.int32)):
            expert, valid = self.number * step.local_experts + local, rows[local, :count]
            assert sorted(row.tobytes() for row in valid) == step.rows_of(expert, lost), (step, expert)
            results[local, :count] = expert_output(valid, expert, step.hidden, step.form)
        return upload(results)

    def combine(self, sent, results, **options):
        if options.get("zero_copy"):
            room = self.buffer.get_next_low_latency_combine_buffer(sent.handle)
            wait()
            room[:], results = results, None
        return self.buffer.low_latency_combine(results, sent.ids, sent.weights, sent.handle, **options)

    def check(self, step, sums, lost=()):
        step.check_sums(self.number, download(sums, np.uint16) if len(sums) else np.zeros(sums.shape, np.uint16), lost)
        self.buffer.check()

    def make(self, step, lost=(), **options):
        sent = self.dispatch(step)
        self.check(step, self.combine(sent, self.run_experts(sent, lost), **options)[0], lost)


def run_threads(work, size, path):
    def run(number, gather):
        with torch.cuda.stream(torch.cuda.Stream()) if IS_ON_GPU else contextlib.nullcontext():
            work(Rank(number, size, gather, path))

    on_threads(run, size, timeout=100)
