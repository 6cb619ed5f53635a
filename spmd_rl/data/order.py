"""Which rows a step trains on. It is a function of the seed and the step, so it has no state to disturb or save."""

import functools

import numpy as np

from spmd_rl.batch import Ints


def rows_of_step(step: int, batch_size: int, row_count: int, seed: int, order: int = 0) -> list[int]:
    """Steps count from 1. Each epoch has every row once, and a batch runs on into the next epoch.

    Each further `order` is an independent shuffle, for the extra rows that some steps take.
    """
    places = (divmod(place, row_count) for place in range((step - 1) * batch_size, step * batch_size))
    return [int(_shuffled(row_count, seed, epoch, order)[offset]) for epoch, offset in places]


@functools.lru_cache(maxsize=32)
def _shuffled(row_count: int, seed: int, epoch: int, order: int) -> Ints:
    return np.random.default_rng([seed, epoch, order]).permutation(row_count)
