"""A SwiGLU MLP whose first product also applies the activation, and whose second also adds the residual stream."""

import functools

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from spmd_rl.kernels.gated_product import is_usable, project_gated
from spmd_rl.kernels.plain import AutogradContext, add_product, added_to_buffer
from spmd_rl.kernels.swiglu import swiglu_gradient
from spmd_rl.trainer.megatron.convert import Chunk, MegatronModule, MegatronParameter
from spmd_rl.trainer.megatron.layers import FusedSwiGLU


def fuse_mlps(chunks: list[Chunk]) -> None:
    for chunk in chunks:
        for layer in filter(has_fused_mlp, chunk.modules()):
            layer._forward_mlp = functools.partial(_forward_mlp, layer)


def has_fused_mlp(layer: MegatronModule) -> bool:
    """Nothing may lie between the products and the stream: no bias, no norm, and no exchange between ranks."""
    if type(layer) is not TransformerLayer or type(layer.mlp) is not MLP:
        return False
    if layer.config.tensor_model_parallel_size > 1 or layer.config.add_bias_linear:
        return False
    return isinstance(layer.mlp.activation_func, FusedSwiGLU)


def _forward_mlp(layer: TransformerLayer, stream: Tensor, *args: object, **options: object) -> Tensor:
    first = layer.mlp.linear_fc1
    second = layer.mlp.linear_fc2
    has_swapped_product = "forward" in vars(first) or "forward" in vars(second)
    if has_swapped_product or not is_usable(stream, first.weight):
        return TransformerLayer._forward_mlp(layer, stream, *args, **options)
    normalized, stream = layer.pre_mlp_layernorm(stream)
    output = _FusedMlp.apply(stream.flatten(0, 1), normalized.flatten(0, 1), first.weight, second.weight)
    return make_viewless_tensor(output.view_as(stream), output.requires_grad, keep_graph=True)  # for a pipeline


class _FusedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, stream: Tensor, inputs: Tensor, first: Tensor, second: Tensor) -> Tensor:
        mixed, activated = project_gated(inputs, first)
        ctx.weights = first, second
        ctx.save_for_backward(inputs, mixed, activated)
        return torch.addmm(stream, activated, second.T)

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, mixed, activated = ctx.saved_tensors
        first, second = ctx.weights
        d_second = _weight_gradient(second, d_output, activated)
        d_mixed = swiglu_gradient(mixed, d_output @ second)
        d_first = _weight_gradient(first, d_mixed, inputs)
        return d_output, d_mixed @ first, d_first, d_second


def _weight_gradient(weight: MegatronParameter, d_output: Tensor, inputs: Tensor) -> Tensor | None:
    if not weight.requires_grad:  # beside an adapter on other projections
        return None
    add_product(weight.main_grad, d_output.T, inputs)
    return added_to_buffer(weight)
