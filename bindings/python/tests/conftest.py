import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import peal

os.environ.update(PEAL_DEVICE="cpu", PEAL_LISTEN="127.0.0.1", UCX_TLS="tcp", UCX_NET_DEVICES="lo")

PATHS = {"mapped": {}, "loopback": {"mapped": False}, "tcp": {"mapped": False, "loopback": False}}


@pytest.fixture(params=PATHS)
def pair(request):
    """A sender that has imported 64 KiB of data and some signals from a receiver, on each path."""
    settings = {"verbs": False, "mlx5": False, **PATHS[request.param]}
    with peal.Context(name="receiver", **settings) as receiver, peal.Context(name="sender", **settings) as sender:
        data, signals, connection = receiver.alloc(1 << 16), receiver.alloc(64), sender.connect(receiver.address)
        to_data, to_signals = connection.import_key(data.key), connection.import_key(signals.key)
        assert to_data.path == request.param
        yield SimpleNamespace(**locals(), path=request.param)


@pytest.fixture
def python():
    """Starts a program with pipes, and ends it with the test."""
    started = []

    def start(*arguments, **environment):
        words = ["-c", textwrap.dedent(arguments[0]), *arguments[1:]] if "\n" in str(arguments[0]) else arguments
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(
            subprocess.Popen([sys.executable, *words], text=True, env={**os.environ, **environment}, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def target(python):
    """Another process that offers 64 MiB by TCP, and prints their sum whenever it is sent a line."""
    process = python(
        """
        import sys, numpy, peal
        context = peal.Context(name="target", mapped=False, verbs=False, mlx5=False)
        region = context.register(array := numpy.zeros(64 << 20, numpy.uint8))
        print(context.address.hex(), region.key.hex(), flush=True)
        for _ in sys.stdin:
            print(array.sum(), flush=True)
        """
    )
    address, key = map(bytes.fromhex, process.stdout.readline().split())

    def total():
        print(file=process.stdin, flush=True)
        return int(process.stdout.readline())

    return SimpleNamespace(process=process, address=address, key=key, total=total)
