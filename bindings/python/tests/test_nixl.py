"""Each test runs on NIXL's own wheel, by UCX over loopback TCP, and on `peal.nixl`."""

import importlib
import multiprocessing
import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

import peal.nixl

PAGES, WORDS = 256, 1024
PAGE = 8 * WORDS
MODULES = {"nixl": ("nixl_cu13._api", "nixl_cu13._bindings"), "peal": ("peal.nixl", "peal.nixl")}


def pattern(first):
    return np.arange(first, first + PAGES * WORDS).reshape(PAGES, WORDS)


def start(library, name, pool):
    api = importlib.import_module(MODULES[library][0])
    agent = api.nixl_agent(name, api.nixl_agent_config(capture_telemetry=True, backends=["UCX"]))
    descs = agent.get_reg_descs([(half.ctypes.data, half.nbytes, 0, "") for half in np.split(pool, 2)], "DRAM")
    assert agent.register_memory(descs)
    return agent, descs


def serve(library, pipe):
    pool = pattern(10**6)
    agent, _ = start(library, "target", pool)
    pipe.send((agent.get_agent_metadata(), pool.ctypes.data))
    agent.add_remote_agent(pipe.recv())
    while True:
        pipe.send(eval(pipe.recv(), {"agent": agent, "pool": pool, "notifs": notifs}))


def notifs(agent, count):
    found, deadline = {}, time.monotonic() + 20
    while sum(map(len, found.values())) < count and time.monotonic() < deadline:
        for sender, messages in agent.get_new_notifs().items():
            found.setdefault(sender, []).extend(messages)
    return found


def finish(agent, handle):
    deadline = time.monotonic() + 20
    while (state := agent.check_xfer_state(handle)) == "PROC" and time.monotonic() < deadline:
        time.sleep(0.001)
    return state


def pages(address, indices=range(PAGES)):
    return [(address + index * PAGE, PAGE, 0) for index in indices]


@pytest.fixture(params=MODULES)
def ends(request):
    spawn, pool = multiprocessing.get_context("spawn"), pattern(0)
    pipe, theirs = spawn.Pipe()
    (process := spawn.Process(target=serve, args=(request.param, theirs))).start()
    theirs.close()
    try:
        (agent, descs), (metadata, address) = start(request.param, "initiator", pool), pipe.recv()
        pipe.send(agent.get_agent_metadata())
        name = agent.add_remote_agent(metadata)
        local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", agent.get_xfer_descs(pages(pool.ctypes.data), "DRAM"))
        remote = agent.prep_xfer_dlist(name, np.array(pages(address), np.uint64), "DRAM")
        errors = importlib.import_module(MODULES[request.param][1])

        def ask(expression):
            pipe.send(expression)
            return pipe.recv()

        yield SimpleNamespace(**locals())
    finally:
        process.kill()
        process.join()


def test_a_read_fetches_its_pages_and_then_notifies(ends):
    handle = ends.agent.make_prepped_xfer("READ", ends.local, [3, 200], ends.remote, np.array([255, 0], np.int32), b"r")
    assert ends.agent.transfer(handle) in ("PROC", "DONE") and finish(ends.agent, handle) == "DONE"
    expected = pattern(0)
    expected[[3, 200]] = pattern(10**6)[[255, 0]]
    assert np.array_equal(ends.pool, expected)
    assert ends.ask("notifs(agent, 1)") == {"initiator": [b"r"]}
    telemetry = ends.agent.get_xfer_telemetry(handle)
    assert (telemetry.totalBytes, telemetry.descCount) == (2 * PAGE, 2)
    assert telemetry.xferDuration >= telemetry.postDuration >= 0
    ends.agent.release_xfer_handle(handle)
    ends.agent.release_dlist_handle(ends.remote)


def test_a_write_has_arrived_when_it_is_done_and_can_be_repeated(ends):
    here, there = (
        ends.agent.get_xfer_descs(it, "DRAM")
        for it in (pages(ends.pool.ctypes.data, [1, 130]), pages(ends.address, [7, 2]))
    )
    handle = ends.agent.initialize_xfer("WRITE", here, there, "target")
    for message in (b"", b"again"):
        ends.pool += 1
        ends.agent.transfer(handle, message)
        assert finish(ends.agent, handle) == "DONE"
        assert np.array_equal(ends.ask("pool[[7, 2, 3]]"), [*ends.pool[[1, 130]], pattern(10**6)[3]])
    assert ends.ask("notifs(agent, 1)") == {"initiator": [b"again"]}


def test_a_strided_row_stands_for_its_pages(ends):
    rows = np.array([(ends.address + PAGE, PAGE, 0, 2 * PAGE, 3), (ends.address, PAGE, 0, PAGE, 1)], np.uint64)
    odd = ends.agent.prep_xfer_dlist("target", rows, "DRAM")
    ends.agent.transfer(handle := ends.agent.make_prepped_xfer("READ", ends.local, [0, 1], odd, [2, 3]))
    assert finish(ends.agent, handle) == "DONE"
    assert np.array_equal(ends.pool[:2], pattern(10**6)[[5, 0]])


def test_several_transfers_are_in_flight_at_once(ends):
    shares = np.random.default_rng(0).permutation(PAGES).reshape(16, -1).tolist()
    make = ends.agent.make_prepped_xfer
    handles = [
        make(["READ", "WRITE"][n % 2], ends.local, it, ends.remote, it, b"%d" % n) for n, it in enumerate(shares)
    ]
    for handle in handles:
        ends.agent.transfer(handle)
    assert {finish(ends.agent, handle) for handle in handles} == {"DONE"}
    assert sorted(map(int, ends.ask("notifs(agent, 16)")["initiator"])) == list(range(16))
    expected = pattern(0)
    expected[shares[::2]] = pattern(10**6)[shares[::2]]
    assert np.array_equal(ends.pool, expected) and np.array_equal(ends.ask("pool"), expected)


def test_notifications_go_both_ways_in_order(ends):
    messages = [b"%d" % n * 1000 for n in range(300)]
    for message in messages:
        ends.agent.send_notif(ends.name, message)
    assert ends.ask("notifs(agent, 300)") == {"initiator": messages}
    ends.ask("agent.send_notif('initiator', 'text')")
    ends.agent.send_notif("initiator", b"\0self")
    assert notifs(ends.agent, 2) == {"target": [b"text"], "initiator": [b"\0self"]}


def test_agents_are_added_again_and_removed(ends):
    assert ends.name == ends.agent.add_remote_agent(ends.metadata) == b"target"
    assert ends.agent.check_remote_metadata("target") and not ends.agent.check_remote_metadata("nobody")
    assert not ends.agent.check_remote_metadata(
        "target", ends.agent.get_xfer_descs(pages(ends.address, [PAGES]), "DRAM")
    )
    ends.agent.remove_remote_agent("target")
    assert not ends.agent.check_remote_metadata("target")
    with pytest.raises(ends.errors.nixlNotFoundError):
        ends.agent.send_notif("target", b"")


def test_mistakes_raise_the_same_errors(ends):
    agent, errors = ends.agent, ends.errors
    with pytest.raises(errors.nixlMismatchError):
        agent.add_remote_agent(b"not metadata")
    with pytest.raises(errors.nixlNotFoundError):
        agent.prep_xfer_dlist("target", [(ends.address + PAGES * PAGE - 8, 16, 0)], "DRAM")
    for here, there in [([0], [PAGES]), ([0, 1], [0]), ([], [])]:
        with pytest.raises(errors.nixlInvalidParamError):
            agent.make_prepped_xfer("READ", ends.local, here, ends.remote, there)
    with pytest.raises(errors.nixlNotPostedError):
        agent.check_xfer_state(agent.make_prepped_xfer("READ", ends.local, [0], ends.remote, [0]))
    agent.release_dlist_handle(ends.local)
    agent.deregister_memory(ends.descs)
    with pytest.raises(errors.nixlNotFoundError):
        agent.prep_xfer_dlist("NIXL_INIT_AGENT", pages(ends.pool.ctypes.data), "DRAM")


def test_a_peer_that_dies_fails_its_transfer(ends):
    first, second = (ends.agent.make_prepped_xfer("READ", ends.local, [n], ends.remote, [n]) for n in range(2))
    ends.agent.transfer(first)
    assert finish(ends.agent, first) == "DONE"
    os.kill(ends.process.pid, signal.SIGSTOP)
    os.waitpid(ends.process.pid, os.WUNTRACED)
    assert ends.agent.transfer(second) == "PROC"
    ends.process.kill()
    with pytest.raises(ends.errors.nixlRemoteDisconnectError):
        finish(ends.agent, second)


def test_what_peal_cannot_honour_is_named():
    agent = peal.nixl.nixl_agent("alone")
    agent.create_backend("LIBFABRIC", {"num_threads": "8"})
    assert "LIBFABRIC" in agent.get_plugin_list()
    for call, name in [
        (lambda: peal.nixl.nixl_agent_config(enable_listen_thread=True), "enable_listen_thread"),
        (lambda: agent.register_memory([(0, 8, 3, "")], "FILE"), "mem_type 'FILE'"),
    ]:
        with pytest.raises(peal.nixl.nixlNotSupportedError, match=name):
            call()


def test_a_lost_agent_is_reported_and_can_be_added_again():
    ours, theirs = peal.nixl.nixl_agent("ours"), peal.nixl.nixl_agent("theirs")
    ours.deregister_memory(ours.register_memory([(0, 0, 0, "")], "DRAM"))
    ours.add_remote_agent(theirs.get_agent_metadata())
    del theirs
    deadline = time.monotonic() + 20
    while ours.check_remote_metadata("theirs") and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not ours.check_remote_metadata("theirs")
    theirs = peal.nixl.nixl_agent("theirs")
    ours.send_notif(ours.add_remote_agent(theirs.get_agent_metadata()), b"back")
    assert notifs(theirs, 1) == {"ours": [b"back"]}
