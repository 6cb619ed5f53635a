"""Advantages from the rewards of groups of samples, or from a critic's values."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spmd_rl.batch import Ints
from spmd_rl.config import AdvantageConfig, OverlongConfig
from spmd_rl.errors import SharedError

_LARGEST = 1e15  # beyond this, the square of a gradient overflows fp32
_STD_FLOOR = 1e-6
_ROUNDING = 1e-12  # rewards this close, relative to their size, are one number summed in different orders


def group_advantages(rewards: ArrayLike, config: AdvantageConfig) -> NDArray[np.float64]:
    """Advantages for `rewards` [groups, samples]. A missing reward (NaN) gets 0 and moves no other."""
    rewards = np.asarray(rewards, np.float64)
    advantages = np.stack([_one_group(group, config) for group in rewards])
    if config.scale == "batch" and advantages.any():
        advantages /= np.nanstd(rewards, ddof=1) + _STD_FLOOR
    return advantages


def gae(rewards: ArrayLike, values: ArrayLike, offsets: Ints, gamma: float, lam: float) -> NDArray[np.float64]:
    """Generalized advantage estimates from each token's reward and value. Nothing follows a sequence's end."""
    rewards, values, lengths = np.asarray(rewards, np.float64), np.asarray(values, np.float64), np.diff(offsets)
    following = np.roll(values, -1)
    following[offsets[1:][lengths > 0] - 1] = 0
    advantages = rewards + gamma * following - values
    for from_the_end in range(2, lengths.max(initial=0) + 1):
        tokens = offsets[1:][lengths >= from_the_end] - from_the_end
        advantages[tokens] += gamma * lam * advantages[tokens + 1]
    return advantages


def whitened(advantages: NDArray[np.float64], counted: NDArray[np.bool_]) -> NDArray[np.float64]:
    known = advantages[counted]
    return (advantages - known.mean()) / (known.std(ddof=1) + _STD_FLOOR) if len(known) > 1 else advantages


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
    if config.scale != "std" and np.ptp(known) > _LARGEST / unit:
        raise SharedError(
            f"the rewards {rewards.tolist()} lie too far apart to train with --advantage.scale {config.scale}"
        )
    baseline = known.mean() if config.baseline == "mean" else (known.sum() - known) / (len(known) - 1)
    scale = known.std(ddof=1) + _STD_FLOOR / unit if config.scale == "std" else 1 / unit
    advantages[present] = (known - baseline) / scale
    return advantages
