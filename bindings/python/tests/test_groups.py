import numpy as np
import pytest
from conftest import PATHS
from support import on_threads

import peal

SIZE = 3


def on_each_rank(work):
    return on_threads(work, SIZE, timeout=30)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("is_registered", [False, True])
def test_every_rank_writes_every_part_of_a_window(path, is_registered):
    def work(rank, all_gather):
        with peal.Group(all_gather, rank=rank, size=SIZE, verbs=False, mlx5=False, **PATHS[path]) as group:
            window = group.window(np.zeros(SIZE + 1, np.int64) if is_registered else np.int64(8 * SIZE + 8))
            words = window.local.tensor(np.int64)
            words[SIZE] = 10 + rank
            for part in window:
                part.put(words[SIZE:], 8 * rank)
            group.barrier()
            return words[:SIZE].tolist(), window[0].path, window.handle.view(np.uint32)[-2:].tolist()

    assert on_each_rank(work) == [([10, 11, 12], path, [rank, SIZE]) for rank in range(SIZE)]


def test_one_ranks_mistake_fails_all_and_names_it():
    def work(rank, all_gather):
        with pytest.raises(peal.BadSettingError) as setting:
            peal.Group(all_gather, rank=rank, size=SIZE, channels=0 if rank == 2 else 1)
        with peal.Group(all_gather, rank=rank, size=SIZE) as group:
            with pytest.raises(ValueError, match="not contiguous") as tensor:
                group.window(np.zeros(8)[:: 2 if rank == 1 else 1])
            group.barrier()
        return "rank 2" in str(setting.value), "rank 1" in str(tensor.value)

    assert on_each_rank(work) == [(True, True), (True, False), (False, True)]


def test_the_all_gathers_own_exception_comes_through():
    calls = iter([lambda mine: [mine]] * 2)
    with pytest.raises(StopIteration):
        peal.Group(lambda mine: next(calls)(mine), rank=0, size=1)
