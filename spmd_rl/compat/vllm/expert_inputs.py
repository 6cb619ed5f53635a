"""vLLM's experts have no module around each of their two products, on which a hook could change the input.

The call of the kernel is wrapped instead, and the product is known by its weight.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

type Hook = Callable[[Tensor], Tensor]

_hooks: list[tuple[Any, str, Hook]] = []


def add_hook(experts: Any, weight_name: str, hook: Hook) -> None:
    """Before any CUDA graph is captured."""
    _wrap_triton_kernel()
    _hooks.append((experts, weight_name, hook))
    _hook_at.cache_clear()


def prepared(rows: Tensor, weight: Tensor) -> Tensor:
    hook = _hook_at(weight.data_ptr())
    return rows if hook is None else hook(rows)


@functools.cache
def _hook_at(address: int) -> Hook | None:
    """Looked up at first use, since vLLM may replace a weight after loading it."""
    return next((hook for experts, name, hook in _hooks if getattr(experts, name).data_ptr() == address), None)


@functools.cache
def _wrap_triton_kernel() -> None:
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    kernel = triton_moe.invoke_fused_moe_triton_kernel

    def with_hook(rows: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return kernel(prepared(rows, weight), weight, *args, **kwargs)

    triton_moe.invoke_fused_moe_triton_kernel = with_hook
