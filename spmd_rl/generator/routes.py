"""Records the experts that each token went to, under its slot in the KV cache.

So a cached prompt has its routes with it, and a step costs the host nothing. vLLM's own record passes through the
host for every request and step, and needs the prefix cache, which models with recurrent layers do without.
"""

import numpy as np
import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
    RoutedExpertsCapturer,
    bind_routed_experts_capturer,
)
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.request import Request as VllmRequest

from spmd_rl.batch import Routes
from spmd_rl.generator.lean_decode import LeanScheduler


class RouteRecorder:
    """Keeps a table of routes on the device, and reads a request's rows from it as the request ends."""

    def __init__(self) -> None:
        self.wanted: set[str] = set()  # the names of the running requests whose routes are to be read
        self._ended: dict[str, Routes] = {}
        self._preempted: dict[str, Routes] = {}  # the routes that each had when it lost its blocks

    def attach(self, model: torch.nn.Module) -> None:
        """Record the routes of every pass through the model. Call this before CUDA graphs are captured."""
        config = get_current_vllm_config()
        self._capturer = RoutedExpertsCapturer(config.scheduler_config.max_num_batched_tokens, config)
        self._table = self._capturer.snapshot_routing_data(0)  # [slots, layers, chosen experts]
        layers = [module for module in model.modules() if isinstance(module, Attention | MLAAttention)]
        # A layer with a window gives its slots back, unless every layer has one.
        self._layer = min(layers, key=lambda layer: layer.sliding_window is not None).layer_name
        bind_routed_experts_capturer(model, self._capturer)
        model.register_forward_hook(self._record_pass)

    def follow(self, scheduler: LeanScheduler) -> None:
        """From now on, a request that is `wanted` leaves its routes here as it ends."""
        groups = scheduler.kv_cache_config.kv_cache_groups
        self._cache_manager = scheduler.kv_cache_manager
        self._cache_group = next(index for index, group in enumerate(groups) if self._layer in group.layer_names)
        self._block_size = groups[self._cache_group].block_size
        self._device_module = torch.get_device_module(self._table.device)
        # An ended request's steps are over, so the copy of its routes need not wait for the steps that are under way.
        self._side_stream = self._device_module.Stream()
        scheduler.before_preempting = self._set_aside  # type: ignore[method-assign]
        scheduler.before_freeing = self._keep_ended  # type: ignore[method-assign]
        scheduler.before_copying = self._copy_blocks  # type: ignore[method-assign]

    def take(self, name: str) -> Routes | None:
        """The routes of a request that has ended, if they were wanted."""
        return self._ended.pop(name, None)

    def _record_pass(self, *_: object) -> None:
        *_, cache, slots = get_attention_context(self._layer)
        if slots is None or cache.ndim < 3:  # a trial pass
            return
        slot_count = cache.shape[0] * cache.shape[-2]  # [blocks, heads unless it holds latents, a block's tokens, size]
        if len(self._table) <= slot_count:  # a token without a slot has the last row
            dtype = torch.uint8 if self._capturer.output_dtype == torch.uint8 else torch.int16
            self._table = self._table.new_zeros(slot_count + 1, *self._table.shape[1:], dtype=dtype)
        self._table[slots] = self._capturer.device_buffer[: len(slots)].to(self._table.dtype)

    @torch.inference_mode()
    def _copy_blocks(self, copies: list[KVCacheBlockCopy]) -> None:
        """A copied block has its tokens' routes with it."""
        sources, targets = async_tensor_h2d(np.array(copies, np.int64), device=self._table.device).unbind(1)
        by_block = self._table[:-1].unflatten(0, (-1, self._block_size))
        by_block[targets] = by_block[sources]

    def _set_aside(self, request: VllmRequest) -> None:
        """A token in flight may end a preempted request before it has blocks again. This read waits for that token."""
        name = request.request_id
        if name in self.wanted and request.num_computed_tokens > len(self._preempted.get(name, ())):
            self._preempted[name] = self._extend(self._preempted.get(name), name, request.num_computed_tokens)

    def _keep_ended(self, request: VllmRequest) -> None:
        name = request.request_id
        set_aside = self._preempted.pop(name, None)
        if name not in self.wanted:
            return
        self.wanted.remove(name)
        count = request.num_tokens - 1
        if set_aside is not None and len(set_aside) >= count:
            self._ended[name] = set_aside[:count]
            return
        with self._device_module.stream(self._side_stream):
            self._ended[name] = self._extend(set_aside, name, count)

    def _extend(self, earlier: Routes | None, name: str, count: int) -> Routes:
        """Return the routes of a request's first `count` tokens, of which a preemption has left the `earlier` ones.

        Those gave the sampled logprobs. When their tokens are computed again, rounding may choose other experts.
        """
        routes = self._read(name, count)
        if earlier is not None:
            routes[: len(earlier)] = earlier
        return routes

    def _read(self, name: str, count: int) -> Routes:
        """Copy the routes of a request's first `count` tokens to the host."""
        blocks = np.array(self._cache_manager.get_block_ids(name)[self._cache_group], np.int64)
        slots = (blocks[:, None] * self._block_size + np.arange(self._block_size)).ravel()[:count]
        return self._table[torch.from_numpy(slots)].cpu().numpy()
