"""What a loss is given and returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.batch import Batch

FRESH = "lag/fresh"  # the share of the tokens that today's weights have sampled
_OUTLIER_GAP = 5.0


class OwnRows:
    """Per-token values on the host, of just the tokens that this rank works on. Index it as if it had the batch's."""

    def __init__(self, token_index: Tensor, values: Tensor) -> None:
        (self._tokens, self._rows), self._values = token_index.sort(), values

    def __getitem__(self, token_index: Tensor) -> Tensor:
        places = torch.searchsorted(self._tokens, token_index)
        if (places == len(self._tokens)).any() or not torch.equal(self._tokens[places], token_index):
            raise LookupError("these values are another rank's: the two models must deal the batch alike")
        return self._values[self._rows[places]]


def sent(values: Tensor, device: torch.device) -> Tensor:
    """From the host, without waiting for the device."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def rows_of(column: Tensor | OwnRows, token_index: Tensor, device: torch.device) -> Tensor:
    """On the `device`, wherever the column lies. The index is on the host."""
    if isinstance(column, Tensor) and not column.is_cpu:
        return column[sent(token_index, device)]
    return sent(column[token_index], device)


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
    host_index: Tensor | None = None  # `token_index` on the host

    def take(self, column: Tensor | OwnRows | NDArray[Any]) -> Tensor:
        """These tokens' part of a per-token column. One that lies on the host costs the device only that part."""
        index = self.token_index.cpu() if self.host_index is None else self.host_index
        return rows_of(
            torch.from_numpy(column) if isinstance(column, np.ndarray) else column, index, self.logprobs.device
        )

    def sum_per_sequence(self, values: Tensor) -> Tensor:
        """Sums of per-token `values` over each whole sequence, in the order of `sequences`."""
        return values.new_zeros(len(self.sequences)).index_add(0, self.owner, values)


class Loss(ABC):
    """A loss over one update's batch, called once for each micro-batch.

    Gradients and returned terms are summed over micro-batches and ranks. So a loss divides each term by a count
    taken from the whole batch, and then no result depends on how the batch was cut.
    """

    ids: Tensor | OwnRows | None = None
    """[trained tokens of the batch, k]: further ids whose logprobs the loss wants."""

    def inert(self) -> NDArray[np.bool_] | None:
        """Which sequences cannot have a gradient. They get no backward pass."""
        return None

    @abstractmethod
    def __call__(self, scores: LossInput) -> dict[str, Tensor]:
        """Scalars to log, always under the same names. The one named `loss` is differentiated."""


def lasting_mismatch(terms: dict[str, float], tokens: int) -> float:
    """The capped mean, less the share of one token that reached the cap, which alone decides a mean over few."""
    capped, tokens = terms["mismatch/capped_prob_error"], round(tokens * terms.get(FRESH, 1))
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


class Mismatch:
    """The means of `mismatch_terms` over a batch. Tokens that earlier weights have sampled are left out."""

    def __init__(self, batch: Batch) -> None:
        self._fresh = torch.from_numpy(batch.per_token["age"] == 0) if "age" in batch.per_token else None
        self._all = max(batch.token_count, 1)
        self._count = self._all if self._fresh is None else max(int(self._fresh.sum()), 1)

    def __call__(self, scores: LossInput, gap: Tensor) -> dict[str, Tensor]:
        """A micro-batch's part of them."""
        if self._fresh is None:
            return {name: values.sum() / self._count for name, values in mismatch_terms(gap).items()}
        fresh = scores.take(self._fresh)
        means = {name: values.where(fresh, 0).sum() / self._count for name, values in mismatch_terms(gap).items()}
        return means | {FRESH: fresh.double().sum() / self._all}


class Guarded(Loss):
    """A user's loss, which may be a plain function, with the terms that the check on the mismatch needs."""

    def __init__(self, loss: Callable[[LossInput], dict[str, Tensor]], batch: Batch) -> None:
        self._loss, self._columns, self._mismatch = loss, batch.per_token, Mismatch(batch)
        self.ids = loss.ids if isinstance(loss, Loss) else None

    def inert(self) -> NDArray[np.bool_] | None:
        return self._loss.inert() if isinstance(self._loss, Loss) else None

    def __call__(self, scores: LossInput) -> dict[str, Tensor]:
        if "mismatch/capped_prob_error" in (terms := self._loss(scores)):
            return terms
        old = (
            scores.take(self._columns["old_logprobs"]) if "old_logprobs" in self._columns else scores.logprobs.detach()
        )
        return terms | self._mismatch(scores, old - scores.take(self._columns["sampled_logprobs"]))
