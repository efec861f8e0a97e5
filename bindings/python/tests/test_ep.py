import os

import ep_cases
import ml_dtypes
import numpy as np
import pytest
from ep_ranks import run_threads, upload
from ep_reference import Step, from_bf16, to_fp8

import peal
from peal.ep import Buffer

PATHS = ["mlx5"] if "PEAL_TEST_MLX5" in os.environ else ["mapped", "tcp", "mixed"]
ALONE = {"group": lambda mine: [mine], "rank": 0, "size": 1}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("case", ep_cases.EXACT)
def test_results(case, size, path):
    run_threads(case, size, path)


@pytest.mark.parametrize("path", PATHS[:2])
@pytest.mark.parametrize("case", [*ep_cases.FAULTS, ep_cases.random_steps_with_delays_stay_exact])
def test_three_ranks(case, path):
    run_threads(case, 3, path)


def test_the_references_fp8_is_that_of_ml_dtypes():
    values = from_bf16(np.arange(1 << 16).astype(np.uint16))
    values = values[np.abs(values) <= 448]
    assert (to_fp8(values) == values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)).all()


@pytest.fixture
def buffer():
    with Buffer(**ALONE, num_rdma_bytes=1 << 22) as buffer:
        yield buffer


def test_every_bf16_value_is_quantised_as_ml_dtypes_does(buffer):
    values = from_bf16(np.arange(1 << 16).astype(np.uint16))
    x = np.empty((300, 128), np.float32)
    x[:, 1:] = np.resize(values[np.abs(values) <= 448], (300, 127))
    x[:, 0] = 448
    (tokens, scales), *_ = buffer.low_latency_dispatch(
        x.astype(ml_dtypes.bfloat16), np.zeros((300, 1), np.int64), 300, 1
    )
    assert (scales == 1).all() and tokens.tobytes() == x.astype(ml_dtypes.float8_e4m3fn).tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("round_scale", [False, True])
def test_a_value_that_is_not_finite_does_not_become_one(buffer, bad, round_scale):
    x = np.ones((1, 256), ml_dtypes.bfloat16)
    x[0, 5] = bad
    (tokens, scales), *_ = buffer.low_latency_dispatch(x, np.zeros((1, 1), np.int64), 1, 1, round_scale=round_scale)
    with np.errstate(invalid="ignore"):
        values = tokens[0, 0].astype(np.float32) * scales[0, 0].repeat(128)
    assert np.isnan(values[5]) and np.allclose(values[128:], 1)


def test_strided_inputs_and_int32_ids_give_the_same(buffer):
    step = Step(1, tokens=6, form="bf16")
    x, ids, *_ = step.inputs(0)
    x, ids = upload(x.repeat(2, 1))[:, ::2], np.asfortranarray(ids, np.int32)
    tokens, counts, handle, *_ = buffer.low_latency_dispatch(x, ids, 6, 3, use_fp8=False)
    assert counts.tolist() == [6] * 3
    sums = buffer.low_latency_combine(tokens, ids, np.eye(3)[[1] * 6], handle)[0]
    assert sums.tobytes() == x.tobytes()


X, IDS = np.ones((2, 128), ml_dtypes.bfloat16), np.array([[0, 1], [1, -1]])
WEIGHTS = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((X.astype(np.float16), IDS, 2, 2), "x must be bfloat16, not float16"),
        ((X, IDS.astype(float), 2, 2), "topk_idx must be int64, not float64"),
        ((X, IDS[:1], 2, 2), r"topk_idx must have the shape \[2, any\], and has \[1, 2\]"),
        ((X, IDS.tolist(), 2, 2), "not list"),
        ((X[:, :64], IDS, 2, 2), "hidden size 64 is not a multiple of 128"),
        ((X, np.zeros((2, 17), np.int64), 2, 2), "top-k is 17, and must be from 1 to 16"),
        ((X, IDS << 32, 2, 2), "token 0 has an expert id of 32 bits or more"),
        ((X, IDS, 2, 0), "number of experts is 0"),
        ((X, IDS, -1, 2), "num_max_dispatch_tokens_per_rank must be from 0"),
        ((X, IDS, 1 << 31, 2), "maximum of tokens is 2147483648"),
    ],
)
def test_a_bad_argument_is_named(buffer, arguments, words):
    with pytest.raises((TypeError, peal.Error), match=words):
        buffer.low_latency_dispatch(*arguments)


def test_a_combine_must_fit_its_dispatch(buffer):
    tokens, _, handle, *_ = buffer.low_latency_dispatch(X, IDS, 2, 2, use_fp8=False)
    for arguments, options, words in [
        ((tokens[:1], IDS, WEIGHTS, handle), {}, "x must have the shape"),
        ((tokens, IDS, WEIGHTS, None), {}, "handle is not from"),
        ((tokens, IDS, WEIGHTS, handle), {"zero_copy": True}, "get_next_low_latency_combine_buffer"),
        ((tokens, IDS, WEIGHTS, handle), {"out": X.repeat(2, 1)[:, ::2]}, "out is not contiguous"),
        (
            (tokens, np.array([[0, 1], [1, 0]]), WEIGHTS, handle),
            {},
            "token 1 the expert id 0, which its dispatch did not",
        ),
    ]:
        with pytest.raises(peal.InvalidArgumentError, match=words):
            buffer.low_latency_combine(*arguments, **options)
    sums = buffer.low_latency_combine(tokens, np.array([[0, 1], [-1, -1]]), WEIGHTS, handle)[0]
    assert sums[:, 0].tolist() == [2, 0]


def test_zero_copy_sends_its_own_handles_tensor(buffer):
    handles = [buffer.low_latency_dispatch(X, IDS, 2, 2, use_nvfp4=False, x_global_scale=1)[2] for _ in range(3)]
    for value, handle in enumerate(handles):
        buffer.get_next_low_latency_combine_buffer(handle)[:] = value
    for value in [1, 2]:
        sums = buffer.low_latency_combine(
            None, IDS, WEIGHTS, handles[value], zero_copy=True, overlap=False, block_m=64
        )[0]
        assert sums[:, 0].tolist() == [2 * value, value]
    with pytest.raises(peal.InvalidArgumentError, match="no more than two"):
        buffer.low_latency_combine(None, IDS, WEIGHTS, handles[0], zero_copy=True)


def test_what_is_not_supported_is_named(buffer):
    for call, name in [
        (lambda: buffer.dispatch(X), "not dispatch"),
        (lambda: Buffer.get_dispatch_config(8), "get_dispatch_config"),
        (lambda: buffer.low_latency_dispatch_fp4(X), "fp4"),
        (lambda: buffer.low_latency_dispatch(X, IDS, 2, 2, use_fp9=False), "use_fp9"),
        (lambda: Buffer(**ALONE, low_latency_mode=False), "low_latency_mode"),
        (lambda: buffer.low_latency_dispatch(X, IDS, 2, 2, use_nvfp4=True), "use_nvfp4"),
        (lambda: buffer.low_latency_combine(X, IDS, WEIGHTS, None, overlap=True), "overlap"),
    ]:
        with pytest.raises(peal.UnsupportedError, match=name):
            call()


def test_the_size_is_the_manuals_formula():
    for most, hidden, ranks, experts in [(128, 7168, 8, 256), (4, 128, 256, 256), (256, 2048, 64, 512)]:
        slot = 128 + 32 * most + 2 * hidden * most * min(experts // ranks, 16)
        sizes = {"num_max_dispatch_tokens_per_rank": most, "hidden": hidden, "num_ranks": ranks, "num_experts": experts}
        assert Buffer.get_low_latency_rdma_size_hint(**sizes) == 8192 + 2 * ranks * slot
    with pytest.raises(peal.LimitReachedError, match="ranks is 257"):
        Buffer.get_low_latency_rdma_size_hint(1, 128, 257, 257)


def test_results_and_the_combine_buffer_outlast_their_buffer(buffer):
    handle = buffer.low_latency_dispatch(X, IDS, 2, 2, return_recv_hook=True)[2]
    room = buffer.get_next_low_latency_combine_buffer(handle)
    buffer.destroy()
    room[:] = 3
    assert room.astype(float).sum() == 3 * 2 * 2 * 128
    with pytest.raises(peal.StaleHandleError, match="closed"):
        buffer.low_latency_dispatch(X, IDS, 2, 2)
