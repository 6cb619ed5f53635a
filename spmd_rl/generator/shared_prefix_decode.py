"""vLLM stores a group's prompt once, but reads it again for each of the group's samples at every decode step.

With long prompts that is most of the step. Here each run of neighbouring sequences attends to its shared blocks
together, each sequence attends to the rest alone, and the two results are merged. The runs are found on the device,
from the block table, so a captured graph follows them as sequences come and go.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.attention.backends import flash_attn

WORTHWHILE_TOKENS = 32768  # sequences x prompt tokens; with fewer, the extra kernels take about what is saved
_TILE_ROWS = 64  # query heads that FlashAttention 3 takes at once in its decode tile
_ENOUGH_TILES = 512  # to fill a GPU without splitting the keys


@dataclass(frozen=True)
class Split:
    """Each sequence's cache as a shared prefix and a suffix. Empty runs make up the number of sequences."""

    run_bounds: Tensor  # [sequences + 1]
    prefix_lengths: Tensor  # [runs]
    prefix_table: Tensor  # [runs, blocks]
    suffix_lengths: Tensor  # [sequences]
    suffix_table: Tensor  # [sequences, blocks]


def split_cache(table: Tensor, lengths: Tensor, block_size: int, longest_run: int) -> Split:
    """Find the runs in a block table, in shapes that do not depend on its values. No suffix is left empty."""
    count, width = table.shape
    rows, columns = torch.arange(count + 1, device=table.device), torch.arange(width, device=table.device)
    is_old = (columns + 1) * block_size < lengths[:, None]
    # How many leading blocks each sequence shares with the one before it; [sequences + 1], with 0 at both ends.
    shared = pad(((table[1:] == table[:-1]) & is_old[1:] & is_old[:-1]).cumprod(1).sum(1), (1, 1))
    # Two groups may share a little too, such as a system prompt. Only a local maximum joins two sequences.
    joint = shared * ((shared >= shared.roll(1)) & (shared >= shared.roll(-1)))
    blocks = torch.maximum(joint[:-1], joint[1:])

    place_in_run = rows[:-1] - (rows[:-1] * (joint[:-1] == 0)).cummax(0).values
    bounds = torch.searchsorted((place_in_run % longest_run == 0).cumsum(0) - 1, rows)
    leaders = bounds[:-1].clamp(max=count - 1)
    return Split(
        run_bounds=bounds.int(),
        prefix_lengths=(blocks[leaders] * block_size * (bounds[:-1] < count)).int(),
        prefix_table=table[leaders],
        suffix_lengths=(lengths - blocks * block_size).int(),
        suffix_table=table.gather(1, (columns + blocks[:, None]).clamp(max=width - 1)),
    )


def apply(model: torch.nn.Module, prompt_tokens: int) -> None:
    """Before CUDA graphs are captured. It changes only layers of FlashAttention 3 with no window, sink or cap."""
    kernels = [getattr(module, "impl", None) for module in model.modules()]
    flash: list[Any] = [kernel for kernel in kernels if getattr(kernel, "vllm_flash_attn_version", None) == 3]
    plain = (
        each for each in flash if each.sliding_window == (-1, -1) and each.sinks is None and not each.logits_soft_cap
    )
    for index, kernel in enumerate(plain):
        kernel.forward = functools.partial(_attend, kernel, kernel.forward, index == 0, prompt_tokens)


def _attend(
    kernel: Any,
    stock: Callable[..., Tensor],
    is_first: bool,
    prompt_tokens: int,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    step: Any,
    output: Tensor,
    **more: Any,
) -> Tensor:
    count = 0 if step is None or step.max_query_len > 1 else len(step.block_table)
    if count < 2 or count * prompt_tokens < WORTHWHILE_TOKENS:
        return stock(layer, query, key, value, cache, step, output, **more)
    keys, values = map(flash_attn.canonicalize_singleton_dim_strides, cache.transpose(1, 2).split(kernel.head_size, -1))
    longest_run = max(_TILE_ROWS // kernel.num_queries_per_kv, 1)
    if is_first:  # all layers have the same block table
        step.split = split_cache(step.block_table, step.seq_lens[:count], keys.shape[1], longest_run)
    attend = functools.partial(
        flash_attn.flash_attn_varlen_func,
        query[:count],
        keys,
        values,
        max_seqlen_k=step.max_seq_len,
        softmax_scale=kernel.scale,
        return_softmax_lse=True,
        fa_version=3,
    )
    prefix = attend(
        max_seqlen_q=min(longest_run, count),
        cu_seqlens_q=step.split.run_bounds,
        seqused_k=step.split.prefix_lengths,
        block_table=step.split.prefix_table,
        num_splits=step.max_num_splits,
    )
    suffix = attend(
        max_seqlen_q=1,
        cu_seqlens_q=step.query_start_loc,
        seqused_k=step.split.suffix_lengths,
        block_table=step.split.suffix_table,
        num_splits=1 if count * kernel.num_kv_heads >= _ENOUGH_TILES else step.max_num_splits,
    )
    flash_attn.merge_attn_states(output[:count], *prefix, *suffix)
    return output
