"""The prefill side of a KV transfer: it offers a cache, and frees a request's pages once decode.py has pulled them.

    python examples/python/prefill.py offer.json & python examples/python/decode.py offer.json

The file stands for an engine's side channel. Across hosts, set PEAL_LISTEN=all here. The cache is a NumPy array, to
need no GPU; a PyTorch or CuPy tensor is registered in the same way.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import peal

PAGES, PAGE_WORDS, REQUESTS, PAGES_PER_REQUEST = 512, 8192, 8, 48


def main(offer: Path) -> int:
    cache = np.zeros((PAGES, PAGE_WORDS), np.uint32)
    free = np.random.default_rng().permutation(PAGES)
    held = {f"request-{nth}": free[nth * PAGES_PER_REQUEST :][:PAGES_PER_REQUEST] for nth in range(REQUESTS)}
    for nth, pages in enumerate(held.values()):
        cache[pages] = np.arange(PAGES_PER_REQUEST * PAGE_WORDS).reshape(-1, PAGE_WORDS) + nth

    with peal.Context(name="prefill") as context:
        region = context.register(cache)
        fields = {"address": context.address.hex(), "key": region.key.hex(), "page_bytes": cache[0].nbytes}
        # The address and the key let a reader in, so only this user may read the file. It appears whole.
        os.umask(0o077)
        draft = offer.with_suffix(".draft")
        draft.write_text(json.dumps({**fields, "requests": {name: pages.tolist() for name, pages in held.items()}}))
        draft.rename(offer)

        deadline = time.monotonic() + 60
        while held and time.monotonic() < deadline:
            for sender, _, request in context.notifications():
                print(f"{sender} has pulled {request.decode()}: {len(held.pop(request.decode()))} pages are free")
            time.sleep(0.001)
        offer.unlink()
    return len(held)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
