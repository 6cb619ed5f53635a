"""What a loss is given and returns, and GRPO's clipped policy loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from spmd_rl.batch import Batch
from spmd_rl.config import LossConfig

_MAX_LOG_RATIO = 20.0
_KL_TURNS_LINEAR = 10.0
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


@dataclass(frozen=True, eq=False)
class Experience:
    """Sampled sequences with all that the policy loss needs to know of them, on the trainer's device."""

    batch: Batch
    advantages: Tensor  # [sequences]
    sampled_logprobs: Tensor  # [tokens] the generator's
    old_logprobs: Tensor | None = None  # [tokens] the trainer's before the step; not needed for a first update
    reference_logprobs: Tensor | None = None  # [tokens]

    @classmethod
    def of(cls, batch: Batch, advantages: ArrayLike, sampled_logprobs: ArrayLike, device: torch.device) -> "Experience":
        def flat(values: ArrayLike) -> Tensor:
            return torch.tensor(np.ravel(values), dtype=torch.float32, device=device)

        return cls(batch, flat(advantages), flat(sampled_logprobs))

    def split(self, parts: int) -> list["Experience"]:
        """Runs of consecutive sequences, as equal in number as can be."""
        pieces = []
        for indices in np.array_split(np.arange(len(self.batch)), parts):
            first, end = indices[0], indices[-1] + 1
            tokens = slice(self.batch.offsets[first], self.batch.offsets[end])
            old, reference = (x if x is None else x[tokens] for x in (self.old_logprobs, self.reference_logprobs))
            batch, advantages = self.batch.select(indices), self.advantages[first:end]
            pieces.append(Experience(batch, advantages, self.sampled_logprobs[tokens], old, reference))
        return pieces

    def with_old_logprobs(self, logprobs: Tensor) -> "Experience":
        return replace(self, old_logprobs=logprobs)

    def with_reference_logprobs(self, logprobs: Tensor) -> "Experience":
        return replace(self, reference_logprobs=logprobs)


class PolicyLoss(Loss):
    """The clipped surrogate, with truncated importance weights and a KL penalty, as a mean over tokens."""

    def __init__(self, experience: Experience, config: LossConfig) -> None:
        if config.kl_coef and experience.reference_logprobs is None:
            raise ValueError("a KL penalty needs the reference model's logprobs")
        self._experience, self._config = experience, config

    def inert(self) -> NDArray[np.bool_] | None:
        return None if self._config.kl_coef else (self._experience.advantages == 0).cpu().numpy()

    def __call__(self, scores: LossInput) -> dict[str, Tensor]:
        experience, config, at = self._experience, self._config, scores.token_index
        advantage = experience.advantages[scores.sequences[scores.owner]]
        old = scores.logprobs.detach() if experience.old_logprobs is None else experience.old_logprobs[at]
        gap = old - experience.sampled_logprobs[at]

        ratio = (scores.logprobs - old).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
        bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
        clipped = advantage * bounded < advantage * ratio
        loss = -advantage * torch.where(clipped, bounded, ratio)
        if config.importance_cap is not None:
            loss = loss * gap.exp().clamp(max=config.importance_cap)

        terms = {"entropy": scores.entropy, "clip_fraction": clipped, **mismatch_terms(gap)}
        if experience.reference_logprobs is not None:
            terms["kl"] = kl_estimate(scores.logprobs, experience.reference_logprobs[at])
            loss = loss + config.kl_coef * terms["kl"]
        count = max(experience.batch.token_count, 1)
        return {name: values.sum() / count for name, values in {"loss": loss, **terms}.items()}


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference). For huge gaps it follows its tangent, to stay finite."""
    gap = reference - logprobs
    bounded = gap.clamp(max=_KL_TURNS_LINEAR)
    return bounded.expm1() + bounded.exp() * (gap - bounded) - gap


def mismatch_terms(gap: Tensor) -> dict[str, Tensor]:
    """Per-token measures of `gap`, the trainer's logprob less the generator's."""
    gap = gap.double()
    return {
        "mismatch/mult_prob_error": gap.abs().exp(),
        # One freak token can make the plain mean as large as a broken engine does, but not this one.
        "mismatch/capped_prob_error": gap.abs().clamp(max=_OUTLIER_GAP).exp(),
        "mismatch/kl": gap.expm1() - gap,
    }
