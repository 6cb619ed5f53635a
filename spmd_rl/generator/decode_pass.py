"""The model's pass for a decode step, in kernels that each start while the one before ends.

A step of few tokens, as in a long tail, reads every weight for very little arithmetic. What counts is then that the
memory does not stand idle within a kernel or between two. A projection with a quantizer or a sum over ranks, and a
block of experts, stay vLLM's, between our kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from spmd_rl.errors import RunError
from spmd_rl.generator import delta_net, gated_attention
from spmd_rl.generator.int8_weights import Int8Weights
from spmd_rl.generator.products import has_plain_product, low_rank_of
from spmd_rl.kernels import vector_products
from spmd_rl.kernels.gated_units import chained_swiglu
from spmd_rl.kernels.int8_weights import Int8Weight
from spmd_rl.kernels.narrow_products import project, project_in_parts
from spmd_rl.kernels.norm import add_and_normalize
from spmd_rl.model.architecture import Architecture

if TYPE_CHECKING:
    from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM, LlamaModel


def install(
    vllm_model: LlamaForCausalLM, model: Architecture, most_tokens: int, int8_weights: Int8Weights | None = None
) -> None:
    """Take over the passes of up to `most_tokens`, of a model with Llama's parts or with delta nets.

    `fused_heads` must come first, unless attention has a gate.
    """
    if model.attention.has_gate:
        gated_attention.install(vllm_model, model)
    for number, layer in enumerate(vllm_model.model.layers):
        if not _has_delta_net(layer) and not hasattr(layer.self_attn, "attend"):
            raise RunError(f"cannot install the decode pass: layer {number} lacks the fused heads")
    if int8_weights is not None:
        int8_weights.add_head(vllm_model)
    decode_pass = _DecodePass(vllm_model.model, model, int8_weights)
    vllm_model.forward = functools.partial(_forward, vllm_model.forward, decode_pass, most_tokens)


def _forward(
    vllms_forward: Callable[..., Tensor],
    decode_pass: _DecodePass,
    most_tokens: int,
    input_ids: Tensor,
    positions: Tensor,
    **options: object,
) -> Tensor:
    if len(input_ids) > most_tokens or not decode_pass.can_run():
        return vllms_forward(input_ids, positions, **options)
    return decode_pass.run(input_ids, positions)


class _DecodePass:
    def __init__(self, body: LlamaModel, model: Architecture, int8_weights: Int8Weights | None) -> None:
        self._body = body
        self._eps = model.norm_eps
        self._offset = model.norm_offset
        self._int8_weights = int8_weights
        self._delta_nets = [layer.linear_attn for layer in body.layers if _has_delta_net(layer)]
        projections = [projection for layer in body.layers for projection in _projections(layer)]
        is_like_llama = not model.experts and not self._delta_nets and not self._offset
        self._is_all_ours = is_like_llama and all(map(_needs_only_its_weight, projections))
        if int8_weights is not None:
            for projection in filter(_needs_only_its_weight, projections):
                int8_weights.add(projection)

    def can_run(self) -> bool:
        """A delta net's prompts need vLLM's layers."""
        return not self._delta_nets or delta_net.only_decodes(self._delta_nets[0])

    def run(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        stream = self._body.embed_tokens(input_ids)  # [tokens, hidden] the residual stream; the kernels add in place
        if len(stream) == 1 and self._is_all_ours:
            return self._run_one_token(stream, positions)
        return self._run_several_tokens(stream, positions)

    def _run_one_token(self, stream: Tensor, positions: Tensor) -> Tensor:
        """A block's first product normalizes the stream on the way, and its last adds to it."""
        for layer in self._body.layers:
            qkv, output, gate_up, down = (self._weight_of(projection, 1) for projection in _projections(layer))
            attention = layer.self_attn
            norm = layer.input_layernorm.weight
            mixed = vector_products.project(stream, norm, self._eps, qkv, attention.qkv_proj.bias)
            vector_products.add_projection(stream, attention.attend(positions, mixed), output)

            norm = layer.post_attention_layernorm.weight
            inner = vector_products.project(stream, norm, self._eps, gate_up, is_gated=True)
            vector_products.add_projection(stream, inner, down)
        return self._body.norm(stream)

    def _run_several_tokens(self, stream: Tensor, positions: Tensor) -> Tensor:
        """A block's last product comes in parts, which the next norm adds to the stream."""
        layers = self._body.layers
        norms = [layer.input_layernorm for layer in layers] + [self._body.norm]
        inputs = norms[0](stream)
        for layer, next_norm in zip(layers, norms[1:], strict=True):
            parts = self._run_first_block(layer, inputs, positions)
            inputs = add_and_normalize(stream, parts, layer.post_attention_layernorm.weight, self._eps, self._offset)

            if _has_experts(layer):
                parts = layer.mlp(inputs).contiguous()[None]
            else:
                inner = self._project(layer.mlp.gate_up_proj, inputs, is_gated=True)
                parts = self._project_in_parts(layer.mlp.down_proj, inner)
            inputs = add_and_normalize(stream, parts, next_norm.weight, self._eps, self._offset)
        return inputs

    def _run_first_block(self, layer: LlamaDecoderLayer, inputs: Tensor, positions: Tensor) -> Tensor:
        if not _has_delta_net(layer):
            attention = layer.self_attn
            attended = attention.attend(positions, self._project(attention.qkv_proj, inputs))
            return self._project_in_parts(attention.o_proj, attended)
        mixer = layer.linear_attn
        projected = self._project(mixer.in_proj_qkvz, inputs)
        if _fits_our_kernels(mixer.in_proj_ba):  # it is too small to gain from int8
            rates = project(inputs, mixer.in_proj_ba.weight, low_rank=low_rank_of(mixer.in_proj_ba))
        else:
            rates, _ = mixer.in_proj_ba(inputs)
        return self._project_in_parts(mixer.out_proj, delta_net.decode(mixer, projected, rates))

    def _project(self, layer: LinearBase, inputs: Tensor, is_gated: bool = False) -> Tensor:
        if _fits_our_kernels(layer):
            return project(inputs, self._weight_of(layer, len(inputs)), layer.bias, is_gated, low_rank_of(layer))
        product, _ = layer(inputs)
        return chained_swiglu(product) if is_gated else product

    def _project_in_parts(self, layer: RowParallelLinear, inputs: Tensor) -> Tensor:
        if _fits_our_kernels(layer):
            return project_in_parts(inputs, self._weight_of(layer, len(inputs)), low_rank=low_rank_of(layer))
        product, _ = layer(inputs)
        return product[None]

    def _weight_of(self, layer: LinearBase, tokens: int) -> Tensor | Int8Weight:
        if self._int8_weights is None:
            return layer.weight
        return self._int8_weights.weight_of(layer, tokens)


def _has_experts(layer: LlamaDecoderLayer) -> bool:
    return hasattr(layer.mlp, "experts")


def _has_delta_net(layer: LlamaDecoderLayer) -> bool:
    return hasattr(layer, "linear_attn")


def _projections(layer: LlamaDecoderLayer) -> list[LinearBase]:
    if _has_delta_net(layer):
        projections = [layer.linear_attn.in_proj_qkvz, layer.linear_attn.out_proj]
    else:
        projections = [layer.self_attn.qkv_proj, layer.self_attn.o_proj]
    if not _has_experts(layer):
        projections += [layer.mlp.gate_up_proj, layer.mlp.down_proj]
    return projections


def _fits_our_kernels(layer: LinearBase) -> bool:
    """Whether our kernels can compute the layer. The ones that end a block add no bias, and do not sum over ranks."""
    if isinstance(layer, RowParallelLinear) and (layer.tp_size > 1 or layer.bias is not None):
        return False
    return has_plain_product(layer) or low_rank_of(layer) is not None


def _needs_only_its_weight(layer: LinearBase) -> bool:
    return _fits_our_kernels(layer) and has_plain_product(layer)
