"""Megatron-Core builds the embedding's gradient for the whole vocabulary, and adds all of that to its buffer.

It has a kernel that adds only the rows that occur, but only for micro-batches of 3,073 to 8,192 tokens.
"""

import torch
from torch import Tensor


def add_rows(ids: Tensor, d_output: Tensor, total: Tensor) -> None:
    """Sum each id's gradients at its first place among the sorted ids, and add those sums to `total`.

    Its other places add zeros. So the result is always the same, in whichever order a GPU adds.
    """
    ids = ids.flatten()
    ordered = ids.sort().values
    places = torch.searchsorted(ordered, ids)
    sums = torch.ops.aten.embedding_dense_backward(d_output.reshape(len(ids), -1), places, len(ids), -1, False)
    total.index_add_(0, ordered, sums.to(total.dtype))


def apply() -> None:
    from megatron.core.fusions import fused_embedding_wgrad

    fused_embedding_wgrad.can_accumulate_embedding_wgrad = lambda *_: True
    fused_embedding_wgrad.accumulate_embedding_wgrad = add_rows
