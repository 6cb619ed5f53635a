"""Keeps the data-parallel copies of the model in step: gradients are reduced, and updated weights gathered.

Both go bucket by bucket beside the computation: the reduction during an update's last backward pass, and the
gather during the next forward pass.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.utils import get_model_config, unwrap_model

from spmd_rl.trainer.megatron.attention import PackedSelfAttention


class Replicas:
    """The exchanges between the data-parallel ranks. All methods are collective."""

    def __init__(self, chunks: list[DistributedDataParallel]) -> None:
        self._chunks = chunks
        self._overlaps = chunks[0].ddp_config.overlap_grad_reduce
        self.has_grads = False
        self._reduction_started = False
        self._reduction_finished = False
        self._loss_scale = 1.0  # by which the buffers' gradients are too large
        if self._overlaps:
            for chunk in chunks:
                _await_weights_used_directly(chunk)

    @contextlib.contextmanager
    def accumulating(self, last: bool, loss_scale: float = 1.0) -> Iterator[None]:
        """Wrap backward passes. If they are an update's `last`, the final one starts the reduction.

        Their loss is multiplied by `loss_scale`, which must be the same in all of an update. The reduction undoes that.
        """
        if self._reduction_started:
            raise RuntimeError("the gradients are already being reduced; call optim_step first")
        model_config = get_model_config(self._chunks[0])
        self._loss_scale = loss_scale
        if loss_scale != 1:
            model_config.grad_scale_func = lambda loss: loss * loss_scale
        else:
            model_config.grad_scale_func = None
        if last:
            model_config.no_sync_func = self._no_reduction  # Megatron's schedule leaves it for the final pass
            yield
        else:
            model_config.no_sync_func = None
            with self._no_reduction():
                yield
        self.has_grads = True
        self._reduction_started = last

    def reduce_gradients(self) -> None:
        """Leave each rank with the sum of its own slice of every bucket."""
        if not self.has_grads:
            raise RuntimeError("there are no gradients; call forward_backward first")
        if self._reduction_finished:
            return
        if self._overlaps and not self._reduction_started:
            for chunk in self._chunks:
                chunk.start_grad_sync()
        finalize_model_grads(self._chunks)
        if self._loss_scale != 1:
            for chunk in self._chunks:
                chunk.scale_gradients(torch.tensor(1 / self._loss_scale))
        self._reduction_started = True
        self._reduction_finished = True

    def gather_gradients(self) -> None:
        """Leave each rank with the complete sum."""
        self.reduce_gradients()
        for chunk in self._chunks:
            for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
                group = buffer.data_parallel_group
                for bucket in buffer.buckets:
                    local_sum = bucket.grad_data.view(group.size(), -1)[group.rank()].clone()
                    dist.all_gather_single(bucket.grad_data, local_sum, group)

    def weights_changed(self) -> None:
        """Call this once each rank has written its own slice of the weights. It also clears the gradients."""
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
            chunk.reset_param_sync_dispatch_state()
        self.has_grads = False
        self._reduction_started = False
        self._reduction_finished = False

    def clear_gradients(self) -> None:
        """Drop the gradients that an update's first pass has left as it failed."""
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
            chunk.zero_grad()  # any that it has not yet added to the buffers

    @torch.no_grad()
    def gather_weights(self) -> None:
        """Finish the gather now, for a reader other than the forward pass."""
        if not self._overlaps:
            return
        for chunk in self._chunks:
            for group in (*reversed(chunk.bucket_groups), *reversed(chunk.expert_parallel_bucket_groups)):
                group.finish_param_sync()

    @contextlib.contextmanager
    def grads_released(self) -> Iterator[None]:
        """Free the gradient buffers for a while."""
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


def _await_weights_used_directly(chunk: DistributedDataParallel) -> None:
    """Megatron waits for a weight when its module is called. We call neither the query and key norms nor the head."""

    def wait(weights: Iterable[torch.nn.Parameter], *_: object) -> None:
        for weight in weights:
            if weight.requires_grad:
                chunk.param_to_bucket_group[weight].finish_param_sync()

    model = unwrap_model(chunk)
    for module in model.modules():
        if isinstance(module, PackedSelfAttention):
            module.register_forward_pre_hook(functools.partial(wait, list(module.parameters())))
    if model.post_process:
        model.decoder.register_forward_hook(functools.partial(wait, list(model.output_layer.parameters())))
