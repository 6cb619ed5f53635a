"""Helpers for a step with several updates: leaving filtered samples out of a loss, and averaging the metrics."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import numpy as np

from spmd_rl.batch import Batch, Metrics
from spmd_rl.losses.base import LossFunction
from spmd_rl.losses.mismatch import MISMATCH_NAMES, fresh_tokens
from spmd_rl.losses.passes import no_loss


def leave_out_filtered(batch: Batch, make_loss: Callable[[Batch], LossFunction]) -> tuple[Batch, LossFunction]:
    """Return the batch and the loss for `forward_backward`. The loss is made without the samples marked `left_out`.

    The trainer still measures those. They come last in its batch, where they move none of the loss's indices.
    """
    kept = batch.select(np.flatnonzero(~batch.left_out))
    reordered = kept + batch.select(np.flatnonzero(batch.left_out))
    if not kept.token_count:
        return reordered, no_loss
    return reordered, make_loss(kept)


class UpdateMetrics:
    """Turns the metrics of one model's updates into those of the step."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._values = defaultdict[str, list[float]](list)
        self._weights = defaultdict[str, list[int]](list)

    def add(self, batch: Batch, metrics: Metrics) -> None:
        """Record one update. Its terms count by the batch's tokens, and its mismatch by those sampled in this step."""
        fresh_count = int(fresh_tokens(batch).sum())
        for name, value in metrics.items():
            self._values[name].append(value)
            self._weights[name].append(fresh_count if name in MISMATCH_NAMES else batch.token_count)

    def averages(self) -> Metrics:
        """Return each metric's mean over the updates. `skipped_updates` is their sum, and `lr` the last one's."""
        return {self._prefix + name: self._average(name) for name in self._values}

    def _average(self, name: str) -> float:
        values = self._values[name]
        if name == "skipped_updates":
            return sum(values)
        if name in ("lr", "loss_scale"):
            return values[-1]
        if name == "grad_norm":
            return fmean(values)
        weights = self._weights[name]
        total = max(sum(weights), 1)
        return sum(value * (weight / total) for value, weight in zip(values, weights, strict=True))
