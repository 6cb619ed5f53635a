"""Accuracy and pass@k from right and wrong samples, with confidence intervals."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def pass_at(k: int, correct: NDArray[np.bool_]) -> Estimate:
    """The chance that one of `k` samples is right, from `correct` [rows, samples]. At 1 it is the accuracy."""
    rows, samples = correct.shape
    chances = np.array([1 - math.comb(samples - int(c), k) / math.comb(samples, k) for c in correct.sum(1)])
    mean, variance = float(chances.mean()), float(chances.var())
    # A row's samples are not independent. They count as many trials as would give the spread that the rows show.
    trials = min(rows * mean * (1 - mean) / variance, rows * samples / k) if variance > 1e-12 else rows
    # Wilson's interval, which stays honest near 0 and 1.
    shift = _Z**2 / trials
    centre = (mean + shift / 2) / (1 + shift)
    reach = _Z * math.sqrt((mean * (1 - mean) + shift / 4) / trials) / (1 + shift)
    return Estimate(mean, max(min(centre - reach, mean), 0.0), min(max(centre + reach, mean), 1.0))
