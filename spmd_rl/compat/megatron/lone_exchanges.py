"""Megatron makes its exchanges also in a group of one rank, where all is in place already.

NCCL then takes time and memory to start a communicator for each such group. gloo makes three copies of the model's size
in every update, and the holes that they leave in the heap let the process grow.
"""

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def _unless_alone(exchange: Callable[..., object]) -> Callable[..., object]:
    def call(output: Tensor, source: Tensor, *, group: ProcessGroup, async_op: bool, **options: object) -> object:
        if group.size() == 1 and output.is_set_to(source) and not async_op:
            return None
        return exchange(output, source, group=group, async_op=async_op, **options)

    return call


@contextlib.contextmanager
def skipped_by_optimizer() -> Iterator[None]:
    """Wrap the building of an optimizer, and its gradient's norm."""
    if dist.get_world_size() > 1:
        yield
        return
    with mock.patch.object(dist, "all_reduce", _keep_values), mock.patch.object(dist, "all_gather_object", _gather_own):
        yield


def _keep_values(*_: object, **__: object) -> None:
    pass


def _gather_own(gathered: list[object], own: object, group: ProcessGroup | None = None) -> None:
    gathered[0] = own


def apply() -> None:
    from megatron.core.distributed import param_and_grad_buffer as buffers

    buffers.dist_all_gather_func = _unless_alone(buffers.dist_all_gather_func)
    buffers.dist_reduce_scatter_func = _unless_alone(buffers.dist_reduce_scatter_func)
