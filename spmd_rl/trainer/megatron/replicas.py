"""Keeps the data-parallel copies of the model in step: gradients are reduced, and updated weights gathered.

Both go bucket by bucket beside the computation: the reduction during an update's last backward pass, and the
gather during the next forward pass.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.utils import get_model_config, unwrap_model

from spmd_rl.trainer.megatron.attention import PackedSelfAttention


class Replicas:
    """All methods are collective. `chunks` are in Megatron's DDP."""

    def __init__(self, chunks: list[Any]) -> None:
        self._chunks, self._overlaps = chunks, chunks[0].ddp_config.overlap_grad_reduce
        self.has_grads = self._reducing = self._reduced = False
        if self._overlaps:
            for chunk in chunks:
                _await_weights_used_directly(chunk)

    @contextlib.contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        """Around backward passes. If they are an update's `last`, the final one starts the reduction."""
        if self._reducing:
            raise RuntimeError("the gradients are already being reduced; call optim_step first")
        get_model_config(self._chunks[0]).no_sync_func = self._no_reduction if last else None
        with contextlib.nullcontext() if last else self._no_reduction():
            yield
        self.has_grads, self._reducing = True, last

    def reduce_gradients(self) -> None:
        """Leave each rank with the sum of its own slice of every bucket."""
        if not self.has_grads:
            raise RuntimeError("there are no gradients; call forward_backward first")
        if self._reduced:
            return
        for chunk in self._chunks if self._overlaps and not self._reducing else ():
            chunk.start_grad_sync()
        finalize_model_grads(self._chunks)
        self._reducing = self._reduced = True

    def gather_gradients(self) -> None:
        """Leave each rank with the whole sum."""
        self.reduce_gradients()
        for buffer in (each for chunk in self._chunks for each in (*chunk.buffers, *chunk.expert_parallel_buffers)):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                own = bucket.grad_data.view(group.size(), -1)[group.rank()].clone()
                dist.all_gather_single(bucket.grad_data, own, group)

    def weights_changed(self) -> None:
        """Each rank has written its own slice of the weights. The gradients are spent."""
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
            chunk.reset_param_sync_dispatch_state()
        self.has_grads = self._reducing = self._reduced = False

    def clear_gradients(self) -> None:
        """After an update's first pass has failed."""
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
            chunk.zero_grad()  # any that it has not yet added to the buffers

    @torch.no_grad()
    def gather_weights(self) -> None:
        """Finish the gather now, for a reader other than the forward pass."""
        for chunk in self._chunks if self._overlaps else ():
            for group in (*reversed(chunk.bucket_groups), *reversed(chunk.expert_parallel_bucket_groups)):
                group.finish_param_sync()

    @contextlib.contextmanager
    def grads_released(self) -> Iterator[None]:
        if self.has_grads:
            raise RuntimeError("releasing the gradients now would lose them; call optim_step first")
        for chunk in self._chunks:
            chunk.offload_grad_buffers(synchronize=False, empty_cache=False)
        yield
        for chunk in self._chunks:
            chunk.restore_grad_buffers(synchronize=False)

    @contextlib.contextmanager
    def _no_reduction(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for chunk in self._chunks:
                stack.enter_context(chunk.no_sync())
            yield


def _await_weights_used_directly(chunk: Any) -> None:
    """Megatron waits for a weight when its module is called. We call neither the query and key norms nor the head."""

    def wait(weights: Iterable[torch.nn.Parameter], *_: Any) -> None:
        for weight in (each for each in weights if each.requires_grad):
            chunk.param_to_bucket_group[weight].finish_param_sync()

    model = unwrap_model(chunk)
    for module in model.modules():
        if isinstance(module, PackedSelfAttention):
            module.register_forward_pre_hook(functools.partial(wait, list(module.parameters())))
    if model.post_process:
        model.decoder.register_forward_hook(functools.partial(wait, list(model.output_layer.parameters())))
