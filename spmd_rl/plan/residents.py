"""The models on a rank, as a list. Each says what it holds in each phase of a step, and which saving frees that."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from spmd_rl.config import AlgorithmConfig
from spmd_rl.config.models import REFERENCE
from spmd_rl.plan.footprint import Footprint, Workload
from spmd_rl.plan.towers import TowerFootprint

type Phase = Literal["generate", "run a frozen model", "train", "update"]

# The memory savings, each in the words that a run prints.
RECOMPUTE = "activations recomputed"
SLEEP = "generator asleep while training"
RELEASE_GRADS = "gradients released while generating"
OFFLOAD_OPTIMIZER = "optimizer offloaded"


def offload_saving(role: str) -> str:
    """Name the saving that keeps a frozen model on the host between its passes."""
    return f"{role} offloaded"


@dataclass(frozen=True)
class Allocation:
    """Bytes that are always on the device, unless a saving frees them in the phases that do not need them."""

    name: str
    size: int
    saving: str | None = None
    needed_in: tuple[Phase, ...] = ()
    host_size: int = 0  # what it takes on the host under the saving
    window_size: int | None = None  # if under the saving only this much of it is on the device at one time

    def device_size(self, phase: Phase, savings: Collection[str]) -> int:
        if self.saving not in savings:
            return self.size
        if phase not in self.needed_in:
            return 0
        if self.window_size is not None:
            return self.window_size
        return self.size


@dataclass(frozen=True)
class ModelPass:
    """Micro-batches go through a model in this phase, and take what its footprint says."""

    phase: Phase
    footprint: Footprint

    def activation_bytes(self, tokens: int, recompute: bool) -> float:
        return self.footprint.micro_batch_bytes(tokens, self._drops_activations(recompute))

    def tokens_within(self, room: float, recompute: bool) -> int:
        return self.footprint.tokens_within(room, self._drops_activations(recompute))

    def _drops_activations(self, recompute: bool) -> bool:
        """A frozen model has no backward pass to keep them for."""
        return recompute or self.phase == "run a frozen model"


class Residents:
    """What all models hold on one rank. The KV cache is not among that: it gets what they leave."""

    def __init__(self, policy: Footprint, workload: Workload, config: AlgorithmConfig, ranks: int, device: str) -> None:
        self._allocations: list[Allocation] = []
        self.passes: list[ModelPass] = []
        self.state_bytes = 0  # the rank's part of a checkpoint
        self._add_trained(policy, prefix="")
        self._allocations.append(Allocation("streamed copy", policy.streamed, SLEEP, ("generate",)))
        self._allocations.append(Allocation("generator's adapter", policy.served_adapter, SLEEP, ("generate",)))
        self._add_towers(TowerFootprint(policy.model, workload, config, ranks, device))
        self._allocations.append(Allocation("int8 weights", policy.int8_weights, SLEEP, ("generate",)))
        for extra in workload.extra_models:
            footprint = Footprint(extra.model, workload, replace(config, parallel=extra.parallel), ranks, device)
            if extra.trains:
                self._add_trained(footprint, prefix=f"{extra.role}'s ")
            else:
                self._add_frozen(footprint, extra.role)

    def on_device(self, phase: Phase, savings: Collection[str]) -> dict[str, int]:
        """Return the bytes on the device in this phase, by what they hold."""
        sizes = {}
        for allocation in self._allocations:
            size = allocation.device_size(phase, savings)
            is_offloaded = allocation.saving in savings and allocation.window_size is not None
            if size:
                sizes[f"offloaded {allocation.name}" if is_offloaded else allocation.name] = size
        return sizes

    def on_host(self, savings: Collection[str]) -> dict[str, int]:
        """Return the bytes that these savings move to the host, by what they hold."""
        sizes = {}
        for allocation in self._allocations:
            if allocation.host_size and allocation.saving in savings:
                sizes[allocation.name] = allocation.host_size
        return sizes

    def _add_trained(self, footprint: Footprint, prefix: str) -> None:
        self._allocations += [
            Allocation(f"{prefix}weights", footprint.weights),
            Allocation(f"{prefix}gradients", footprint.grads, RELEASE_GRADS, ("run a frozen model", "train", "update")),
            Allocation(
                f"{prefix}optimizer",
                footprint.optimizer,
                OFFLOAD_OPTIMIZER,
                needed_in=("update",),
                host_size=footprint.optimizer_on_host,
                window_size=footprint.optimizer_windows,
            ),
        ]
        self.passes.append(ModelPass("train", footprint))
        self.state_bytes += footprint.optimizer_on_host

    def _add_towers(self, towers: TowerFootprint) -> None:
        """A tower may run in any phase but the update, beside whatever else that holds."""
        self._allocations += [
            Allocation("vision tower", towers.weights + towers.activations),
            Allocation("pictures' embeddings", towers.embeddings),
            Allocation("tower's gradients", towers.grads, RELEASE_GRADS, ("run a frozen model", "train", "update")),
            Allocation("tower's optimizer", towers.optimizer, OFFLOAD_OPTIMIZER, host_size=towers.optimizer),
        ]
        self.state_bytes += towers.optimizer

    def _add_frozen(self, footprint: Footprint, role: str) -> None:
        size = footprint.weights
        self._allocations.append(Allocation(role, size, offload_saving(role), ("run a frozen model",), host_size=size))
        if role != REFERENCE:  # a copy of the policy runs in far less room than the policy trains in
            self.passes.append(ModelPass("run a frozen model", footprint))
