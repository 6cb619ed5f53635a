"""The job that a dry run plans for, or that a rehearsal plays one rank of."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

from spmd_rl.config.limits import RANKS
from spmd_rl.config.section import Section
from spmd_rl.config.values import bounded, flag_of


@dataclass(frozen=True)
class PlanConfig(Section):
    """The job that a dry run plans for, or that a rehearsal plays one rank of."""

    section_name = "plan"

    gpus: int | None = bounded(None, ge=1, le=RANKS)
    """The total number of GPUs. Unset: the fewest that the layout needs."""
    gpu_gib: float | None = bounded(None, gt=0, le=2**20)
    """The memory of each GPU, in GiB. Unset: that of --plan.card or of this machine's GPU, or else an H100's."""
    card: Literal["auto", "a100", "h100", "h200", "b200"] = "auto"
    """The card for a dry run's estimates. auto: this machine's if it is one of these, and else an H100."""
    gpus_per_node: int = bounded(8, ge=1, le=RANKS)
    """The GPUs of one node, for the time of the exchanges."""
    link_speed: float = bounded(300.0, gt=0)
    """The GB/s at which a GPU sends within its node, for the time of the exchanges."""
    network_speed: float = bounded(40.0, gt=0)
    """The GB/s at which a GPU sends to another node, for the time of the exchanges."""
    lengths: tuple[int, ...] = bounded((), ge=1)
    """Typical completion lengths, all equally common. Unset: the limit, or in a rehearsal of DP alone the model's."""
    expert_load: float = bounded(2.0, ge=1)
    """Under EP, the tokens that the busiest rank's experts get in training, divided by a fair share."""
    stage: int | None = bounded(None, ge=0)
    """The pipeline rank that a rehearsal plays, from 0. Unset: the one that likely needs the most memory."""
    steps: int = bounded(2, ge=2)
    """The steps of a rehearsal. The first compiles kernels, and is not timed."""

    @property
    def is_set(self) -> bool:
        return self != PlanConfig()

    def flags_set(self, *names: str) -> list[str]:
        """Return the flags of those of the named options, or else of all, that differ from their defaults."""
        flags = []
        for option in fields(self):
            if (option.name in names or not names) and getattr(self, option.name) != option.default:
                flags.append(flag_of(f"plan.{option.name}"))
        return flags

    def problems(self, dry_run: bool, rehearse: bool, stages: int) -> Iterator[str]:
        if dry_run and rehearse:
            yield "--dry-run and --rehearse exclude each other; give one of them"
        if self.is_set and not (dry_run or rehearse):
            flags = ", ".join(self.flags_set())
            yield f"the --plan options ({flags}) need --dry-run or --rehearse; a real run plans for its own GPUs"
        if dry_run:
            for flag in self.flags_set("stage", "steps"):
                yield f"{flag} needs --rehearse"
        if rehearse and self.card != "auto":
            yield "--plan.card needs --dry-run; a rehearsal measures the card that it has"
        if self.stage is not None and self.stage >= stages:
            yield f"--plan.stage {self.stage} must be below --parallel.pp, which is {stages}"
