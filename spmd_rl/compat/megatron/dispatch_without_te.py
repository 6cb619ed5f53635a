"""Without Transformer Engine, Megatron-Core sums a token's experts with atomic additions in the model's type.

That is slow, rounds after each, and differs from run to run. To sort the received rows by expert, it makes a view for
each rank's rows of each expert, which takes the host milliseconds in every layer. It does so even where one rank has
all experts. This holds for our dispatcher's settings, which drop and pad nothing.
"""

import torch
from torch import Tensor


def apply() -> None:
    from megatron.core.transformer.moe import token_dispatcher

    from spmd_rl.kernels.expert_rows import collect, spread
    from spmd_rl.kernels.plain import reorder

    megatrons_permute = token_dispatcher.permute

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
        sources, places = _permutation_of_rows(sizes, order, rows)
        if probs is not None:
            probs = reorder(probs, sources, places)
        return reorder(rows, sources, places), probs

    token_dispatcher.permute = permute
    token_dispatcher.unpermute = unpermute
    token_dispatcher.sort_chunks_by_idxs = sort_chunks


def _permutation_of_rows(sizes: Tensor, order: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the source of each sorted row, and the place of each given one. `sizes` and `order` are on the host."""
    sorted_sizes = sizes[order]
    shifts = sizes.cumsum(0)[order] - sorted_sizes.cumsum(0)
    shifts, sorted_sizes = torch.stack([shifts, sorted_sizes]).to(rows.device, non_blocking=True)
    numbers = torch.arange(len(rows), device=rows.device)
    sources = numbers + shifts.repeat_interleave(sorted_sizes, output_size=len(rows))
    return sources, torch.empty_like(sources).scatter_(0, sources, numbers)
