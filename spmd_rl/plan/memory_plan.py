"""What the memory planner decides, and how a run says it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from spmd_rl.plan.footprint import GIB
from spmd_rl.plan.residents import Phase


@dataclass(frozen=True)
class Usage:
    """The bytes on the device at one moment, by what they hold."""

    phase: Phase
    parts: Mapping[str, float]
    models: float = 0  # those of the parts that are the models' own

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def cache(self) -> float:
        return self.parts.get("KV cache", 0)


@dataclass(frozen=True)
class MemoryPlan:
    kv_cache_bytes: int
    micro_batch_tokens: int
    savings: frozenset[str] = frozenset()
    peak_bytes: int = 0  # estimated, in the fullest phase
    host_bytes: int = 0
    keeps_logits: bool = False
    state_copy_bytes: int = 0  # on the host while a checkpoint is written. With 0, the next update waits for the disk
    fullest_micro_batch: int = 0  # the tokens that one may really have
    keeps_fp8_weights: bool = False
    usage_by_phase: Mapping[Phase, Usage] = field(default_factory=dict, compare=False)  # at each one's fullest

    def describe(self, in_use: int = 0) -> str:
        """Say the plan in one line. `in_use` is what the device held before, and counts in the peak."""
        if not self.peak_bytes:
            return self.describe_choices()
        return f"{self.describe_choices()}; {self.describe_peak(in_use)}"

    def describe_choices(self) -> str:
        text = f"micro-batch {self.micro_batch_tokens} tokens, " if self.micro_batch_tokens else ""
        if self.kv_cache_bytes:
            text = f"KV cache {self.kv_cache_bytes / GIB:.3g} GiB, {text}"
        return text + (", ".join(sorted(self.savings)) or "everything stays in place")

    def describe_peak(self, in_use: int = 0) -> str:
        text = f"estimated peak {(in_use + self.peak_bytes) / GIB:.3g} GiB"
        if self.host_bytes:
            text += f", and {self.host_bytes / GIB:.3g} GiB of the host's memory for each rank"
        return text

    def describe_saving(self) -> str:
        if not self.state_copy_bytes:
            return "in the background, but the host lacks room for a copy, so the next update waits for the disk"
        return f"in the background, from a copy of {self.state_copy_bytes / GIB:.3g} GiB in the host's memory"
