"""Checks with PyTorch and CuPy that need a GPU. It is a plain program, so that a node needs no pytest."""

import gc
import sys
import traceback

import numpy as np
import torch
from support import raises

import peal

PATHS = {"mapped": {}, "tcp": {"mapped": False, "loopback": False, "verbs": False, "mlx5": False}}


def puts_and_gets_follow_the_current_stream(sender, theirs, remote):
    ours, stream = torch.zeros(1 << 18, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
    with sender.register(ours), torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        ours.fill_(3)
        remote.put(ours[: 1 << 17])
        remote.connection.flush()
        ours.zero_()
        remote.get(ours[8:24], (2 << 17) - 16)
        seen = ours[:32].tolist()
    assert seen == [0] * 8 + [3] * 8 + [0] * 16, seen
    assert theirs.view(torch.bfloat16).float().sum() == 3 << 17


def a_graph_reads_new_indices_on_each_replay(sender, theirs, remote):
    pages = torch.arange(8, dtype=torch.int32, device="cuda").repeat_interleave(1024)
    lists = [peal.PreparedList((it, np.arange(8) * 4096, 4096)) for it in (remote, sender.register(pages))]
    to, origin = torch.tensor([[0, 1], [0, 0]], dtype=torch.int32, device="cuda")
    with raises(TypeError, "int32 or uint32, not int64"):
        lists[0].transfer(to.long(), lists[1], origin)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lists[0].transfer(to, lists[1], origin)
        remote.connection.flush()
    # The graph keeps what it names.
    del lists, pages
    gc.collect()
    for wanted in ([5, 2], [7, 1]):
        origin.copy_(torch.tensor(wanted))
        graph.replay()
        sender.synchronize()
        assert theirs[:2048].tolist() == [wanted[0]] * 1024 + [wanted[1]] * 1024


def a_hosts_list_follows_the_stream(sender, theirs, remote):
    ours = torch.zeros(2048, dtype=torch.int32, device="cuda")
    region = sender.register(ours)
    torch.cuda._sleep(20_000_000)
    ours.fill_(9)
    remote.put_list(region, torch.tensor([0, 8192]), [0, 4096], 4096, notification=b"").wait()
    assert theirs.sum() == 9 * 2048 and theirs[2048] == 9


def a_tensor_that_is_dropped_under_a_queued_put_still_arrives(sender, theirs, remote):
    region = sender.register(torch.ones_like(theirs))
    torch.cuda._sleep(50_000_000)
    remote.put(region)
    remote.connection.flush()
    del region
    torch.full_like(theirs, 2)
    sender.synchronize()
    assert bool((theirs == 1).all())


def a_failure_on_a_stream_is_raised_with_its_diagnosis(sender, theirs, remote):
    flag = sender.alloc(8)
    flag.wait_signal(41, timeout=0.01)
    with raises(peal.TimedOutError, "41"):
        sender.synchronize()


def bad_tensors_are_refused(sender, theirs, remote):
    with raises(ValueError, "not contiguous"):
        remote.put(theirs[::2])
    with raises(ValueError, "another device"), peal.Context("cpu") as on_cpu:
        on_cpu.register(theirs)


def memory_is_a_tensor_and_a_handle_suits_cupy(sender, theirs, remote):
    import cupy

    region = sender.alloc(64)
    region.tensor(torch.int32)[:] = 6
    source = """#define PEAL_OPS PEAL_OPS_RMA
        #include <peal.h>
        extern "C" __global__ void send(const peal_remote_t *dst, const peal_local_t *src, peal_status_t *status) {
            *status = peal_put(*dst, 0, *src, 0, 64, 0, 0);
        }"""
    status = cupy.full(1, -1, np.int32)
    kernel = cupy.RawKernel(source, "send", options=(f"-I{peal.include_dir()}",))
    kernel((1,), (1,), (cupy.asarray(remote.handle), cupy.asarray(region.handle), status))
    remote.connection.flush()
    peal.check(status[0])
    remote.get(fetched := cupy.zeros(17, np.int32))
    assert fetched.tolist() == [*region.tensor(np.int32).tolist(), 0] == [6] * 16 + [0]
    if remote.path == "mapped":
        assert remote.tensor(torch.int32, 17).tolist() == [6] * 16 + [0]


def a_data_loader_forks_beside_a_context(sender, theirs, remote):
    assert sum(torch.utils.data.DataLoader(range(10), num_workers=1, multiprocessing_context="fork")) == 45
    remote.put(torch.full((4,), 5, dtype=torch.int32, device="cuda"))
    remote.connection.flush()
    assert theirs[:5].tolist() == [5, 5, 5, 5, 0]


CASES = [
    puts_and_gets_follow_the_current_stream,
    a_graph_reads_new_indices_on_each_replay,
    a_hosts_list_follows_the_stream,
    a_tensor_that_is_dropped_under_a_queued_put_still_arrives,
    a_failure_on_a_stream_is_raised_with_its_diagnosis,
    bad_tensors_are_refused,
    memory_is_a_tensor_and_a_handle_suits_cupy,
    a_data_loader_forks_beside_a_context,
]


def main():
    failures, theirs = 0, torch.zeros(1 << 20, dtype=torch.int32, device="cuda")
    for path, settings in PATHS.items():
        with peal.Context(**settings) as receiver, peal.Context(**settings) as sender:
            region = receiver.register(theirs)
            remote = sender.connect(receiver.address).import_key(region.key)
            assert remote.path == path
            for case in CASES:
                theirs.zero_(), torch.cuda.synchronize()
                try:
                    case(sender, theirs, remote)
                    print(f"ok {path} {case.__name__}", flush=True)
                except Exception:
                    failures += 1
                    print(f"FAILED {path} {case.__name__}\n{traceback.format_exc()}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
