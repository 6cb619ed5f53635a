"""Megatron makes a new group for each purpose, even one of all ranks. NCCL takes hundreds of MiB for each that is used.

Here the world's group serves for the gradient's norm, and for data or tensor parallelism that spans all ranks. These
never exchange at the same time. A pipeline and experts keep their own groups, since their exchanges can overlap others.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch.distributed as dist

_PURPOSES = (
    "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP",
    "DATA_PARALLEL_GROUP_WITH_CP",
    "TENSOR_MODEL_PARALLEL_GROUP",
)


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Wrap the making of Megatron's groups."""
    from megatron.core import parallel_state

    create_new_group = parallel_state.create_group

    def create_group(ranks: list[int], *, group_desc: str, **options: object) -> dist.ProcessGroup | None:
        if group_desc in _PURPOSES and len(ranks) == dist.get_world_size():
            return dist.group.WORLD
        return create_new_group(ranks, group_desc=group_desc, **options)

    with mock.patch.object(parallel_state, "create_group", create_group):
        yield
