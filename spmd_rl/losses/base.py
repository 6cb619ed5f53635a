"""What a loss is given and returns."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_OUTLIER_GAP = 5.0


@dataclass(frozen=True, eq=False)
class LossInput:
    """The model's fp32 scores for the trained tokens of one micro-batch. There may be none."""

    logprobs: Tensor  # [tokens]
    entropy: Tensor  # [tokens]
    logprobs_at_ids: Tensor  # [tokens, k] at `Loss.ids`; k is 0 without them
    token_index: Tensor  # [tokens] indexes the batch's flat per-token values
    sequences: Tensor  # [sequences] indexes the batch's per-sequence values
    owner: Tensor  # [tokens] indexes `sequences`
    ids: Tensor | None = None  # [tokens, k] those ids, where the model chose them as its likeliest

    def sum_per_sequence(self, values: Tensor) -> Tensor:
        """Sums of per-token `values` over each whole sequence, in the order of `sequences`."""
        return values.new_zeros(len(self.sequences)).index_add(0, self.owner, values)


class Loss(ABC):
    """A loss over one update's batch, called once for each micro-batch.

    Gradients and returned terms are summed over micro-batches and ranks. So a loss divides each term by a count
    taken from the whole batch, and then no result depends on how the batch was cut.
    """

    ids: Tensor | None = None
    """[trained tokens of the batch, k]: further ids whose logprobs the loss wants."""

    def inert(self) -> NDArray[np.bool_] | None:
        """Which sequences cannot have a gradient. They get no backward pass."""
        return None

    @abstractmethod
    def __call__(self, scores: LossInput) -> dict[str, Tensor]:
        """Scalars to log, always under the same names. The one named `loss` is differentiated."""


def lasting_mismatch(terms: dict[str, float], tokens: int) -> float:
    """The capped mean, less the share of one token that reached the cap, which alone decides a mean over few."""
    capped = terms["mismatch/capped_prob_error"]
    has_outlier = terms["mismatch/mult_prob_error"] > capped * (1 + 1e-6)
    return capped - math.expm1(_OUTLIER_GAP) / tokens if tokens and has_outlier else capped


def mismatch_terms(gap: Tensor) -> dict[str, Tensor]:
    """Per-token measures of `gap`, the trainer's logprob less the generator's."""
    gap = gap.double()
    return {
        "mismatch/mult_prob_error": gap.abs().exp(),
        # One freak token can make the plain mean as large as a broken engine does, but not this one.
        "mismatch/capped_prob_error": gap.abs().clamp(max=_OUTLIER_GAP).exp(),
        "mismatch/kl": gap.expm1() - gap,
    }
