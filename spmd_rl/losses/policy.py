"""The policy loss of GRPO and its variants."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from spmd_rl.batch import Batch
from spmd_rl.config import LossConfig
from spmd_rl.losses.base import Loss, LossInput, mismatch_terms

_MAX_LOG_RATIO = 20.0
_KL_TURNS_LINEAR = 10.0


@dataclass(frozen=True, eq=False)
class Experience:
    """Sampled sequences with all that the policy loss needs to know of them, on the trainer's device."""

    batch: Batch
    advantages: Tensor  # [sequences]
    sampled_logprobs: Tensor  # [tokens] the generator's
    old_logprobs: Tensor | None = None  # [tokens] the trainer's before the step; not needed for a first update
    reference_logprobs: Tensor | None = None  # [tokens]
    left_out: NDArray[np.bool_] | None = None  # [sequences] in the metrics, but neither in the loss nor its count

    @classmethod
    def of(cls, batch: Batch, advantages: ArrayLike, sampled_logprobs: ArrayLike, device: torch.device) -> "Experience":
        def flat(values: ArrayLike) -> Tensor:
            return torch.tensor(np.ravel(values), dtype=torch.float32, device=device)

        return cls(batch, flat(advantages), flat(sampled_logprobs))

    def split(self, parts: int) -> list["Experience"]:
        """Runs of consecutive sequences, as equal in number as can be."""
        pieces = []
        for indices in np.array_split(np.arange(len(self.batch)), parts):
            tokens = slice(self.batch.offsets[indices[0]], self.batch.offsets[indices[-1] + 1])
            old, reference = (x if x is None else x[tokens] for x in (self.old_logprobs, self.reference_logprobs))
            batch, advantages = self.batch.select(indices), self.advantages[indices[0] : indices[-1] + 1]
            left_out = None if self.left_out is None else self.left_out[indices]
            pieces.append(Experience(batch, advantages, self.sampled_logprobs[tokens], old, reference, left_out))
        return pieces

    def with_old_logprobs(self, logprobs: Tensor) -> "Experience":
        return replace(self, old_logprobs=logprobs)

    def with_reference_logprobs(self, logprobs: Tensor) -> "Experience":
        return replace(self, reference_logprobs=logprobs)

    def without(self, sequences: NDArray[np.bool_]) -> "Experience":
        return replace(self, left_out=sequences)


class PolicyLoss(Loss):
    """A surrogate with importance weights, a KL penalty and an entropy bonus. Its other terms are token means."""

    def __init__(self, experience: Experience, config: LossConfig, max_new_tokens: int = 1) -> None:
        if config.kl_coef and experience.reference_logprobs is None:
            raise ValueError("a KL penalty needs the reference model's logprobs")
        self._experience, self._config = experience, config
        lengths = experience.batch.lengths
        self._counted = counted = (lengths > 0) & (True if experience.left_out is None else ~experience.left_out)
        divisor = {
            "token": lengths[counted].sum(),
            "sequence": counted.sum() * lengths,
            "constant": counted.sum() * max_new_tokens,
        }[config.average]
        self._shares = experience.advantages.new_tensor(counted / np.maximum(divisor, 1))  # of each token, by sequence
        self._lengths = experience.advantages.new_tensor(lengths)

    def inert(self) -> NDArray[np.bool_]:
        if self._config.kl_coef or self._config.entropy_coef:
            return ~self._counted
        return ~self._counted | (self._experience.advantages == 0).cpu().numpy()

    def __call__(self, scores: LossInput) -> dict[str, Tensor]:
        experience, config, at = self._experience, self._config, scores.token_index
        sequence = scores.sequences[scores.owner]
        old = scores.logprobs.detach() if experience.old_logprobs is None else experience.old_logprobs[at]
        log_ratio, gap = scores.logprobs - old, old - experience.sampled_logprobs[at]
        if config.ratio == "sequence":
            log_ratio = scores.sum_per_sequence(log_ratio)[scores.owner] / self._lengths[sequence]

        loss, clipped = _surrogate(scores.logprobs, log_ratio, experience.advantages[sequence], config)
        terms = {"entropy": scores.entropy, "clip_fraction": clipped, **mismatch_terms(gap)}
        if config.importance_cap is not None:
            exponent = scores.sum_per_sequence(gap)[scores.owner] if config.importance_level == "sequence" else gap
            weights, terms["importance_clip_fraction"] = importance_weights(exponent, config)
            loss = loss * weights
        if experience.reference_logprobs is not None:
            terms["kl"] = kl_estimate(scores.logprobs, experience.reference_logprobs[at], config.kl_estimator)
            loss = loss + config.kl_coef * terms["kl"]
        if config.entropy_coef:
            loss = loss - config.entropy_coef * scores.entropy
        count = max(experience.batch.token_count, 1)
        return {"loss": (loss * self._shares[sequence]).sum()} | {name: x.sum() / count for name, x in terms.items()}


def _surrogate(logprobs: Tensor, log_ratio: Tensor, advantage: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether a clip decided it."""
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    if config.objective == "cispo":
        return -advantage * bounded.detach() * logprobs, bounded != ratio
    used = torch.where(advantage * bounded < advantage * ratio, bounded, ratio)
    if config.dual_clip is not None:
        used = torch.where(advantage < 0, used.clamp(max=config.dual_clip), used)
    return -advantage * used, used != ratio


def importance_weights(log_weights: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """The weights, and which of them were beyond a bound."""
    weights = log_weights.exp()
    bounded = weights.clamp(config.importance_floor, config.importance_cap)
    beyond = bounded != weights
    return bounded.masked_fill(beyond, 0) if config.importance_mode == "mask" else bounded, beyond


def kl_estimate(logprobs: Tensor, reference: Tensor, estimator: str = "k3") -> Tensor:
    """An estimate of KL(policy || reference) from each sampled token."""
    gap = reference - logprobs
    if estimator == "k3":  # for huge gaps it follows its tangent, to stay finite
        bounded = gap.clamp(max=_KL_TURNS_LINEAR)
        return bounded.expm1() + bounded.exp() * (gap - bounded) - gap
    k2 = gap.square() / 2
    # k1's own gradient is 0 on average, and would hold the policy to nothing. k2's is that of the divergence.
    return k2 if estimator == "k2" else k2 - k2.detach() - gap.detach()
