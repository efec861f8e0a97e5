"""What `peal.ep` must do, on the CPU under pytest, and on the GPU as a plain program.

Usage: ep_cases.py PATH RANKS,... [exact] [faults] [random]. The ranks are threads, or under torchrun RANKS is 0.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
from ep_ranks import IS_ON_GPU, Rank, download, run_threads, upload, wait
from ep_reference import FORMATS, Step, from_bf16
from support import raises

import peal

if IS_ON_GPU:
    import torch


def every_format_equals_the_reference(rank):
    with rank.open(Step(rank.size, most=40, hidden=1152, local_experts=18)):
        for form in FORMATS:
            rank.make(Step(rank.size, 1, hidden=128, local_experts=1, top_k=1, form=form))
            rank.make(Step(rank.size, 2, hidden=1152, form=form, tokens=6), zero_copy=True)
            rank.make(Step(rank.size, 3, most=5, local_experts=18, top_k=16, form=form))
        # Several batches for one block, and more blocks than tokens.
        rank.buffer.blocks = 1 if rank.number == 0 else 7
        rank.make(Step(rank.size, 4, most=40, hidden=128, tokens=40))
        rank.make(Step(rank.size, 5))


def uneven_routing_is_exact(rank):
    with rank.open(Step(rank.size)):
        for routing in ["same", "idle rank", "padded", "repeated"]:
            for form in ["bf16", "fp8"]:
                rank.make(Step(rank.size, routing=routing, form=form, tokens=6))
        rank.make(Step(rank.size, tokens=0))


def two_results_are_alive_at_once(rank):
    first, second = Step(rank.size, 1, tokens=6), Step(rank.size, 2, form="bf16", tokens=5)
    other = torch.cuda.Stream() if IS_ON_GPU else None
    with rank.open(first):
        for is_reversed in [False, True]:
            sent = [rank.dispatch(step, return_recv_hook=True) for step in (first, second)][:: -1 if is_reversed else 1]
            with torch.cuda.stream(other) if IS_ON_GPU and is_reversed else contextlib.nullcontext():
                for it in sent:
                    it.hook()
            results, out = [rank.run_experts(it) for it in sent], upload(np.ones((len(sent[0].ids), 256), np.uint16))
            sums, _, hook = rank.combine(sent[0], results[0], out=out, return_recv_hook=True, zero_copy=True)
            later, event, no_hook = rank.combine(sent[1], results[1], async_finish=True, zero_copy=True)
            hook(), event.current_stream_wait()
            assert sums is out and no_hook is None
            rank.check(sent[0].step, sums), rank.check(sent[1].step, later)


def random_steps_with_delays_stay_exact(rank, steps=1000):
    own, shared = np.random.default_rng([7, rank.number]), np.random.default_rng(7)

    def dawdle():
        if own.random() < 0.1:
            time.sleep(own.random() * 0.003)

    with rank.open(Step(rank.size, most=4, hidden=128)):
        earlier = None
        for seed in range(steps):
            form, routing = str(shared.choice([*FORMATS])), str(shared.choice(["random", "padded", "same"]))
            dawdle()
            sent = rank.dispatch(Step(rank.size, seed, 4, 128, form=form, routing=routing), return_recv_hook=True)
            if earlier:
                earlier[2]()
                rank.check(*earlier[:2])
            dawdle(), sent.hook(), dawdle()
            sums, _, hook = rank.combine(
                sent, rank.run_experts(sent), return_recv_hook=True, zero_copy=own.random() < 0.3
            )
            earlier = (sent.step, sums, hook)
            if own.random() < 0.5:
                hook()
        hook()
        rank.check(sent.step, sums)


_capturing = threading.Lock()


def batch_sizes_share_a_buffer_in_any_order(rank):
    """On a GPU each is a pair of graphs, between which the experts run. They outlast joining again."""
    steps, made = [Step(rank.size, tokens=tokens) for tokens in (1, 3, 6)], []
    with rank.open(steps[0]):
        for step in steps if IS_ON_GPU else []:
            given, results = (
                [*map(upload, step.inputs(rank.number)[:3])],
                upload(np.zeros((3, 6 * rank.size, 256), np.uint16)),
            )
            graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
            rank.barrier()
            with _capturing:
                graphs[0].capture_begin(capture_error_mode="thread_local")
                (sent := rank.dispatch(step, given, return_recv_hook=True)).hook()
                graphs[0].capture_end()
                graphs[1].capture_begin(capture_error_mode="thread_local")
                sums = rank.combine(sent, results)[0]
                graphs[1].capture_end()
            rank.barrier()
            made.append((given, sent, results, sums, graphs))
        for seed, nth in enumerate(np.random.default_rng(rank.number).integers(3, size=12)):
            if seed == 6:
                rank.barrier(), rank.buffer.rejoin(**rank.launcher)
            # The ranks replay different graphs in one step.
            tokens = tuple(
                steps[np.random.default_rng(it).integers(3, size=12)[seed]].tokens for it in range(rank.size)
            )
            step = Step(rank.size, seed, tokens=tokens)
            if not IS_ON_GPU:
                rank.make(step)
                continue
            given, sent, results, sums, graphs = made[nth]
            for tensor, array in zip(given, step.inputs(rank.number), strict=False):
                tensor.copy_(upload(array))
            sent.step = step
            graphs[0].replay()
            results.copy_(rank.run_experts(sent))
            graphs[1].replay()
            rank.check(step, sums)


def too_many_tokens_are_refused_and_nothing_is_sent(rank):
    step = Step(rank.size)
    with rank.open(step):
        if rank.number == 0:
            with raises(peal.OutOfRangeError, "7 tokens, and the agreed maximum is 6"):
                rank.dispatch(step._replace(tokens=7))
            with raises(peal.OutOfRangeError, "hidden size 384 among 9 experts need a buffer of"):
                rank.dispatch(step._replace(hidden=384))
        rank.make(step)


def an_id_out_of_range_is_named_and_goes_nowhere(rank):
    step = Step(rank.size, routing="padded", tokens=6)
    x, ids, weights, _ = step.inputs(rank.number)
    with rank.open(step):
        for bad in [step.experts, -2, 1 << 30]:
            wrong = ids.copy()
            wrong[3, 1] = bad if rank.number == 0 else -1
            sent = rank.dispatch(step, [*map(upload, (x, wrong, weights))], return_recv_hook=True)
            with (
                raises(peal.OutOfRangeError, f"token 3 has the expert id {bad}")
                if rank.number == 0
                else contextlib.nullcontext()
            ):
                sent.hook(), wait(), rank.buffer.check()
            sums = download(rank.combine(sent, rank.run_experts(sent))[0], np.uint16).copy()
            assert np.isnan(from_bf16(sums[3])).all() == (rank.number == 0)
            sums[3] = 0
            step.check_sums(rank.number, sums)


def ranks_that_disagree_are_told_and_can_start_again(rank):
    step = Step(rank.size, tokens=6)
    with raises(peal.InvalidArgumentError, "disagrees: its buffer has"):
        rank.open(step._replace(most=6 + rank.number))
    changes = {
        "hidden size": {"hidden": 128},
        "maximum of tokens": {"most": 5, "tokens": 5},
        "experts": {"local_experts": 2},
        "a BF16 dispatch": {"form": "bf16"},
    }
    with rank.open(step):
        for words, change in changes.items():
            with raises(peal.InvalidArgumentError, words):
                rank.dispatch(step._replace(**change) if rank.number == 0 else step), wait(), rank.buffer.check()
            assert rank.masks() == [int((rank.number == 0) != (it == 0)) for it in range(rank.size)]
            rank.barrier()
            rank.buffer.low_latency_clean_mask_buffer()
            rank.make(step)


def a_masked_rank_is_left_out_and_can_be_taken_back(rank):
    step, last = Step(rank.size, tokens=6), rank.size - 1
    others = [*range(last)] if rank.number == last else [last]
    with rank.open(step, enable_shrink=True):
        for is_masked in [True, False]:
            for other in others:
                rank.buffer.low_latency_update_mask_buffer(other, is_masked)
            rank.make(step, others if is_masked else ())
            assert rank.masks() == [int(is_masked and it in others) for it in range(rank.size)]


def a_stalled_rank_is_masked_in_time_and_counted(rank):
    step, last = Step(rank.size, tokens=6), rank.size - 1
    with rank.open(step, enable_shrink=True, timeout=1):
        rank.make(step), rank.barrier()
        started = time.monotonic()
        if rank.number != last:
            rank.make(step, [last])
            assert 2 <= time.monotonic() - started < 8 and rank.masks() == [0] * last + [1]
            waited = rank.read(rank.buffer.query_wait_times, np.int64)
            assert waited[last] == max(waited) > 1e9, waited
            rank.make(step._replace(seed=1), [last])
        rank.barrier()
        rank.buffer.low_latency_clean_mask_buffer()
        rank.make(step._replace(seed=2))


def without_shrink_a_lost_rank_is_an_error_and_its_sums_are_nan(rank):
    step, last = Step(rank.size, tokens=6, top_k=3 * min(rank.size, 5)), rank.size - 1
    with rank.open(step, timeout=1):
        sent = rank.dispatch(step)
        results = rank.run_experts(sent)
        if rank.number != last:
            sums, _, hook = rank.combine(sent, results, return_recv_hook=True)
            with raises(peal.TimedOutError, f"rank {last} did not answer in time"):
                hook(), wait(), rank.buffer.check()
            needs_it = (step.inputs(rank.number)[1] // 3 == last).any(1)
            assert needs_it.any() and (np.isnan(from_bf16(download(sums, np.uint16))).all(1) == needs_it).all()
            with raises(peal.PeerLostError, f"lacks a result of rank {last}"):
                rank.combine(sent, results), wait(), rank.buffer.check()
        rank.barrier()


def a_rank_that_ends_its_buffer_is_named(rank):
    step, last = Step(rank.size), rank.size - 1
    with rank.open(step):
        rank.make(step), rank.barrier()
        if rank.number == last:
            rank.buffer.destroy()
        rank.barrier()
        if rank.number != last:
            with raises(peal.PeerLostError, f"rank {last}"):
                rank.dispatch(step), wait(), rank.buffer.check()
        rank.barrier()


def _child(number, size, path, role):
    """A rank in a process of its own, whose parent makes its all-gathers."""

    def gather(mine):
        pickle.dump(mine, sys.stdout.buffer), sys.stdout.buffer.flush()
        return pickle.load(sys.stdin.buffer)

    rank, step = Rank(number, size, gather, path), Step(size, tokens=6)
    with rank.open(step, enable_shrink=True):
        rank.make(step)
        if role == "victim":
            rank.run_experts(rank.dispatch(step._replace(seed=1))), rank.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        rank.barrier()


def _run_child(rank, role):
    words = [sys.executable, "-c", f"import ep_cases; ep_cases._child{(rank.number, rank.size, rank.path, role)}"]
    folders = os.pathsep.join([os.path.dirname(__file__), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    child = subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, "PYTHONPATH": folders}
    )
    with child, contextlib.suppress(EOFError):
        while True:
            pickle.dump(rank.gather(pickle.load(child.stdout)), child.stdin), child.stdin.flush()
    return child.returncode


def a_rank_dies_in_mid_step_and_is_replaced(rank):
    step, last = Step(rank.size, tokens=6), rank.size - 1
    if rank.number == last:
        assert _run_child(rank, "victim") == -signal.SIGKILL and _run_child(rank, "replacement") == 0
        return
    with rank.open(step, enable_shrink=True):
        rank.make(step)
        results = rank.run_experts(sent := rank.dispatch(step._replace(seed=1)))
        rank.barrier()
        started = time.monotonic()
        rank.check(sent.step, rank.combine(sent, results)[0], [last])
        # Its end is noticed, so the deadline of 20 s is not waited out.
        assert time.monotonic() - started < 10 and rank.masks() == [0] * last + [1]
        rank.make(step._replace(seed=2), [last])
        rank.buffer.rejoin(**rank.launcher)
        rank.make(step), rank.barrier()
        assert rank.masks() == [0] * rank.size


EXACT = [
    every_format_equals_the_reference,
    uneven_routing_is_exact,
    two_results_are_alive_at_once,
    batch_sizes_share_a_buffer_in_any_order,
]
FAULTS = [
    too_many_tokens_are_refused_and_nothing_is_sent,
    an_id_out_of_range_is_named_and_goes_nowhere,
    ranks_that_disagree_are_told_and_can_start_again,
    a_masked_rank_is_left_out_and_can_be_taken_back,
    a_stalled_rank_is_masked_in_time_and_counted,
    without_shrink_a_lost_rank_is_an_error_and_its_sums_are_nan,
    a_rank_that_ends_its_buffer_is_named,
    a_rank_dies_in_mid_step_and_is_replaced,
]
GROUPS = {"exact": EXACT, "faults": FAULTS, "random": [random_steps_with_delays_stay_exact]}


def main(path, sizes, *groups):
    # Streams that share a hardware queue run in turn, so a waiting rank could hold back the one that it waits for.
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32", PEAL_LISTEN="127.0.0.1")
    if sizes == "0":
        torch.distributed.init_process_group("gloo")
        world = torch.distributed.group.WORLD
        torch.cuda.set_stream(torch.cuda.Stream())
    for size, case in [(size, case) for size in sizes.split(",") for group in groups for case in GROUPS[group]]:
        started = time.monotonic()
        if size == "0":
            case(Rank(world.rank(), world.size(), lambda _: torch.distributed.barrier(), path, world))
        else:
            run_threads(case, int(size), path)
        print(f"ok {path} {size} {case.__name__} ({time.monotonic() - started:.1f} s)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
