"""How large the generator's KV cache should be."""

import math
from dataclasses import dataclass

from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.advice import PlanRequest
from spmd_rl.plan.footprint import GIB, Footprint, Workload
from spmd_rl.plan.windows import cached_windows

# Few samples reach a long limit. On average, a sample is taken to have min(limit, 1024 + limit / 4) new tokens.
_SHORT_TOKENS = 1024
_LONG_DIVISOR = 4
_SAMPLES_AT_THE_LIMIT = 16  # the cache also has room for this many that do reach it


@dataclass(frozen=True)
class CacheBounds:
    """Sizes of the KV cache, in bytes."""

    least: int  # holds the longest sequence
    usual: int  # holds what is in use at one time, unless most samples reach their limit
    wanted: int  # more would be of no use

    def largest_within(self, room: float) -> int:
        """Return the size that fills the room, as far as the bounds allow."""
        return max(self.least, min(self.wanted, int(room)))


def cache_bounds(request: PlanRequest, footprint: Footprint, free: int, pass_tokens: int) -> CacheBounds:
    """Work out the bounds from the workload. --memory.kv-cache-gib fixes them all, or is refused."""
    model = request.model
    workload = request.workload
    rollout = request.config.generator_options
    ignores_eos = rollout is not None and rollout.ignore_eos
    windows = cached_windows(model, workload.longest)
    in_flight = 2 * pass_tokens  # two passes are under way, and until they end a window keeps all their tokens
    longest = math.ceil(windows.count(workload.longest, windows.tokens + in_flight))
    least = longest * footprint.kv_per_token + 2 * footprint.kv_per_sequence  # the engine keeps one block back
    gib = request.memory_options.kv_cache_gib
    if gib is None:
        new_tokens = _likely_new_tokens(workload)
        wanted = max(least, _bytes_for(new_tokens, in_flight, model, footprint, workload))
        # Without an EOS, every sample reaches its limit. Under a long limit, `wanted` assumes shorter samples already.
        if ignores_eos or workload.new_tokens > _SHORT_TOKENS:
            return CacheBounds(least, wanted, wanted)
        usual = max(least, _bytes_for(new_tokens // 2, in_flight, model, footprint, workload))
        return CacheBounds(least, usual, wanted)
    if gib > free / GIB:
        raise UsageError(f"--memory.kv-cache-gib {gib:g} is more than the {free / GIB:.1f} GiB that are free")
    chosen = int(gib * GIB)
    if chosen < least:
        raise UsageError(
            f"--memory.kv-cache-gib {gib} cannot hold one sequence of {workload.longest} tokens, "
            f"which takes {least / GIB:.3g} GiB"
        )
    return CacheBounds(chosen, chosen, chosen)


def with_margin(room: float) -> float:
    """Return what a cache may take of its room: training leaves behind kernels, workspaces and partly used blocks."""
    return room - max(room / 10, 2 * GIB)


def _bytes_for(new_tokens: int, in_flight: int, model: Pretrained, footprint: Footprint, workload: Workload) -> int:
    prompt_copies = workload.prompts if model.caches_prompts else workload.samples
    tokens = prompt_copies * workload.prompt_tokens + new_tokens
    windows = cached_windows(model, workload.longest)
    within_windows = prompt_copies * min(workload.prompt_tokens, windows.tokens)
    within_windows += min(new_tokens, workload.samples * windows.tokens)
    if workload.prompt_tokens > windows.tokens:
        within_windows += in_flight
    tokens = math.ceil(windows.count(tokens, within_windows))
    all_samples = tokens * footprint.kv_per_token + (workload.samples + 1) * footprint.kv_per_sequence
    return all_samples * workload.concurrent // workload.samples


def _likely_new_tokens(workload: Workload) -> int:
    """Estimate the sampled tokens that are in the cache at one time. With more, the engine lets some samples wait."""
    average = min(workload.new_tokens, _SHORT_TOKENS + workload.new_tokens // _LONG_DIVISOR)
    at_the_limit = min(workload.samples, _SAMPLES_AT_THE_LIMIT)
    return max(workload.samples * average, at_the_limit * workload.new_tokens)
