"""Without Transformer Engine, Megatron-Core sums a token's experts with atomic additions in the model's type.

That is slow, rounds after each, and differs from run to run. It also copies all rows twice in order to sort them by
rank, even where one rank has all experts. This holds for our dispatcher's settings, which drop and pad nothing.
"""

import torch
from torch import Tensor


def apply() -> None:
    from megatron.core.transformer.moe import token_dispatcher

    from spmd_rl.kernels.expert_rows import collect, spread

    megatrons_permute = token_dispatcher.permute
    megatrons_sort = token_dispatcher.sort_chunks_by_idxs

    def permute(tokens: Tensor, routing_map: Tensor, **options: object) -> tuple[Tensor | None, ...]:
        stand_in = tokens.new_empty(len(tokens), 1)
        _, probabilities, owners, *others = megatrons_permute(stand_in, routing_map, **options)
        return spread(tokens, owners), probabilities, owners, *others

    def unpermute(rows: Tensor, owners: Tensor, restore_shape: torch.Size, **_: object) -> Tensor:
        return collect(rows, owners, restore_shape[0])

    def sort_chunks(
        rows: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None = None, fused: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        if order.tolist() == list(range(len(order))):
            return rows, probs
        return megatrons_sort(rows, sizes, order, probs, fused)

    token_dispatcher.permute = permute
    token_dispatcher.unpermute = unpermute
    token_dispatcher.sort_chunks_by_idxs = sort_chunks
