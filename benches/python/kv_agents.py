"""Moves 1,024 scattered pages of 32 KiB between two processes, through NIXL's agent and through peal's.

It prints each one's bandwidth over loopback TCP, with the settings that suit it best, and under its default settings.
It needs NIXL's wheel `nixl-cu13`.
"""

import importlib
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE, POOL, PAGES, REPEATS = 32 << 10, 4096, 1024, 15
# Where there is a GPU, NIXL insists on `cuda_copy`, which host memory does not use.
UCX_TCP = {"UCX_TLS": "tcp,cuda_copy", "UCX_NET_DEVICES": "lo"}
RUNS: list[tuple[str, str, dict[str, str]]] = [
    ("tcp", "peal.nixl", {"PEAL_MAPPED": "no", "PEAL_LISTEN": "127.0.0.1"}),
    ("tcp", "nixl_cu13._api", UCX_TCP),
    # With these a page is one segment.
    ("tcp, long segments", "nixl_cu13._api", {**UCX_TCP, "UCX_TCP_TX_SEG_SIZE": "64k", "UCX_TCP_RX_SEG_SIZE": "1m"}),
    ("defaults", "peal.nixl", {}),
    ("defaults", "nixl_cu13._api", {}),
]


def start(module: str, name: str, words: NDArray[np.uint64]) -> Any:
    api = importlib.import_module(module)
    agent = api.nixl_agent(name, api.nixl_agent_config())
    agent.register_memory([(words.ctypes.data, words.nbytes, 0, "")], "DRAM")
    return agent


def pages_at(address: int) -> NDArray[np.uint64]:
    return np.array([(address + page * PAGE, PAGE, 0) for page in range(POOL)], np.uint64)


def pattern() -> NDArray[np.uint64]:
    return np.arange(POOL * PAGE // 8, dtype=np.uint64).reshape(POOL, -1)


def serve(module: str, pipe: Connection) -> None:
    pool = pattern()
    agent = start(module, "target", pool)
    pipe.send((agent.get_agent_metadata(), pool.ctypes.data))
    agent.add_remote_agent(pipe.recv())
    pipe.send(pool[pipe.recv()])
    pipe.recv()


def measure(module: str, settings: dict[str, str]) -> dict[str, float]:
    os.environ.update(settings)
    spawn, random = multiprocessing.get_context("spawn"), np.random.default_rng(1)
    pipe, theirs = spawn.Pipe()
    (target := spawn.Process(target=serve, args=(module, theirs), daemon=True)).start()
    pool = np.ones((POOL, PAGE // 8), np.uint64)
    agent, (metadata, address) = start(module, "initiator", pool), pipe.recv()
    pipe.send(agent.get_agent_metadata())
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", pages_at(pool.ctypes.data), "DRAM")
    remote = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), pages_at(address), "DRAM")

    rates: dict[str, list[float]] = {"READ": [], "WRITE": []}
    for operation, found in rates.items():
        for _ in range(REPEATS + 2):
            here, there = (random.permutation(POOL)[:PAGES].astype(np.int32) for _ in range(2))
            started = time.perf_counter()
            handle = agent.make_prepped_xfer(operation, local, here, remote, there)
            state = agent.transfer(handle)
            while state == "PROC":
                # Polling without a pause would take a core from the transfer.
                time.sleep(0.0002)
                state = agent.check_xfer_state(handle)
            found.append(PAGES * PAGE / (time.perf_counter() - started) / 1e9)
            agent.release_xfer_handle(handle)
        if operation == "WRITE":
            pipe.send(there)
        if not np.array_equal(pool[here], pattern()[there] if operation == "READ" else pipe.recv()):
            sys.exit(f"{module} moved wrong bytes in a {operation}")
    agent.remove_remote_agent("target")
    pipe.send(None)
    target.join()
    return {operation: statistics.median(found[2:]) for operation, found in rates.items()}


def main() -> None:
    for label, module, settings in RUNS:
        # Both libraries read their settings once, so each run has a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rates = process.submit(measure, module, settings).result()
        print(f"{module:16} {label:20}", *(f"{operation} {rate:5.2f} GB/s " for operation, rate in rates.items()))


if __name__ == "__main__":
    main()
