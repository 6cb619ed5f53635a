"""How large the generator's KV cache should be."""

from spmd_rl.config import MemoryConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.footprint import GIB, Footprint, Workload

_SHORT_TOKENS = 1024  # every sample may well reach a limit up to this
_LONG_SHARE = 4  # of a longer limit, the samples use one part in this many on average,
_AT_THE_LIMIT = 16  # or as much as this many that reach it


def cache_bounds(
    model: Pretrained, size: Footprint, workload: Workload, given: MemoryConfig, free: int
) -> tuple[int, int]:
    """The bytes of KV cache that will just do, and those that are of use. The engine keeps one block back."""
    least = workload.longest * size.kv_per_token + 2 * size.kv_per_sequence
    if given.kv_cache_gib is None:
        tokens = (workload.prompts if model.caches_prompts else workload.samples) * workload.prompt_tokens
        tokens += _likely_tokens(workload)
        everything = tokens * size.kv_per_token + (workload.samples + 1) * size.kv_per_sequence
        return least, max(least, everything * workload.concurrent // workload.samples)
    if given.kv_cache_gib > free / GIB:
        raise UsageError(
            f"--memory.kv-cache-gib {given.kv_cache_gib:g} is more than the {free / GIB:.1f} GiB that are free"
        )
    if (chosen := int(given.kv_cache_gib * GIB)) < least:
        raise UsageError(
            f"--memory.kv-cache-gib {given.kv_cache_gib} cannot hold one sequence of {workload.longest} tokens, "
            f"which takes {least / GIB:.3g} GiB"
        )
    return chosen, chosen


def _likely_tokens(workload: Workload) -> int:
    """New ones in the cache at one time. With more, the engine lets some samples wait."""
    each = min(workload.new_tokens, _SHORT_TOKENS + workload.new_tokens // _LONG_SHARE)
    return max(workload.samples * each, min(workload.samples, _AT_THE_LIMIT) * workload.new_tokens)


def with_margin(room: float) -> float:
    """A cache must not fill its room: training leaves behind kernels, workspaces and partly used blocks."""
    return room - max(room / 10, 2 * GIB)
