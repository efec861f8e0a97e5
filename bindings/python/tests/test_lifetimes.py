"""Dropping, forking, exiting and Ctrl-C, with work in flight."""

import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import peal

SIZE = 64 << 20


def connect(target):
    return peal.Context().connect(target.address).import_key(target.key)


def test_a_put_is_delivered_when_all_is_dropped_under_it(target):
    remote, tensor = connect(target), np.ones(SIZE, np.uint8)
    alive, region = weakref.ref(tensor), remote.context.register(tensor)
    target.process.send_signal(signal.SIGSTOP)
    assert not remote.put(region).done()
    # This thread can resume the peer only if dropping lets go of the GIL.
    threading.Timer(0.2, target.process.send_signal, [signal.SIGCONT]).start()
    del tensor, region, remote
    assert (alive(), target.total()) == (None, SIZE)


def test_a_target_that_is_dropped_in_mid_transfer_takes_no_more_bytes():
    settings = {"mapped": False, "loopback": False}
    receiver, sender, tensor = peal.Context(**settings), peal.Context(**settings), np.zeros(SIZE, np.uint8)
    region = receiver.register(tensor)
    remote, source = sender.connect(receiver.address).import_key(region.key), sender.register(np.ones(SIZE, np.uint8))
    requests = [remote.put(source) for _ in range(20)]
    del region, receiver
    tensor[:] = 0
    with pytest.raises(peal.Error):
        requests[-1].wait()
    assert not tensor.any()


@pytest.mark.parametrize("ending", ["", "raise SystemExit", "threading.Thread(target=wait, daemon=True).start()"])
def test_leaving_the_interpreter_delivers_what_is_in_flight(target, python, ending):
    sender = python(
        f"""
        import math, threading, numpy, peal
        remote = peal.Context().connect({target.address}).import_key({target.key})
        region = remote.context.register(numpy.ones({SIZE}, numpy.uint8))
        wait = lambda: remote.context.alloc(8).wait_signal(1, timeout=math.inf)
        request = remote.put(region)
        {ending}
        """
    )
    assert (sender.wait(30), target.total()) == (0, SIZE)


def test_a_forked_child_disturbs_nothing(target, python):
    sender = python(
        f"""
        import gc, os, sys, numpy, peal
        remote = peal.Context().connect({target.address}).import_key({target.key})
        region = remote.context.register(numpy.ones({SIZE}, numpy.uint8))
        for drops in (True, False):
            request = remote.put(region)
            if (child := os.fork()) == 0:
                try:
                    remote.put(region)
                except peal.Error as error:
                    print(error, flush=True)
                if drops:
                    remote.context.close()
                    del remote, region, request
                    gc.collect()
                peal.Context().alloc(8)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            request.wait()
        """
    )
    output, errors = sender.communicate(timeout=30)
    assert (sender.returncode, output.count("fork"), target.total()) == (0, 2, SIZE), errors


@pytest.mark.parametrize(
    "call",
    [
        lambda remote, region: region.wait_signal(1, timeout=60),
        lambda remote, region: (remote.put(region), remote.connection.flush(timeout=60)),
        lambda remote, region: remote.get(region).wait(60),
        lambda remote, region: remote.fetch_add(0),
        lambda remote, region: (remote.put(region), remote.connection.close()),
    ],
)
def test_a_call_that_waits_for_a_stopped_peer_answers_ctrl_c(target, call):
    remote = peal.Context(timeout=60).connect(target.address).import_key(target.key)
    region = remote.context.alloc(4096)
    target.process.send_signal(signal.SIGSTOP)
    os.waitpid(target.process.pid, os.WUNTRACED)
    # A shell starts a background job with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        call(remote, region)
    assert time.monotonic() - started < 30
    target.process.send_signal(signal.SIGCONT)
    remote.context.close()


def test_a_killed_peer_fails_its_requests(target):
    remote = connect(target)
    target.process.send_signal(signal.SIGSTOP)
    request = remote.get(remote.context.alloc(SIZE))
    target.process.kill()
    with pytest.raises(peal.PeerLostError, match="target"):
        request.wait()


def test_closing_a_context_leaves_no_thread_and_no_file():
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    before = held()
    with peal.Context(mapped=False) as context:
        region = context.alloc(64)
        remote = context.connect(context.address).import_key(region.key)
        pages = peal.PreparedList((remote, 0, 8))
        assert len(pages) == 1 and held() > before
    # The thread that closed it may still be on its way out.
    deadline = time.monotonic() + 10
    while (after := held()) > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert after[0] <= before[0] and after[1] <= before[1]
