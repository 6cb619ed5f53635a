"""Megatron's router scores a group of experts by as many of its best as would be chosen from it on average.

Hugging Face's and vLLM's take the best two, as the models were trained.
"""

import torch
from torch import Tensor


def choose(
    scores: Tensor, topk: int, num_tokens: int, num_experts: int, num_groups: int, group_topk: int
) -> tuple[Tensor, Tensor]:
    grouped = scores.view(num_tokens, num_groups, -1)
    others = grouped.topk(2).values.sum(2).topk(num_groups - group_topk, largest=False).indices
    return grouped.scatter(1, others[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1).topk(topk)


def apply() -> None:
    from megatron.core.transformer.moe import moe_utils

    moe_utils.group_limited_topk = choose
