"""One process as one rank of a large job, whose other ranks are taken to hold and to send what this one does.

Its exchanges are only counted. `compat/mirrored_groups.py` has the process groups that answer them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import torch.distributed as dist

from spmd_rl.system import distributed

type Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send", "barrier"]


class Exchange(NamedTuple):
    kind: Kind
    ranks: tuple[int, ...]  # of the group


@dataclass
class Traffic:
    """Counts of exchanges. Their bytes are those of the complete tensor: a gather's result, or a scatter's input."""

    calls: Counter[Exchange] = field(default_factory=Counter)
    bytes: Counter[Exchange] = field(default_factory=Counter)

    def add(self, other: "Traffic") -> None:
        self.calls.update(other.calls)
        self.bytes.update(other.bytes)


@dataclass
class Ledger:
    """What the played rank has done. Whoever reads it puts a new `traffic` in place, or empties `passes`."""

    traffic: Traffic = field(default_factory=Traffic)
    passes: list[list[int]] = field(default_factory=list)  # the tokens of each micro-batch, for each pass of a model
    # The ranks of each group that was used, by its name. NCCL would have a communicator for each.
    groups_used: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def count(self, kind: Kind, group: dist.ProcessGroup, size: int) -> None:
        if group.size() == 1:
            return
        if group.group_name not in self.groups_used:
            self.groups_used[group.group_name] = tuple(dist.get_process_group_ranks(group))
        exchange = Exchange(kind, self.groups_used[group.group_name])
        self.traffic.calls[exchange] += 1
        self.traffic.bytes[exchange] += size


@dataclass(frozen=True)
class MirroredMesh(distributed.Mesh):
    """The place of the played rank. It is the first of its pipeline stage, and so of every group within that."""

    is_mirrored: ClassVar[bool] = True

    ledger: Ledger = field(default_factory=Ledger)
    expert_load: float = 1.0  # the tokens that this rank's experts get in the trainer, divided by a fair share

    def barrier(self) -> None:
        pass

    def gather_objects[T](self, value: T) -> list[T]:
        return [value] * self.size

    def from_first[T](self, action: Callable[[], T]) -> T:
        return action()

    def count(self, kind: Kind, group: dist.ProcessGroup, size: int) -> None:
        """Count the bytes of an exchange that the caller has stood in for."""
        self.ledger.count(kind, group, size)
