"""Our layer spec: Megatron's layers around our attention, mixer and experts. It needs no Transformer Engine."""

import functools
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import (
    TransformerBlock,
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.norm import forked_norm
from spmd_rl.kernels.plain import fused
from spmd_rl.kernels.swiglu import swiglu
from spmd_rl.model.delta_net import DeltaNet
from spmd_rl.model.mamba import Mamba
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.megatron.attention import PackedSelfAttention
from spmd_rl.trainer.megatron.delta_net import DeltaNetMixer
from spmd_rl.trainer.megatron.experts import GroupedExperts
from spmd_rl.trainer.megatron.mamba import MambaMixer
from spmd_rl.trainer.megatron.router import Router

_MIXERS: dict[type, type] = {Mamba: MambaMixer, DeltaNet: DeltaNetMixer}


class RMSNorm(torch.nn.RMSNorm):
    """torch's fused norm, built the way Megatron builds norms, whichever kernel libraries are installed."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self._offset = int(config.layernorm_zero_centered_gamma)
        self.weight.data -= self._offset
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # sums its gradient

    def forward(self, values: Tensor) -> Tensor:
        return _offset_norm(values, self.weight, self._offset, self.eps) if self._offset else super().forward(values)


@fused
def _offset_norm(values: Tensor, weight: Tensor, offset: int, eps: float | None) -> Tensor:
    return functional.rms_norm(values.float(), weight.shape, weight.float() + offset, eps).to(values.dtype)


class ForkedNorm(RMSNorm):
    """The one in front of a block. It also hands on the residual stream, whose gradient its backward pass adds."""

    returns_residual = True

    def forward(self, stream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if stream.is_cuda and not self._offset:
            return forked_norm(stream, self.weight, self.eps or 0)
        return super().forward(stream), stream


class SwiGLU(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()

    def forward(self, mixed: Tensor) -> Tensor:
        return swiglu(mixed)


class NormedLayer(TransformerLayer):
    """With a norm after each block, too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for place, block in (("first", self.self_attention), ("second", self.mlp)):
            norm = RMSNorm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)
            self.add_module(f"{place}_output_norm", norm)
            block.register_forward_hook(lambda _, __, result, norm=norm: (norm(result[0]), None))


def _with_bias(*args: Any, **kwargs: Any) -> RowParallelLinear:
    """Megatron's own switch would also refuse to split the experts."""
    return RowParallelLinear(*args, **kwargs | {"bias": True})


def block_spec(model: Pretrained, config: Any, vp_stage: int | None = None) -> ModuleSpec:
    """The layers of this rank's pipeline stage."""
    first = get_transformer_layer_offset(config, vp_stage)
    layers = [_layer_spec(model, config, first + at) for at in range(get_num_layers_to_build(config, vp_stage))]
    return ModuleSpec(TransformerBlock, submodules=TransformerBlockSubmodules(layers, RMSNorm))


def _layer_spec(model: Pretrained, config: Any, number: int) -> ModuleSpec:
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    parts, attention = layer.submodules, layer.submodules.self_attention
    blocks, layer.module = model.layers[number], NormedLayer if model.has_output_norms else layer.module
    attention.params["model"] = model
    parts.input_layernorm = parts.pre_mlp_layernorm = ForkedNorm
    parts.mlp.keywords["submodules"].activation_func = SwiGLU
    attention.module, attention.submodules.core_attention = PackedSelfAttention, IdentityOp
    if model.has_further_biases:
        attention.submodules.linear_proj = _with_bias
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm

    if "mixer" in blocks:
        parts.self_attention = ModuleSpec(_MIXERS[type(model.mixer)], params={"sizes": model.mixer})
    elif "attention" not in blocks:
        parts.input_layernorm, parts.self_attention, parts.self_attn_bda = IdentityOp, IdentityOp, IdentityFuncOp
    if "moe" in blocks:
        experts = functools.partial(GroupedExperts, model=model)
        router = functools.partial(Router, has_bias=model.has_further_biases, replays=model.options.router_replay)
        shared = functools.partial(SharedExpertMLP, submodules=parts.mlp.keywords["submodules"])
        parts.mlp = functools.partial(MoELayer, submodules=MoESubmodules(experts, shared, router))
    elif "mlp" not in blocks:
        parts.pre_mlp_layernorm, parts.mlp, parts.mlp_bda = IdentityOp, IdentityOp, IdentityFuncOp
    return layer
