"""vLLM's experts have no module around each of their two products, on which a hook could change the input or add to
the result.

The call of the kernel is wrapped instead, and the product is known by its weight.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Change:
    prepare: Callable[[Tensor], Tensor] = lambda rows: rows
    low_rank: tuple[Tensor, Tensor, float] | None = None  # A and B, stacked as the weight is, and their scale


_changes: list[tuple[Any, str, Change]] = []


def add_hook(experts: Any, weight_name: str, hook: Callable[[Tensor], Tensor]) -> None:
    """On the input. Before any CUDA graph is captured."""
    _add(experts, weight_name, Change(prepare=hook))


def add_low_rank(experts: Any, weight_name: str, first: Tensor, second: Tensor, scale: float) -> None:
    """Likewise."""
    _add(experts, weight_name, Change(low_rank=(first, second, scale)))


def change_of(weight: Tensor) -> Change:
    return _change_at(weight.data_ptr())


def _add(experts: Any, weight_name: str, change: Change) -> None:
    _wrap_triton_kernel()
    _changes.append((experts, weight_name, change))
    _change_at.cache_clear()


@functools.cache
def _change_at(address: int) -> Change:
    """Looked up at first use, since vLLM may replace a weight after loading it."""
    return next((each for experts, name, each in _changes if getattr(experts, name).data_ptr() == address), Change())


@functools.cache
def _wrap_triton_kernel() -> None:
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    kernel = triton_moe.invoke_fused_moe_triton_kernel

    def changed(rows: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> None:
        change = change_of(weight)
        kernel(change.prepare(rows), weight, *args, **kwargs)
        if change.low_rank is None:
            return
        # `output` is [tokens, chosen experts, width]. The kernel leaves out the rows of other ranks' experts.
        (first, second, scale), (output, *routing, is_gated, choices, tiles) = change.low_rank, args
        inner, added = output.new_empty(*output.shape[:2], first.shape[1]), torch.zeros_like(output)
        kwargs |= {"B_bias": None}
        kernel(rows, first, inner, *routing, False, choices, tiles, **kwargs)
        kernel(inner.flatten(0, 1), second, added, *routing, is_gated, 1, tiles, **kwargs)
        output.add_(added, alpha=scale)

    triton_moe.invoke_fused_moe_triton_kernel = changed
