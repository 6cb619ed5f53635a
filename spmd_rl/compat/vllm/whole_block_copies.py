"""vLLM copies a block of its cache in runs, which it finds from the last dimension on.

Keys and values lie by token, but are viewed by head, so each token of each head becomes a run. On a GPU every run gets
as many threads as the longest, which is a recurrent state. Viewed in the order of its memory, a block is one run.
"""

import functools
from collections.abc import Iterable

from torch import Tensor


@functools.cache
def apply() -> None:
    from vllm.v1.worker.gpu import model_runner

    copy_blocks = model_runner.copy_kv_cache_blocks_inplace

    def copy_whole_blocks(caches: Iterable[Tensor], *arguments: object) -> None:
        copy_blocks([in_memory_order(cache) for cache in caches], *arguments)

    model_runner.copy_kv_cache_blocks_inplace = copy_whole_blocks


def in_memory_order(cache: Tensor) -> Tensor:
    """The first dimension, which counts the blocks, keeps its place."""
    within_block = sorted(range(1, cache.ndim), key=cache.stride, reverse=True)
    return cache.permute(0, *within_block)
