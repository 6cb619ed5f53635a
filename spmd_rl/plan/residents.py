"""The models on a rank, as a list. Each says what it holds in each phase of a step, and what it can give up."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from spmd_rl.config import RunConfig
from spmd_rl.plan.footprint import Footprint, Workload

type Phase = Literal["generate", "score", "train", "update"]

# The measures, each in the words that a run prints.
RECOMPUTE, SLEEP = "activations recomputed", "generator asleep while training"
RELEASE_GRADS, OFFLOAD_OPTIMIZER = "gradients released while generating", "optimizer offloaded"


def offloading(role: str) -> str:
    return f"{role} offloaded"


@dataclass(frozen=True)
class Holding:
    """Bytes that are always on the device, or once the `measure` is taken, only when they are `needed`."""

    what: str
    size: int
    measure: str | None = None
    needed: tuple[Phase, ...] = ()
    on_host: int = 0  # what the measure then takes there
    passing: int | None = None  # if only this much of it is then on the device at one time

    def on_device(self, phase: Phase, measures: Collection[str]) -> int:
        if self.measure not in measures:
            return self.size
        return 0 if phase not in self.needed else self.size if self.passing is None else self.passing


@dataclass(frozen=True)
class Resident:
    holdings: tuple[Holding, ...]
    passes: tuple[Phase, Footprint] | None = None  # when micro-batches go through it, and what they take


def residents(size: Footprint, workload: Workload, config: RunConfig, ranks: int, device: str) -> list[Resident]:
    """`size` is the policy's. The generator's cache is not among them: it gets what they leave."""
    models = [_trained(size)]
    copies = {"streamed copy": size.streamed, "generator's adapter": size.served_adapter}
    models.append(Resident(tuple(Holding(what, each, SLEEP, ("generate",)) for what, each in copies.items())))
    for each in workload.further:
        own = Footprint(each.model, workload, replace(config, parallel=each.parallel), ranks, device)
        weights = Holding(each.role, own.weights, offloading(each.role), ("score",), own.weights)
        # A copy of the policy scores in far less room than that trains in.
        frozen = Resident((weights,), None if each.role == "reference" else ("score", own))
        models.append(_trained(own, f"{each.role}'s ") if each.trains else frozen)
    return models


def _trained(size: Footprint, whose: str = "") -> Resident:
    grads = Holding(f"{whose}gradients", size.grads, RELEASE_GRADS, ("score", "train", "update"))
    optimizer = Holding(
        f"{whose}optimizer", size.optimizer, OFFLOAD_OPTIMIZER, ("update",), size.optimizer_on_host, size.windows
    )
    return Resident((Holding(f"{whose}weights", size.weights), grads, optimizer), ("train", size))


def held(models: Iterable[Resident], phase: Phase, measures: Collection[str]) -> dict[str, int]:
    sizes = ((each.what, each.on_device(phase, measures)) for model in models for each in model.holdings)
    return {what: size for what, size in sizes if size}


def hosted(models: Iterable[Resident], measures: Collection[str]) -> dict[str, int]:
    holdings = (holding for model in models for holding in model.holdings)
    return {each.what: each.on_host for each in holdings if each.on_host and each.measure in measures}
