import array
import gc
import mmap
import weakref

import numpy as np
import pytest

import peal


class OnlyDLPack:
    def __init__(self, inner, device=None):
        self.inner, self.device_tuple = inner, device or inner.__dlpack_device__()

    def __dlpack_device__(self):
        return self.device_tuple

    def __dlpack__(self):
        return self.inner.__dlpack__()


class Negated(OnlyDLPack):
    def is_neg(self):
        return True


class OnlyCudaArray:
    @property
    def __cuda_array_interface__(self):
        return {"data": (4096, False), "shape": (2,), "typestr": "<i4", "version": 3}


@pytest.mark.parametrize(
    "make",
    [
        lambda: OnlyDLPack(np.zeros((3, 2), np.int16)[1:]),
        lambda: np.zeros((1, 4, 1), np.float16).transpose(2, 1, 0),
        lambda: np.zeros((), np.int64),
        lambda: array.array("I", [0, 0]),
        lambda: mmap.mmap(-1, 8),
        lambda: memoryview(bytearray(12))[4:],
    ],
)
def test_each_protocol_gives_the_tensors_own_bytes(pair, make):
    tensor = make()
    region = pair.receiver.register(tensor)
    pair.connection.import_key(region.key).put(b"01234567")
    pair.connection.flush()
    assert (region.nbytes, bytes(memoryview(getattr(tensor, "inner", tensor)))) == (8, b"01234567")


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (OnlyDLPack(np.zeros((3, 2)).T), "not contiguous"),
        (memoryview(bytearray(8))[::2], "not contiguous"),
        (OnlyDLPack(np.zeros(2), (2, 1)), "another device: cuda:1"),
        (OnlyDLPack(np.zeros(2), (10, 0)), "cannot reach"),
        (Negated(np.zeros(2)), "resolve_neg"),
        (OnlyCudaArray(), "another device"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tensor, message):
    with peal.Context() as context, pytest.raises(peal.InvalidArgumentError, match=message):
        context.register(tensor)


@pytest.mark.parametrize("wrap", [OnlyDLPack, memoryview, lambda array: array])
def test_a_region_keeps_its_tensor_until_it_ends(wrap):
    with peal.Context() as context:
        tensor = np.zeros(8)
        alive, region = weakref.ref(tensor), context.register(wrap(tensor))
        del tensor
        gc.collect()
        assert alive() is not None
        del region
        assert alive() is None


def test_a_tensor_keeps_its_memory_after_everything_is_closed():
    with peal.Context() as context:
        region = context.alloc(1 << 20)
        ours, mapped = region.tensor(), np.from_dlpack(context.connect(context.address).import_key(region.key))
    ours[-1] = 7
    assert mapped[-1] == 7
    with pytest.raises(peal.StaleHandleError, match="Region is closed"):
        region.tensor()
