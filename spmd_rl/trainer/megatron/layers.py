"""Our layer spec: Megatron's layers around our attention, mixer and experts. It needs no Transformer Engine."""

import functools
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import (
    TransformerBlock,
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from spmd_rl.model.architecture import Architecture, Block
from spmd_rl.trainer.megatron.attention import PackedSelfAttention
from spmd_rl.trainer.megatron.experts import GroupedExperts
from spmd_rl.trainer.megatron.mamba import MambaMixer


class RMSNorm(torch.nn.RMSNorm):
    """torch's fused norm, built the way Megatron builds norms, whichever kernel libraries are installed."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # sums its gradient


def block_spec(model: Architecture, config: Any, vp_stage: int | None = None) -> ModuleSpec:
    """The layers of this rank's pipeline stage."""
    own = model.layers[get_transformer_layer_offset(config, vp_stage) :][: get_num_layers_to_build(config, vp_stage)]
    layers = [_layer_spec(model, config, blocks) for blocks in own]
    return ModuleSpec(TransformerBlock, submodules=TransformerBlockSubmodules(layers, RMSNorm))


def _layer_spec(model: Architecture, config: Any, blocks: tuple[Block, ...]) -> ModuleSpec:
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    parts, attention = layer.submodules, layer.submodules.self_attention
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    attention.module, attention.submodules.core_attention = PackedSelfAttention, IdentityOp
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm

    if "mamba" in blocks:
        parts.self_attention = ModuleSpec(MambaMixer, params={"sizes": model.mamba})
    elif "attention" not in blocks:
        parts.input_layernorm, parts.self_attention, parts.self_attn_bda = IdentityOp, IdentityOp, IdentityFuncOp
    if "moe" in blocks:
        shared = functools.partial(SharedExpertMLP, submodules=parts.mlp.keywords["submodules"])
        parts.mlp = functools.partial(MoELayer, submodules=MoESubmodules(GroupedExperts, shared))
    elif "mlp" not in blocks:
        parts.pre_mlp_layernorm, parts.mlp, parts.mlp_bda = IdentityOp, IdentityOp, IdentityFuncOp
    return layer
