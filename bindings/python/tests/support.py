"""What the tests share with the plain programs for a GPU's node, which may have no pytest."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} about {words!r}")


def on_threads(work, size, timeout):
    """Runs `work(rank, all_gather)` on a thread for each rank, and gives the results."""
    parts, barrier = [b""] * size, threading.Barrier(size, timeout=timeout)

    def run(rank):
        def all_gather(mine):
            parts[rank] = mine
            barrier.wait()
            gathered = list(parts)
            barrier.wait()
            return gathered

        try:
            return work(rank, all_gather)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run, rank) for rank in range(size)]
    # One rank's failure makes others fail, so the likeliest cause is raised.
    if failures := [failure for future in futures if (failure := future.exception())]:
        raise min(
            failures, key=lambda it: (isinstance(it, threading.BrokenBarrierError), type(it) is not AssertionError)
        )
    return [future.result() for future in futures]
