"""Prefills a group's prompt once for a model with recurrent layers.

vLLM's prefix cache moves a recurrent state from block to block as a sequence grows, which a stride cannot follow. So
such a model runs without it. The first sample of a prompt, its *leader*, stops one token short of the prompt's end,
while the others wait. In the next pass they take the leader's full blocks of keys and values, and copies of its state
and of its last block. Then each computes the last token itself, and so draws its own first token.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.v1.request import Request, RequestStatus

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.scheduler import Scheduler


class SharedPrefill:
    """Takes over the scheduler's own ways to skip a waiting request, to cut a prompt short, and to find one cached.

    A sample that finds no room in the pass after its leader's prefill waits, and may later lead the rest of its group.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._leaders: dict[bytes, Request] = {}  # by prompt
        self._ready: dict[bytes, Request] = {}  # those that lack only the last token as this pass begins
        self._waiting: Counter[bytes] | None = None  # the samples of each prompt, counted when a pass first asks
        self._promised_blocks = 0  # for the samples that this pass has left waiting for their leaders

        self._is_unblocked: Callable[[Request], bool] = scheduler._handle_blocked_waiting_request
        self._allocate: Callable[..., KVCacheBlocks | None] = self._manager.allocate_slots
        scheduler._handle_blocked_waiting_request = self._may_start
        scheduler._get_local_prefix_cache_hit = self._find_prefilled
        scheduler.need_mamba_block_aligned_split = True
        scheduler._mamba_block_aligned_split = self._cut_prefill
        self._manager.allocate_slots = self._allocate_slots

    def begin_pass(self) -> bool:
        """Return whether samples can start from a leader in this pass. In the next it would be too late."""
        self._waiting = None
        self._promised_blocks = 0
        self._leaders = {
            prompt: leader
            for prompt, leader in self._leaders.items()
            if leader.status is RequestStatus.RUNNING and leader.num_computed_tokens < leader.num_prompt_tokens
        }
        self._ready = {
            prompt: leader
            for prompt, leader in self._leaders.items()
            if leader.num_computed_tokens == leader.num_prompt_tokens - 1
        }
        return bool(self._ready)

    def _may_start(self, request: Request) -> bool:
        """Leave a sample waiting while its leader prefills, and keep its room free of later prompts."""
        if not self._is_unblocked(request):
            return False
        prompt = _prompt_of(request)
        if prompt not in self._leaders or prompt in self._ready:
            return True
        self._scheduler.max_num_active_reqs -= 1  # the lean scheduler sets this anew for each pass
        self._promised_blocks += len(self._manager.coordinator.single_type_managers)
        if self._promised_blocks >= self._manager.block_pool.get_num_free_blocks():
            self._scheduler.max_num_active_reqs = 0
        return False

    def _find_prefilled(self, request: Request, *_: object) -> tuple[KVCacheBlocks, int, int, bool]:
        """Answer as vLLM's prefix cache does. The blocks follow in `_allocate_slots`."""
        tokens = 0
        if _prompt_of(request) in self._ready:
            tokens = request.num_prompt_tokens - 1
        return self._manager.empty_kv_cache_blocks, tokens, 0, False

    def _cut_prefill(self, request: Request, tokens: int, *_: object) -> int:
        """Return how many of the `tokens` that a request could compute in this pass it does compute."""
        if tokens == 1:
            return tokens
        scheduler = self._scheduler
        if self._ready and request.status is RequestStatus.RUNNING:  # a long prompt must leave the others a token each
            others = len(scheduler.running) + sum(self._count_waiting(prompt) for prompt in self._ready)
            tokens = min(tokens, max(scheduler.max_num_scheduled_tokens - others, 1))
        if self._leads(request):
            tokens = min(tokens, request.num_prompt_tokens - 1 - request.num_computed_tokens)
        return tokens

    def _leads(self, request: Request) -> bool:
        """Whether a request is a leader, or would be one if it started now."""
        prompt = _prompt_of(request)
        if request.status is RequestStatus.RUNNING:
            return self._leaders.get(prompt) is request
        return bool(prompt) and prompt not in self._leaders and self._count_waiting(prompt) > 1

    def _count_waiting(self, prompt: bytes) -> int:
        if self._waiting is None:
            self._waiting = Counter(map(_prompt_of, self._scheduler.waiting))
        return self._waiting[prompt]

    def _allocate_slots(self, request: Request, *args: object, **kwargs: object) -> KVCacheBlocks | None:
        if request.status is RequestStatus.RUNNING:
            return self._allocate(request, *args, **kwargs)
        prompt = _prompt_of(request)
        if prompt in self._ready:
            return self._allocate_from(self._ready[prompt], request, *args, **kwargs)
        blocks = self._allocate(request, *args, **kwargs)
        if blocks is not None and self._leads(request):
            self._leaders[prompt] = request
        return blocks

    def _allocate_from(
        self, leader: Request, request: Request, *args: object, **kwargs: object
    ) -> KVCacheBlocks | None:
        """Share the leader's full blocks, and have the runner copy its others before this pass changes them."""
        pool = self._manager.block_pool
        groups = self._manager.coordinator.single_type_managers
        prefilled = leader.num_prompt_tokens - 1
        for group in groups:  # a state's block stands for the longest sequence, so it is never full
            full = group.req_to_blocks[leader.request_id][: prefilled // group.block_size]
            pool.touch(full)
            group.req_to_blocks[request.request_id].extend(full)
        blocks = self._allocate(request, *args, **kwargs)
        if blocks is None:
            self._manager.free(request)
            return None
        for group in groups:
            for index in range(prefilled // group.block_size, math.ceil(prefilled / group.block_size)):
                copy = (group.req_to_blocks[leader.request_id][index], group.req_to_blocks[request.request_id][index])
                pool.touch(copy)  # vLLM lets go of both when it hands the copy to the runner
                group._pending_cow_copies.append(copy)
        return blocks


def _prompt_of(request: Request) -> bytes:
    """Return what a request has in common with those that can share its prefill, or nothing if none can."""
    if request.num_output_tokens or request.num_prompt_tokens == 1:
        return b""
    if not hasattr(request, "prompt_bytes"):  # kept, since bytes remember their hash
        request.prompt_bytes = request.prompt_token_ids.tobytes()
    return request.prompt_bytes
