"""The decode side of a KV transfer: it pulls each request's pages from prefill.py, all at once, and checks them."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import peal

PAGES = 1024


def main(path: Path) -> int:
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    offer = json.loads(path.read_text())
    page_bytes = offer["page_bytes"]
    cache = np.zeros((PAGES, page_bytes // 4), np.uint32)

    with peal.Context(name="decode") as context:
        remote = context.connect(bytes.fromhex(offer["address"])).import_key(bytes.fromhex(offer["key"]))
        # Both caches are described once. A transfer then only names pages.
        theirs = peal.PreparedList((remote, np.arange(0, remote.nbytes, page_bytes), page_bytes))
        ours = peal.PreparedList((context.register(cache), np.arange(PAGES) * page_bytes, page_bytes))

        free, pulls = np.random.default_rng().permutation(PAGES), {}
        for nth, (name, sources) in enumerate(offer["requests"].items()):
            pages, free = free[: len(sources)], free[len(sources) :]
            # The notification follows the data, and tells prefill that it may reuse the pages.
            request = ours.transfer(pages, theirs, sources, notification=name)
            assert request is not None, "only indices on a GPU give none"
            pulls[request] = (nth, name, pages)

        wrong = 0
        while pulls:
            # An engine would ask `done` of each in every step, which never waits.
            request = peal.wait_any(pulls)
            request.done()
            nth, name, pages = pulls.pop(request)
            wrong += int((cache[pages].ravel() != np.arange(cache[pages].size) + nth).sum())
            print(f"{name}: {request.stats().nbytes} bytes by {remote.path}")
    print(f"{wrong} words are wrong")
    return int(wrong != 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
