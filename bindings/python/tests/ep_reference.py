"""What dispatch and combine must give, in NumPy. BF16 and FP8 arrays are held as their bits."""

import functools
from typing import NamedTuple

import numpy as np

FORMATS = {
    "bf16": {"use_fp8": False},
    "fp8": {},
    "rounded": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
}

# The value of each E4M3 code from 0 to 448.
FP8 = np.array([m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)][:-1])


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def cut_to_bf16(values):
    return (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def to_fp8(values):
    """The code of the nearest value, or of two the even code."""
    size = np.abs(values).astype(np.float64)
    above = np.searchsorted(FP8, size).clip(1, len(FP8) - 1)
    down, up = size - FP8[above - 1], FP8[above] - size
    code = np.where((up < down) | ((up == down) & (above % 2 == 0)), above, above - 1)
    return (code + 128 * np.signbit(values)).astype(np.uint8)


def as_received(x, form):
    """The bytes of each token as an expert gets it: its values, and then its scales."""
    if form == "bf16":
        return x.view(np.uint8)
    tokens, hidden = x.shape
    groups = from_bf16(x).reshape(tokens, hidden // 128, 128)
    greatest = np.maximum(np.abs(groups).max(2), np.float32(1e-4))
    factor, scale = np.float32(448) / greatest, greatest * np.float32(1 / 448)
    if form != "fp8":
        power = np.ceil(np.log2(scale.astype(np.float64)))
        factor, scale = np.exp2(-power).astype(np.float32), np.exp2(power).astype(np.float32)
    if form == "ue8m0":
        scale = np.pad((power + 127).astype(np.uint8), [(0, 0), (0, -(hidden // 128) % 4)])
    return np.hstack([to_fp8(groups * factor[..., None]).reshape(tokens, hidden), scale.view(np.uint8)])


def expert_output(rows, expert, hidden, form):
    """A stand-in for the experts, which differs for each, of rows as `as_received` gives them."""
    if form == "bf16":
        values = from_bf16(np.ascontiguousarray(rows).view(np.uint16))
    else:
        values = FP8[rows[:, :hidden] & 127] * np.where(rows[:, :hidden] & 128, -1, 1)
    return cut_to_bf16(values * np.reshape(1 + expert / 8, (-1, 1)))


class Step(NamedTuple):
    """Every rank's inputs to one dispatch and its combine."""

    ranks: int
    seed: int = 0
    most: int = 6
    hidden: int = 256
    local_experts: int = 3
    top_k: int = 3
    form: str = "fp8"
    routing: str = "random"
    # For all ranks, for each, or at random.
    tokens: int | tuple[int, ...] | None = None

    @property
    def experts(self):
        return self.ranks * self.local_experts

    @functools.lru_cache(1024)  # noqa: B019
    def inputs(self, rank):
        """The tokens, their ids, their weights, and the tokens as they are received."""
        random = np.random.default_rng([self.seed, rank])
        tokens = (
            random.integers(self.most + 1) if self.tokens is None else np.broadcast_to(self.tokens, self.ranks)[rank]
        )
        tokens = 0 if self.routing == "idle rank" and rank == self.ranks - 1 else tokens
        sizes = np.exp2(random.integers(-20, 20, (tokens, self.hidden // 16))).repeat(16, 1)
        x = cut_to_bf16(random.standard_normal((tokens, self.hidden)) * sizes)
        x[1::4, :128] = 0
        ids = random.random((tokens, self.experts)).argsort()[:, : self.top_k].copy()
        if self.routing == "same":
            ids[:] = np.arange(self.top_k)
        elif self.routing == "padded":
            ids[random.random(ids.shape) < 0.4] = ids[::3] = -1
        elif self.routing == "repeated":
            ids[:, -1] = ids[:, 0]
        return x, ids, random.standard_normal(ids.shape).astype(np.float32), as_received(x, self.form)

    def rows_of(self, expert, lost=()):
        senders = [self.inputs(rank) for rank in range(self.ranks) if rank not in lost]
        return sorted(row.tobytes() for _, ids, _, rows in senders for row in rows[(ids == expert).any(1)])

    def check_sums(self, rank, sums, lost=()):
        _, ids, weights, rows = self.inputs(rank)
        exact, magnitude = np.zeros((2, len(ids), self.hidden))
        for experts, weight in zip(ids.T, weights.T.astype(np.float64), strict=True):
            counts = (experts >= 0) & ~np.isin(experts // self.local_experts, lost)
            term = from_bf16(expert_output(rows, experts, self.hidden, self.form)) * (weight * counts)[:, None]
            exact, magnitude = exact + term, magnitude + np.abs(term)
        # One rounding to BF16's 8 bits, of a sum that was made in 24.
        assert sums.shape == exact.shape
        assert (np.abs(from_bf16(sums) - exact) <= np.abs(exact) * 2**-8 + magnitude * 2**-19).all(), (self, rank)
