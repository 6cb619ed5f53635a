"""The model's pass for a decode step, in kernels that each start while the one before ends.

A step of few tokens, as in a long tail, reads every weight for very little arithmetic. What counts is then that the
memory does not stand idle within a kernel or between two.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from spmd_rl.kernels import vector_products
from spmd_rl.kernels.narrow_products import projected, projected_in_parts
from spmd_rl.kernels.norm import added_norm
from spmd_rl.model.architecture import Architecture


def apply(module: Any, model: Architecture, most_tokens: int) -> None:
    """After `fused_heads`, and only if nothing else belongs to a projection: no adapter, quantizer or other rank."""
    is_plain = model.activation == "swiglu" and set(model.layers) == {("attention", "mlp")}
    if is_plain and all(hasattr(layer.self_attn, "attend") for layer in module.model.layers):
        module.forward = functools.partial(_forward, module.forward, module.model, model.norm_eps, most_tokens)


def _forward(
    stock: Callable[..., Tensor], body: Any, eps: float, most: int, input_ids: Tensor, positions: Tensor, **more: Any
) -> Tensor:
    if len(input_ids) > most:
        return stock(input_ids, positions, **more)
    layers = _for_one_token if len(input_ids) == 1 else _for_several
    return layers(body, eps, body.embed_tokens(input_ids), positions)


def _for_one_token(body: Any, eps: float, stream: Tensor, positions: Tensor) -> Tensor:
    for layer in body.layers:
        attention, mlp, qkv = layer.self_attn, layer.mlp, layer.self_attn.qkv_proj
        mixed = vector_products.projected(stream, layer.input_layernorm.weight, eps, qkv.weight, qkv.bias)
        vector_products.add_projected(stream, attention.attend(positions, mixed), attention.o_proj.weight)
        norm = layer.post_attention_layernorm.weight
        inner = vector_products.projected(stream, norm, eps, mlp.gate_up_proj.weight, is_gated=True)
        vector_products.add_projected(stream, inner, mlp.down_proj.weight)
    return body.norm(stream)


def _for_several(body: Any, eps: float, stream: Tensor, positions: Tensor) -> Tensor:
    first, *norms = *(layer.input_layernorm for layer in body.layers), body.norm
    inputs = first(stream)
    for layer, following in zip(body.layers, norms, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        attended = attention.attend(positions, projected(inputs, attention.qkv_proj.weight, attention.qkv_proj.bias))
        parts = projected_in_parts(attended, attention.o_proj.weight)
        inputs = added_norm(stream, parts, layer.post_attention_layernorm.weight, eps)
        parts = projected_in_parts(projected(inputs, mlp.gate_up_proj.weight, is_gated=True), mlp.down_proj.weight)
        inputs = added_norm(stream, parts, following.weight, eps)
    return inputs
