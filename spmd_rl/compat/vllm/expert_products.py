"""vLLM's experts have no module around each of their two products, on which a hook could change the input or add to
the result.

The call of the kernel is wrapped instead, and the product is known by its weight.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from spmd_rl.kernels.plain import LowRank


@dataclass(frozen=True)
class Change:
    """How a product differs from the plain one."""

    prepare: Callable[[Tensor], Tensor] = lambda rows: rows  # applied to the input
    low_rank: LowRank | None = None  # whose product is added to the result


class _ChangedProduct(NamedTuple):
    experts: torch.nn.Module
    weight_name: str
    change: Change


_changed_products: list[_ChangedProduct] = []


def set_change(experts: torch.nn.Module, weight_name: str, change: Change) -> None:
    """Change the product with this weight. This must come before any CUDA graph is captured."""
    _wrap_triton_kernel()
    _changed_products.append(_ChangedProduct(experts, weight_name, change))
    _change_at.cache_clear()


def change_of(weight: Tensor) -> Change:
    return _change_at(weight.data_ptr())


@functools.cache
def _change_at(address: int) -> Change:
    """The address is looked up at first use, since vLLM may replace a weight after loading it."""
    for product in _changed_products:
        if getattr(product.experts, product.weight_name).data_ptr() == address:
            return product.change
    return Change()


@functools.cache
def _wrap_triton_kernel() -> None:
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    kernel = triton_moe.invoke_fused_moe_triton_kernel

    def changed_kernel(rows: Tensor, weight: Tensor, *args: object, **kwargs: object) -> None:
        change = change_of(weight)
        kernel(change.prepare(rows), weight, *args, **kwargs)
        if change.low_rank is None:
            return
        first, second, scale = change.low_rank
        # `output` is [tokens, chosen experts, width]. The kernel leaves out the rows of other ranks' experts.
        output, *routing, is_gated, choices, tiles = args
        assert isinstance(output, Tensor)
        inner = output.new_empty(*output.shape[:2], first.shape[1])
        added = torch.zeros_like(output)
        kwargs["B_bias"] = None
        kernel(rows, first, inner, *routing, False, choices, tiles, **kwargs)
        kernel(inner.flatten(0, 1), second, added, *routing, is_gated, 1, tiles, **kwargs)
        output.add_(added, alpha=scale)

    triton_moe.invoke_fused_moe_triton_kernel = changed_kernel
