"""A scheduler that does less work on the host for each decoded token.

vLLM's own spends longer on a decode step of a few hundred sequences than a GPU does. For every sequence and token it
walks the cache's bookkeeping and builds several output objects. Nearly always, though, the token fits into a block
that the sequence has, and does not end it. This scheduler cuts that case short and leaves every other (prefill, a new
block, preemption, stopping) to vLLM. Its requests must ask for the sampled token's logprob and nothing else, and stop
only on `stop_token_ids` or their length.

When all sequences only decode, one pass of it can stand for a stride of several steps (see `strides`).
A request with a grammar needs the host between any two tokens, so it is left to vLLM and allows no stride.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlockCopy
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from spmd_rl.generator.admission import BatchedAdmission
from spmd_rl.generator.shared_prefill import SharedPrefill

_RUNNING = RequestStatus.RUNNING
_LONGEST_STRIDE = 8

type BlockHasher = Callable[[Request], list[BlockHash]]


class LeanScheduler(AsyncScheduler):
    """Reports no tokens before a request ends. They collect in the request, and their logprobs in `logprobs`.

    It gives each request a `room`: how many of its tokens a stride may compute, since they have slots in the cache.
    That may be past its limit, as it may be past its stop, so that one request's end shortens no other's stride.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.logprobs: dict[str, list[float]] = defaultdict(list)
        self.affordable_steps: Callable[[int], int] = lambda sequences: 1
        self.agree_on_stride: Callable[[int], int] = lambda stride: stride  # with the engines that share its experts
        self.stride = 1  # of the pass that was scheduled last
        self._admission: BatchedAdmission | None = None
        self._orders_by_prompt = False
        self._block_sizes = [group.block_size for group in self.kv_cache_config.kv_cache_groups]
        self._shared_prefill = SharedPrefill(self) if self.has_mamba_layers else None
        self._allocate_for_strides()

    def admit_in_batches(self) -> None:
        """From now on, let prompts gather before they interrupt decoding."""
        self._admission = BatchedAdmission(_LONGEST_STRIDE)

    def order_by_prompt(self) -> None:
        """From now on, put sequences that begin alike side by side in a pass, where attention can read that once."""
        self._orders_by_prompt = True

    def before_freeing(self, request: Request) -> None:
        """A hook for a request that ends. It still has its blocks, unless it has been preempted."""

    def _free_request(self, request: Request, *args: object, **kwargs: object) -> object:
        self.before_freeing(request)
        return super()._free_request(request, *args, **kwargs)

    def before_preempting(self, request: Request) -> None:
        """A hook for a request that is about to lose its blocks. Its last tokens may still be in flight."""

    def _preempt_request(self, request: Request, *args: object, **kwargs: object) -> None:
        self.before_preempting(request)
        super()._preempt_request(request, *args, **kwargs)

    def before_copying(self, copies: list[KVCacheBlockCopy]) -> None:
        """A hook for the blocks that the runner is about to copy. All earlier passes have been launched."""

    def offer_stride_while_idle(self) -> int:
        """Agree on the stride of a pass in which this engine only lends its experts. Collective over those engines."""
        self.stride = self.agree_on_stride(_LONGEST_STRIDE)
        return self.stride

    def _allocate_for_strides(self) -> None:
        """Make the cache reserve a whole stride's slots, and skip its bookkeeping while a request has those."""
        manager = self.kv_cache_manager
        allocate = manager.allocate_slots
        no_blocks = manager.empty_kv_cache_blocks
        groups = self.kv_cache_config.kv_cache_groups
        block_sizes = set(self._block_sizes)
        has_windows = any(issubclass(group.manager_cls, SlidingWindowManager) for group in groups)

        def allocate_slots(request: Request, *args: object, **kwargs: object) -> KVCacheBlocks | None:
            if request.status is not _RUNNING or request.is_prefill_chunk:
                request.room = 0
                return allocate(request, *args, **kwargs)
            computed = request.num_computed_tokens
            limit = self.max_model_len - 1
            wanted = min(computed + _LONGEST_STRIDE, limit)
            if wanted <= request.room:
                return no_blocks
            blocks = allocate(request, 1, num_lookahead_tokens=wanted - computed - 1)
            if blocks is None:
                return None
            request.room = min(limit, *(math.ceil(wanted / size) * size for size in block_sizes))
            if has_windows and request.num_in_flight_tokens > _LONGEST_STRIDE:
                request.room = wanted  # so the next pass asks again, and gives back the prompt that has left the window
            return blocks

        manager.allocate_slots = allocate_slots

    def schedule(self, *args: object, **kwargs: object) -> SchedulerOutput:
        """Schedule one step as vLLM does, and then lengthen it to the stride for which every request has room."""
        running = len(self.running)
        ready = self._count_ready()
        is_open = self._admission is None or self._admission.allows(running, ready)
        if self._shared_prefill is not None and self._shared_prefill.begin_pass():
            is_open = True
        self.max_num_active_reqs = self.max_num_running_reqs if is_open else 0
        scheduled = super().schedule(*args, **kwargs)
        if scheduled.kv_cache_block_copies:
            self.before_copying(scheduled.kv_cache_block_copies)
        requests = [self.requests[name] for name in scheduled.num_scheduled_tokens]
        if self._orders_by_prompt:  # an episode's next turn, or a sample under lag, has joined at the end
            requests.sort(key=attrgetter("prompt_token_ids"))
            counts = scheduled.num_scheduled_tokens
            scheduled.num_scheduled_tokens = {request.request_id: counts[request.request_id] for request in requests}
        further_steps = _count_further_steps(requests)
        if scheduled.has_structured_output_requests:
            further_steps = 0
        self.stride = max(min(1 + further_steps, self.affordable_steps(len(requests)), _LONGEST_STRIDE), 1)
        if requests:  # or the engine is idle in this pass
            self.stride = self.agree_on_stride(self.stride)
        if self.stride > 1:
            for request in requests:
                request.num_computed_tokens += self.stride - 1
                _count_in_flight(request, self.stride - 1)
        if self._admission is not None:
            admitted = max(len(self.running) - running, 0)  # a pass that preempts admits none
            self._admission.note_pass(ready, admitted, self.stride)
        return scheduled

    def _count_ready(self) -> int:
        """Estimate the waiting requests for which the batch and the cache have room."""
        ready = min(len(self.waiting), self.max_num_running_reqs - len(self.running))
        if ready == 0:
            return 0
        tokens = self.waiting.peek_request().num_tokens
        blocks = sum(math.ceil(tokens / size) for size in self._block_sizes)
        fitting = self.kv_cache_manager.block_pool.get_num_free_blocks() // blocks
        return min(ready, max(fitting, 1))  # a prompt that is in the cache already takes hardly any room

    def update_from_output(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> dict[int, EngineCoreOutputs]:
        """Append the tokens of the requests that only go on decoding, and leave all others to vLLM."""
        logprobs = []
        if result.logprobs is not None:
            logprobs = result.logprobs.logprobs.tolist()
        rows = {name: row for row, name in enumerate(result.req_ids)}
        left_to_vllm = {}
        for name, count in scheduled.num_scheduled_tokens.items():
            request = self.requests.get(name)
            sampled = result.sampled_token_ids[rows[name]]
            if request is not None and not request.is_finished() and sampled:
                length = len(request._output_token_ids)
                stop_ids = request.sampling_params.stop_token_ids
                self.logprobs[name][length:] = logprobs[rows[name]]  # by position, in case vLLM discards the tokens
                goes_on = length + len(sampled) < request.max_tokens and set(sampled).isdisjoint(stop_ids)
                is_plain = count == 1 and request.structured_output_request is None
                if goes_on and is_plain and request.status is _RUNNING and not request.num_stale_output_tokens:
                    _count_in_flight(request, -len(sampled))
                    request.append_output_token_ids(sampled)
                    continue
            left_to_vllm[name] = max(count, len(sampled))
        result.logprobs = None
        return super().update_from_output(replace(scheduled, num_scheduled_tokens=left_to_vllm), result)


def _count_further_steps(requests: list[Request]) -> int:
    """Count the steps after the scheduled one for which all requests have room, and which any of them still needs."""
    if not requests:
        return 0
    with_room = min(request.room - request.num_computed_tokens for request in requests)
    needed = max(each.num_prompt_tokens + each.max_tokens - 1 - each.num_computed_tokens for each in requests)
    return min(with_room, needed)


def _count_in_flight(request: Request, steps: int) -> None:
    request.num_in_flight_tokens += steps
    request.num_output_placeholders += steps
    request.num_output_placeholder_steps += steps


def hash_each_prompt_once(hasher: BlockHasher) -> BlockHasher:
    """Wrap vLLM's block hasher, so that a new request with the same prompt as the one before it reuses its hashes."""
    last_prompt: list[int] = []
    last_hashes: list[BlockHash] = []

    def hash_blocks(request: Request) -> list[BlockHash]:
        nonlocal last_prompt, last_hashes
        if request._output_token_ids:
            return hasher(request)
        if request.prompt_token_ids != last_prompt:
            last_prompt = request.prompt_token_ids
            last_hashes = hasher(request)
        return last_hashes

    return hash_blocks
