"""Expert dispatch and combine, with the low-latency calls of DeepEP's `Buffer`.

T is this rank's tokens, M their agreed maximum, H the hidden size, K the top-k, R the ranks, and L the experts of each.
"""

import itertools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NoReturn, TypeAlias

from . import _core
from ._arguments import unsigned
from ._arrays import address, checked, dtype_like, empty_like
from ._context import Context
from ._group import launcher, on_all
from ._lifetime import Closable
from ._streams import CURRENT_STREAM
from ._tensors import Memory, Tensor, tensor_of
from .errors import Error, InvalidArgumentError, UnsupportedError

__all__ = ["Buffer", "Config", "EventOverlap"]

Hook: TypeAlias = Callable[[], None]
_Sizes: TypeAlias = tuple[int, int, int]

# The numbers of `peal_ep_format_t`.
_BF16, _FP8, _FP8_POWER_OF_TWO, _FP8_UE8M0 = range(4)
# A rank is masked after twice this. Engines compile kernels between steps, which DeepEP allows 100 s for.
_TIMEOUT = "50 s"


def _unsupported(name: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(f"peal.ep has only the low-latency calls in BF16 and FP8, and not {name}")

    return staticmethod(refuse)


# Keywords of DeepEP and its forks for what is not supported, each with those that mean nothing without it.
_DISPATCH_EXTRAS = {
    "use_nvfp4": ["x_global_scale"],
    "use_mxfp4": [],
    "use_mxfp8": [],
    "cumulative_local_expert_recv_stats": [],
    "dispatch_wait_recv_cost_stats": [],
}
_COMBINE_EXTRAS = {
    "overlap": [
        "packed_recv_count",
        "comp_signal",
        "block_m",
        "threshold",
        "num_sms",
        "src_signals",
        "src_signal_expect_value",
    ],
    "use_logfmt": [],
    "combine_wait_recv_cost_stats": [],
}


def _refuse(call: str, options: dict[str, object], extras: dict[str, list[str]]) -> None:
    for name, value in options.items():
        is_off = (value is None or value is False) if name in extras else any(name in it for it in extras.values())
        if not is_off:
            raise UnsupportedError(f"peal.ep's {call} does not support {name}")


def _sizes(max_tokens: int, hidden: int, experts: int) -> _Sizes:
    most = unsigned(max_tokens, "num_max_dispatch_tokens_per_rank", 32)
    return most, unsigned(hidden, "hidden", 32), unsigned(experts, "num_experts", 32)


class Config:
    """Tunes only DeepEP's prefill calls. SGLang may make one in any mode."""

    def __init__(self, *_: object, **__: object) -> None:
        pass


class EventOverlap:
    """The end of what a call with `async_finish` has queued."""

    def __init__(self, event: Any = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for it. A `with` block does so at its end."""
        if self.event is not None:
            self.event.wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()


@dataclass(frozen=True, eq=False)
class _Handle:
    routes: Tensor
    sizes: _Sizes
    choices: tuple[int, int]
    buffer_number: int


class Buffer(Closable):
    """One rank's end of dispatch and combine. Every rank makes one, and then the same calls in the same order.

    `group`, `rank` and `size` are as `peal.Group` takes them. Other keywords are those of `peal.Context`. peal finds
    the best path to each rank by itself, so `num_nvl_bytes`, `num_qps_per_rank`, `allow_mnnvl` and `use_fabric` are
    ignored.
    """

    _stage = 3

    # The multiprocessors that prefill calls hold. The low-latency calls have `blocks`.
    num_sms: ClassVar[int] = 0
    low_latency_mode: ClassVar[bool] = True

    dispatch, combine = _unsupported("dispatch"), _unsupported("combine")
    get_dispatch_layout, capture = _unsupported("get_dispatch_layout"), _unsupported("capture")
    get_dispatch_config, get_combine_config = _unsupported("get_dispatch_config"), _unsupported("get_combine_config")
    set_num_sms, low_latency_dispatch_fp4 = _unsupported("set_num_sms"), _unsupported("low_latency_dispatch_fp4")

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = True,
        num_qps_per_rank: int = 0,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        *,
        rank: int | None = None,
        size: int | None = None,
        **settings: object,
    ) -> None:
        gather, self.rank, self.group_size = launcher(group, rank, size)
        if "PEAL_TIMEOUT" not in os.environ:
            settings.setdefault("timeout", _TIMEOUT)
        if not allow_nvlink_for_low_latency_mode:
            settings["mapped"] = False

        def prepare() -> tuple[int, Context]:
            if not low_latency_mode:
                raise UnsupportedError("peal.ep has only the low-latency calls, and not low_latency_mode=False")
            return unsigned(num_rdma_bytes, "num_rdma_bytes"), undo.enter_context(Context(**settings))

        # Left to the collector, a context would end at any time, and wait for kernels that wait for this thread.
        with ExitStack() as undo:
            self.num_rdma_bytes, self.context = on_all(gather, prepare)
            place = (self.context._core, self.rank, self.group_size)
            self._core = _core.ExpertBuffer(
                *place, self.num_rdma_bytes, bool(enable_shrink), lambda mine: b"".join(gather(mine))
            )
            undo.pop_all()
        # The tensors of each call that may not have been received yet, by its number, and the last that was sent.
        self._pending: dict[int, tuple[Tensor, ...]] = {}
        self._numbers, self._last_sent = itertools.count(1), 0
        self._stream: Any = None
        # Each combine buffer that has been given and not yet sent, by its address, with the handle that it is for.
        self._zero_copy: dict[int, tuple[_Handle, Tensor]] = {}
        super().__init__(self.context)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The least `num_rdma_bytes` for calls of these sizes."""
        sizes = _sizes(num_max_dispatch_tokens_per_rank, hidden, num_experts)
        return _core.expert_bytes(sizes, unsigned(num_ranks, "num_ranks", 32))

    def _current_stream(self) -> int:
        """Gives the current stream, which it first puts behind the buffer's earlier kernels."""
        if self.context._stream(CURRENT_STREAM, self) is None:
            return 0
        import torch

        last, stream = self._stream, torch.cuda.current_stream(self.context.device)
        if last is not None and last != stream:
            with torch.cuda.stream(last):
                is_last_capturing = torch.cuda.is_current_stream_capturing()
            # A graph cannot wait for what is outside it. PyTorch synchronizes before a capture.
            if is_last_capturing == torch.cuda.is_current_stream_capturing():
                stream.wait_stream(last)
            for tensors in self._pending.values():
                for tensor in tensors:
                    tensor.record_stream(stream)
        self._stream = stream
        return int(stream.cuda_stream)

    def _release(self, up_to: int) -> None:
        self._pending = {number: tensors for number, tensors in self._pending.items() if number > up_to}

    def _step(
        self, send: Callable[[list[int], int], int], tensors: tuple[Tensor, ...], wants_event: bool, wants_hook: bool
    ) -> tuple[EventOverlap, Hook | None]:
        # They are kept from before the call, since Ctrl-C may come just after it.
        stream, number = self._current_stream(), next(self._numbers)
        self._pending[number], sender = tensors, self._stream
        try:
            step = send([*map(address, tensors)], stream)
        except Error:
            del self._pending[number]
            raise
        # A third step receives the first.
        self._release(self._last_sent - 1)
        self._last_sent = number

        def receive() -> None:
            self._core.receive(step, self._current_stream())
            self._release(number)

        def hook() -> None:
            receive()
            # The results are for the stream of the call too.
            if sender != self._stream:
                with sys.modules["torch"].cuda.stream(sender):
                    self._current_stream()

        if not wants_hook:
            receive()
        event = sender.record_event() if wants_event and sender is not None else None
        return EventOverlap(event), hook if wants_hook else None

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **unsupported: object,
    ) -> tuple[Any, Tensor, Any, EventOverlap, Hook | None]:
        """Sends BF16 tokens [T, H] to the experts [T, K] that they name, with -1 for none.

        It gives the tokens [L, R * M, H], how many rows each expert has, a handle for the combine, an event and a hook.
        With `use_fp8` the tokens are a pair of values and scales. With `return_recv_hook` it only sends, and the
        results are there once the hook has been called.
        """
        _refuse("low_latency_dispatch", unsupported, _DISPATCH_EXTRAS)
        x = checked(x, "x", "bfloat16", (None, None), self.context.device)
        ids = checked(topk_idx, "topk_idx", "int64", (len(x), None), self.context.device)
        sizes = most, hidden, _ = _sizes(num_max_dispatch_tokens_per_rank, x.shape[1], num_experts)
        routes = empty_like(x, [self._core.handle_bytes(sizes)], "uint8")
        experts, rows = num_experts // self.group_size, self.group_size * most
        form = _BF16 if not use_fp8 else _FP8_UE8M0 if use_ue8m0 else _FP8_POWER_OF_TWO if round_scale else _FP8
        words = 0 if form == _BF16 else -(-hidden // 512) if form == _FP8_UE8M0 else hidden // 128
        tokens = empty_like(x, (experts, rows, hidden), "float8_e4m3fn" if use_fp8 else "bfloat16")
        scales = empty_like(x, (experts, words, rows), "int32" if form == _FP8_UE8M0 else "float32")
        counts = empty_like(x, [experts], "int32")

        handle, tensors = (
            _Handle(routes, sizes, tuple(ids.shape), self._number),
            (x, ids, tokens, scales, counts, routes),
        )
        event, hook = self._step(
            partial(self._core.dispatch, sizes, form, handle.choices), tensors, async_finish, return_recv_hook
        )
        return (tokens, scales.swapaxes(1, 2)) if use_fp8 else tokens, counts, handle, event, hook

    def _shape_of_results(self, handle: object) -> tuple[int, int, int]:
        if not isinstance(handle, _Handle) or handle.buffer_number != self._number:
            raise InvalidArgumentError("handle is not from this buffer's low_latency_dispatch")
        most, hidden, experts = handle.sizes
        return experts // self.group_size, self.group_size * most, hidden

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        *,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor = None,
        **unsupported: object,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sends back the experts' BF16 results [L, R * M, H], and gives each token's weighted sum, an event and a hook.

        With `zero_copy`, the results are not in `x` but in what `get_next_low_latency_combine_buffer(handle)` gave.
        """
        _refuse("low_latency_combine", unsupported, _COMBINE_EXTRAS)
        shape, gpu = self._shape_of_results(handle), self.context.device
        if zero_copy and (x := self._combine_buffer_of(handle)) is None:
            needs = "get_next_low_latency_combine_buffer(handle) first, and no more than two such tensors in use"
            raise InvalidArgumentError(f"zero_copy needs {needs}")
        x = checked(x, "x", "bfloat16", shape, gpu)
        ids = checked(topk_idx, "topk_idx", "int64", handle.choices, gpu)
        weights = checked(topk_weights, "topk_weights", "float32", handle.choices, gpu)
        if out is None:
            out = empty_like(x, (len(ids), shape[2]), "bfloat16")
        checked(out, "out", "bfloat16", (len(ids), shape[2]), gpu, is_output=True)

        send, tensors = partial(self._core.combine, handle.sizes, handle.choices), (x, ids, weights, handle.routes, out)
        event, hook = self._step(send, tensors, async_finish, return_recv_hook)
        self._zero_copy.pop(address(x), None)
        return out, event, hook

    def _combine_buffer_of(self, handle: object) -> Tensor:
        return next((tensor for user, tensor in self._zero_copy.values() if user is handle), None)

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """Room for the experts' results, from which they are sent in place. Call it once before a graph captures it."""
        shape, gpu = self._shape_of_results(handle), self.context.device
        if (tensor := self._combine_buffer_of(handle)) is not None:
            return tensor
        start, owner = self._core.combine_buffer(handle.sizes, self._current_stream())
        memory = Memory(start, 2 * shape[0] * shape[1] * shape[2], gpu is not None, True, owner)
        tensor = tensor_of(memory, gpu, dtype_like(handle.routes, "bfloat16"), shape, 0)
        self._zero_copy[start] = (handle, tensor)
        return tensor

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Only checks that the sizes fit. The buffer never needs cleaning."""
        self._core.handle_bytes(_sizes(num_max_dispatch_tokens_per_rank, hidden, num_experts))

    def get_local_buffer_tensor(self, dtype: Any, use_rdma_buffer: bool = False) -> Tensor:
        """An empty PyTorch tensor. vLLM zeroes this after a fault, which would lose what other ranks have sent."""
        gpu = self.context.device
        return sys.modules["torch"].empty(0, dtype=dtype, device="cpu" if gpu is None else gpu)

    def _of_each_rank(self, tensor: Tensor, name: str, dtype: str) -> int:
        return address(checked(tensor, name, dtype, [self.group_size], self.context.device, is_output=True))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills int32 [R] with 1 for each rank that is masked, and 0 for the rest."""
        self._core.read_masks(self._of_each_rank(mask_status, "mask_status", "int32"), self._current_stream())

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank, or takes it back. Two ranks can take each other back only after equally many steps."""
        self._core.set_mask(unsigned(rank_to_mask, "rank_to_mask", 32), bool(mask), self._current_stream())

    def low_latency_clean_mask_buffer(self) -> None:
        """Takes all ranks back, and drops steps that were not received. Every rank that is to go on calls this."""
        self._core.reset(self._current_stream())
        self._pending.clear()

    def query_wait_times(self, waited_ns: Tensor) -> None:
        """Fills int64 [R] with the nanoseconds that this rank has waited for each, since they joined."""
        self._core.read_waits(self._of_each_rank(waited_ns, "waited_ns", "int64"), self._current_stream())

    def rejoin(self, group: Any, *, rank: int | None = None, size: int | None = None) -> None:
        """Connects anew, through a group in which replacements make a `Buffer`. Captured graphs stay valid."""
        gather, rank, size = launcher(group, rank, size)

        def check_place() -> None:
            if (rank, size) != (self.rank, self.group_size):
                raise InvalidArgumentError(f"{self!r} cannot become rank {rank} of {size}")

        on_all(gather, check_place)
        self._core.rejoin(lambda mine: b"".join(gather(mine)))
        self._pending.clear()

    @property
    def blocks(self) -> int:
        """How many blocks each kernel has. Set it lower to leave multiprocessors for other work."""
        return self._core.blocks()

    @blocks.setter
    def blocks(self, blocks: int) -> None:
        self._core.set_blocks(unsigned(blocks, "blocks", 32))

    def path(self, rank: int) -> str:
        """The path of the data to a rank."""
        return self._core.path(unsigned(rank, "rank", 32))

    def check(self) -> None:
        """Raises the first failure that a kernel has found. It waits for none. The next step raises it too."""
        self._core.take_failure()

    def destroy(self) -> None:
        """The same as `close`."""
        self.close()

    def _end(self) -> None:
        self._zero_copy.clear()
        self._pending.clear()
        try:
            self._core.close()
        finally:
            self.context.close()

    def __repr__(self) -> str:
        return f"<peal.ep.Buffer: rank {self.rank} of {self.group_size}>"
