"""vLLM's scheduler spends longer on a decode step of a few hundred sequences than a GPU does.

For every sequence and token it walks the cache's bookkeeping and builds several output objects. Nearly always,
though, the token fits into a block that the sequence has, and does not end it. This scheduler cuts that case short
and leaves every other (prefill, a new block, preemption, stopping) to vLLM. Its requests must ask for the sampled
token's logprob and nothing else, and stop only on `stop_token_ids` or their length.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import RequestStatus

_RUNNING = RequestStatus.RUNNING


class LeanScheduler(AsyncScheduler):
    """Reports no tokens on the way. They collect in each request, and their logprobs in `logprobs`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.logprobs: dict[str, list[float]] = defaultdict(list)
        if all(group.manager_cls is FullAttentionManager for group in self.kv_cache_config.kv_cache_groups):
            self._skip_allocation_within_blocks()

    def before_freeing(self, request: Any) -> None:
        """A hook, for which the request still has its blocks."""

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.before_freeing(request)
        return super()._free_request(request, *args, **kwargs)

    def _skip_allocation_within_blocks(self) -> None:
        manager, block_size = self.kv_cache_manager, self.block_size
        allocate, no_blocks = manager.allocate_slots, manager.empty_kv_cache_blocks

        def allocate_slots(request: Any, num_new_tokens: int, *args: Any, **kwargs: Any) -> Any:
            if num_new_tokens == 1 and request.num_computed_tokens % block_size and request.status is _RUNNING:
                return no_blocks
            return allocate(request, num_new_tokens, *args, **kwargs)

        manager.allocate_slots = allocate_slots

    def update_from_output(self, scheduled: Any, result: Any) -> Any:
        logprobs = result.logprobs.logprobs[:, 0].tolist() if result.logprobs is not None else []
        others, rows = {}, {name: row for row, name in enumerate(result.req_ids)}
        for name, count in scheduled.num_scheduled_tokens.items():
            request, row = self.requests.get(name), rows[name]
            if request is not None and not request.is_finished() and (sampled := result.sampled_token_ids[row]):
                length = len(request._output_token_ids)
                self.logprobs[name][length:] = (logprobs[row],)  # by position, in case vLLM discards the token
                goes_on = length + 1 < request.max_tokens and sampled[0] not in request.sampling_params.stop_token_ids
                if goes_on and count == 1 and request.status is _RUNNING and not request.num_stale_output_tokens:
                    request.num_in_flight_tokens -= 1
                    request.num_output_placeholders -= 1
                    request.num_output_placeholder_steps -= 1
                    request.append_output_token_ids(sampled[0])
                    continue
            others[name] = count
        result.logprobs = None
        return super().update_from_output(replace(scheduled, num_scheduled_tokens=others), result)


def hashing_each_prompt_once(hasher: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
    """vLLM's block hasher, but a new request with the same prompt as the one before it takes over its hashes."""
    prompt: list[int] = []
    hashes: list[Any] = []

    def new_hashes(request: Any) -> list[Any]:
        nonlocal prompt, hashes
        if request._output_token_ids:
            return hasher(request)
        if request.prompt_token_ids != prompt:
            prompt, hashes = request.prompt_token_ids, hasher(request)
        return hashes

    return new_hashes
