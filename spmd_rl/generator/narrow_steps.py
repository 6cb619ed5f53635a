"""The model's pass for a step of few tokens, as in a long tail: four products a layer do all but its attention.

Such a step reads every weight for very little arithmetic, and the memory stands idle at each boundary between kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from spmd_rl.kernels import narrow_products
from spmd_rl.kernels.narrow_products import Weighted, added, projected
from spmd_rl.model.architecture import Architecture


def apply(module: Any, model: Architecture) -> None:
    """After `fused_heads`, and only if nothing else belongs to a projection: no adapter, quantizer or other rank."""
    is_plain = model.activation == "swiglu" and set(model.layers) == {("attention", "mlp")}
    if is_plain and all(hasattr(layer.self_attn, "attend") for layer in module.model.layers):
        module.forward = functools.partial(_forward, module.forward, module.model, model.norm_eps)


def _forward(
    stock: Callable[..., Tensor], body: Any, eps: float, input_ids: Tensor, positions: Tensor, **more: Any
) -> Tensor:
    if len(input_ids) > narrow_products.MOST_TOKENS:
        return stock(input_ids, positions, **more)
    stream = body.embed_tokens(input_ids)
    first, *norms = *(layer.input_layernorm for layer in body.layers), body.norm
    inputs = Weighted(first(stream), None)
    for layer, following in zip(body.layers, norms, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        mixed = projected(inputs, eps, attention.qkv_proj.weight, attention.qkv_proj.bias)
        attended = attention.attend(positions, mixed)
        inputs = added(attended, attention.o_proj.weight, stream, layer.post_attention_layernorm.weight)
        inner = projected(inputs, eps, mlp.gate_up_proj.weight, is_gated=True)
        inputs = added(inner, mlp.down_proj.weight, stream, following.weight)
    return body.norm(stream)
