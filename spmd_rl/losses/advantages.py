"""Advantages from the rewards of groups of samples."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spmd_rl.config import AdvantageConfig, OverlongConfig
from spmd_rl.errors import SharedError

_LARGEST = 1e15  # beyond this, the square of a gradient overflows fp32
_STD_FLOOR = 1e-6
_ROUNDING = 1e-12  # rewards this close, relative to their size, are one number summed in different orders


def group_advantages(rewards: ArrayLike, config: AdvantageConfig) -> NDArray[np.float64]:
    """Advantages for `rewards` [groups, samples]. A missing reward (NaN) gets 0 and moves no other."""
    return np.stack([_one_group(group, config) for group in np.asarray(rewards, np.float64)])


def has_signal(rewards: ArrayLike) -> NDArray[np.bool_]:
    """Which groups have rewards that differ."""
    return np.asarray(group_advantages(rewards, AdvantageConfig()).any(1))


def overlong_penalties(lengths: ArrayLike, limit: int, config: OverlongConfig) -> NDArray[np.float64]:
    """What is added to the reward of a completion of each length."""
    excess = np.asarray(lengths, np.float64) - (limit - config.buffer)
    return -config.penalty * (excess / config.buffer).clip(0, 1) if config.buffer else np.zeros_like(excess)


def _one_group(rewards: NDArray[np.float64], config: AdvantageConfig) -> NDArray[np.float64]:
    advantages, present = np.zeros_like(rewards), ~np.isnan(rewards)
    known = rewards[present]
    # Squares of huge rewards would overflow. Dividing by a power of 2 is exact, so it changes no other result.
    unit = 2.0 ** max(math.frexp(np.abs(known).max(initial=0))[1] - 1, 0)
    if len(known := known / unit) < 2 or np.ptp(known) <= _ROUNDING * np.abs(known).max():
        return advantages
    if config.scale == "none" and np.ptp(known) > _LARGEST / unit:
        raise SharedError(f"the rewards {rewards.tolist()} lie too far apart to train with --advantage.scale none")
    baseline = known.mean() if config.baseline == "mean" else (known.sum() - known) / (len(known) - 1)
    scale = known.std(ddof=1) + _STD_FLOOR / unit if config.scale == "std" else 1 / unit
    advantages[present] = (known - baseline) / scale
    return advantages
