"""Our layer spec: Megatron's layers around our attention, mixer and experts. It needs no Transformer Engine."""

import copy
import functools
from collections.abc import Callable

import torch
from megatron.bridge.models.gpt.model_config import BridgeGPTModelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import (
    TransformerBlock,
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.gated_units import gated_unit
from spmd_rl.kernels.norm import forked_norm
from spmd_rl.kernels.plain import fused
from spmd_rl.model.delta_net import DeltaNet
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.mamba import Mamba
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fast_paths import FastPath, FastPaths
from spmd_rl.trainer.megatron.across_layers import PerLayerInput
from spmd_rl.trainer.megatron.attention import PackedSelfAttention
from spmd_rl.trainer.megatron.delta_net import DeltaNetMixer
from spmd_rl.trainer.megatron.experts import GroupedExperts
from spmd_rl.trainer.megatron.experts_beside_mlp import ExpertsBesideMlp, ScaledRouter
from spmd_rl.trainer.megatron.latent_attention import PackedLatentAttention
from spmd_rl.trainer.megatron.mamba import MambaMixer
from spmd_rl.trainer.megatron.packed_params import PackedParams
from spmd_rl.trainer.megatron.router import Router

_MIXERS: dict[type, type] = {Mamba: MambaMixer, DeltaNet: DeltaNetMixer}


class RMSNorm(torch.nn.RMSNorm):
    """torch's fused norm, built the way Megatron builds norms, whichever kernel libraries are installed."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self._offset = int(config.layernorm_zero_centered_gamma)
        self.weight.data -= self._offset
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # sums its gradient

    def forward(self, values: Tensor) -> Tensor:
        if self._offset:
            return _offset_norm(values, self.weight, self._offset, self.eps)
        return super().forward(values)


@fused
def _offset_norm(values: Tensor, weight: Tensor, offset: int, eps: float | None) -> Tensor:
    return functional.rms_norm(values.float(), weight.shape, weight.float() + offset, eps).to(values.dtype)


class ForkedNorm(RMSNorm):
    """The norm in front of a block. It also hands on the residual stream."""

    returns_residual = True

    def forward(self, stream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return super().forward(stream), stream


class FusedForkedNorm(ForkedNorm):
    """The norm in front of a block, in our kernel, whose backward pass also adds the residual stream's gradient."""

    def forward(self, stream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return forked_norm(stream, self.weight, self.eps or 0, self._offset)


class FusedActivation(torch.nn.Module):
    """Our kernel, as the module that Megatron's MLP builds when `use_te_activation_func` is set."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self._is_gelu = config.activation_func is functional.gelu

    def forward(self, mixed: Tensor) -> Tensor:
        return gated_unit(mixed, self._is_gelu)


class LayerWithOutputNorms(TransformerLayer):
    """A layer with a norm after each block, as well as before it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        for place, block in (("first", self.self_attention), ("second", self.mlp)):
            norm = RMSNorm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)
            self.add_module(f"{place}_output_norm", norm)
            block.register_forward_hook(functools.partial(_normalize_output, norm))


class LayerWithScalar(LayerWithOutputNorms):
    """It also multiplies its output, the residual stream, by a stored constant. An input of its own precedes that."""

    def __init__(self, *args: object, per_layer_width: int, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.per_layer_input = PerLayerInput(self.config, per_layer_width) if per_layer_width else None
        self.register_buffer("layer_scalar", torch.ones(1, dtype=self.config.params_dtype))

    def forward(self, *args: object, packed_seq_params: PackedParams, **kwargs: object) -> tuple[Tensor, Tensor | None]:
        stream, context = super().forward(*args, packed_seq_params=packed_seq_params, **kwargs)
        if self.per_layer_input is not None:
            stream = stream + self.per_layer_input(stream, packed_seq_params.layer_inputs[self.layer_number - 1])
        return stream * self.layer_scalar, context


def _normalize_output(
    norm: RMSNorm, _block: torch.nn.Module, _inputs: object, result: tuple[Tensor, None]
) -> tuple[Tensor, None]:
    output, _bias = result
    return norm(output), None


def _row_linear_with_bias(*args: object, **kwargs: object) -> RowParallelLinear:
    """Megatron's own switch for this bias would also refuse to split the experts."""
    kwargs["bias"] = True
    return RowParallelLinear(*args, **kwargs)


def _column_linear_with_rows(rows: int, columns: int, _megatrons_rows: int, **kwargs: object) -> ColumnParallelLinear:
    return ColumnParallelLinear(columns, rows, **kwargs)


def _mlp_of_width(
    build: Callable[..., torch.nn.Module], width: int, config: TransformerConfig, **kwargs: object
) -> torch.nn.Module:
    config = copy.copy(config)
    config.ffn_hidden_size = width
    return build(config=config, **kwargs)


def block_spec(
    model: Pretrained, fast_paths: FastPaths, config: BridgeGPTModelConfig, vp_stage: int | None = None
) -> ModuleSpec:
    """Return the layers of this rank's pipeline stage."""
    first = get_transformer_layer_offset(config, vp_stage)
    numbers = range(first, first + get_num_layers_to_build(config, vp_stage))
    layers = [_layer_spec(model, fast_paths, number) for number in numbers]
    return ModuleSpec(TransformerBlock, submodules=TransformerBlockSubmodules(layers, RMSNorm))


def _layer_spec(model: Pretrained, fast_paths: FastPaths, number: int) -> ModuleSpec:
    """Start from Megatron's layer of attention and an MLP, and put this layer's own blocks into its two halves."""
    layer = get_gpt_layer_local_spec(qk_layernorm=model.attention.has_qk_norm, normalization="RMSNorm")
    if model.has_layer_scalars:
        layer.module = LayerWithScalar
        layer.params["per_layer_width"] = model.per_layer_width
    elif model.has_output_norms:
        layer.module = LayerWithOutputNorms
    parts = layer.submodules
    norm = FusedForkedNorm if FastPath.TRAINER_NORMS in fast_paths else ForkedNorm
    parts.input_layernorm = norm
    parts.pre_mlp_layernorm = norm
    blocks = model.layers[number]

    if "mixer" in blocks:
        parts.self_attention = ModuleSpec(_MIXERS[type(model.mixer)], params={"sizes": model.mixer})
    elif isinstance(model.attention, LatentAttention):
        options = {"block": model.attention, "fast_paths": fast_paths}
        parts.self_attention = ModuleSpec(PackedLatentAttention, params=options)
    elif "attention" in blocks:
        _use_packed_attention(parts.self_attention, model, fast_paths, number)
    else:
        parts.input_layernorm = IdentityOp
        parts.self_attention = IdentityOp
        parts.self_attn_bda = IdentityFuncOp

    mlp_parts = parts.mlp.keywords["submodules"]
    mlp_parts.activation_func = FusedActivation
    if "moe" in blocks:
        experts = functools.partial(GroupedExperts, model=model)
        router_class = Router
        block = MoELayer
        if model.has_experts_beside_mlp:
            router_class = ScaledRouter
            block = functools.partial(ExpertsBesideMlp, build_norm=RMSNorm)
            parts.pre_mlp_layernorm = IdentityOp
        router = functools.partial(router_class, has_bias=model.has_moe_biases, replays=model.options.router_replay)
        shared_expert = functools.partial(SharedExpertMLP, submodules=mlp_parts)
        parts.mlp = functools.partial(block, submodules=MoESubmodules(experts, shared_expert, router))
    elif model.mlp_width_in(number) != model.mlp_width:
        parts.mlp = functools.partial(_mlp_of_width, parts.mlp, model.mlp_width_in(number))
    elif "mlp" not in blocks:
        parts.pre_mlp_layernorm = IdentityOp
        parts.mlp = IdentityOp
        parts.mlp_bda = IdentityFuncOp
    return layer


def _use_packed_attention(spec: ModuleSpec, model: Pretrained, fast_paths: FastPaths, number: int) -> None:
    spec.module = PackedSelfAttention
    spec.params.update(model=model, fast_paths=fast_paths)
    spec.submodules.core_attention = IdentityOp
    block = model.attention_in(number)
    if block.has_keys_as_values or block.borrows_cache:
        spec.submodules.linear_qkv = functools.partial(_column_linear_with_rows, sum(block.projected_rows.values()))
    if model.attention.has_output_bias:
        spec.submodules.linear_proj = _row_linear_with_bias
    if model.attention.has_qk_norm:
        spec.submodules.q_layernorm = RMSNorm
        spec.submodules.k_layernorm = IdentityOp if block.borrows_cache else RMSNorm
