"""Which rows a step trains on. It is a function of the seed and the step, so it has no state to disturb or save."""

import functools

import numpy as np

from spmd_rl.batch import Ints

_TURNS = 10_000  # after which a mixture's pattern repeats


def rows_of_step(step: int, batch_size: int, row_count: int, seed: int, order: int = 0) -> list[int]:
    """Steps count from 1. Each epoch has every row once, and a batch runs on into the next epoch.

    Each further `order` is an independent shuffle, for the extra rows that some steps take.
    """
    places = (divmod(place, row_count) for place in range((step - 1) * batch_size, step * batch_size))
    return [int(_shuffled(row_count, seed, epoch, order)[offset]) for epoch, offset in places]


def mixed_rows_of_step(
    step: int, batch_size: int, parts: list[range], weights: tuple[float, ...], seed: int, order: int = 0
) -> list[int]:
    """The `parts` take evenly spaced turns, by their weights. Each goes through epochs of its own."""
    (quotas, turns), rows = _pattern(weights), []
    for cycle, turn in (divmod(place, len(turns)) for place in range((step - 1) * batch_size, step * batch_size)):
        _, part, earlier = turns[turn]
        epoch, offset = divmod(cycle * quotas[part] + earlier, len(parts[part]))
        rows.append(parts[part][_shuffled(len(parts[part]), seed + 2**31 * part, epoch, order)[offset]])
    return rows


@functools.cache
def _pattern(weights: tuple[float, ...]) -> tuple[list[int], list[tuple[float, int, int]]]:
    """How many turns each part has; and each turn's time, its part, and the number of that part's turns before it."""
    quotas = [max(round(_TURNS * weight / sum(weights)), 1) for weight in weights]
    return quotas, sorted(((at + 0.5) / quota, part, at) for part, quota in enumerate(quotas) for at in range(quota))


@functools.lru_cache(maxsize=256)
def _shuffled(row_count: int, seed: int, epoch: int, order: int) -> Ints:
    return np.random.default_rng([seed, epoch, order]).permutation(row_count)
